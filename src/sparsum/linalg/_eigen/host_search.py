"""Chooses a spectral transformation for matrices that one process holds, and so can factor."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import LU, Array, definite_solver
from sparsum.linalg._eigen.host_pencil import HostPencil, couplings, on_tensors
from sparsum.linalg._eigen.lanczos import Transform
from sparsum.linalg._eigen.pencil import TIE, Pairs, Unresolved
from sparsum.linalg._eigen.search import (
    MERITS,
    OUT_OF_REACH,
    PRODUCT_SPREAD,
    Products,
    Route,
    Spectrum,
    Wanted,
    first_to_succeed,
    searches,
    with_dense,
)
from sparsum.linalg._eigen.space import on_host
from sparsum.linalg._layout import Operator

# How far a shift that hits an eigenvalue is moved, relative to it or to a typical eigenvalue.
NUDGES = (0.0, 1e-11, 1e-8)
# In solves, rounding in an eigenvalue this many times another blurs that one: the errors grow with its square.
SOLVE_SPREAD = 1e3
# The fewest Lanczos vectors for solves, which seldom need a restart.
SOLVE_BASIS = 20
# Shifts to try in turn for one under the spectrum. The first suits a semidefinite matrix.
LOWER_BOUNDS = (-1e-7, *(-(4.0**power) for power in range(-2, 10)))


def eigenpairs(A: Any, M: Any | None, wanted: Wanted, start: Tensor | None) -> Spectrum:
    """A and M are Hermitian, in CSC. An unknown that is coupled to no other is an eigenvector as it stands."""
    from scipy.sparse import eye_array

    if wanted.sigma is None and wanted.which == "SM":  # Lanczos finds the inside of a spectrum slowly or not at all.
        wanted = wanted._replace(which="LM", sigma=0.0)
    is_standard, M = M is None, eye_array(A.shape[0], dtype=A.dtype, format="csc") if M is None else M
    masses = M.diagonal().real
    if masses.min() < 0 or not (masses.all() if wanted.sigma is None else masses.any()):
        raise LinAlgError(f"eigsh needs a positive definite M, but its diagonal holds {masses.min():.1e}")
    is_alone = (couplings(A) == 0) & (couplings(M) == 0) & (masses > 0)
    alone, coupled = np.flatnonzero(is_alone), np.flatnonzero(~is_alone)
    exact = A.diagonal().real[alone] / masses[alone]
    rest = Spectrum(np.zeros(0), torch.from_numpy(np.zeros((0, 0))), np.zeros(0), np.zeros(0), by_products=False)
    if len(coupled):
        A, M = (matrix[coupled][:, coupled] if len(alone) else matrix for matrix in (A, M))
        pencil, start = (
            HostPencil(A, M, is_standard),
            None if start is None else torch.from_numpy(on_host(start)[coupled]),
        )
        rest = _of_pencil(pencil, wanted._replace(k=min(wanted.k, len(coupled))), start)
        largest = max(np.abs(exact).max(initial=0) / pencil.value_scale, np.abs(pencil.diagonal_values).max())
        rest = rest._replace(by_products=rest.by_products and largest <= PRODUCT_SPREAD)
    values, scales = np.concatenate([exact, rest.values]), np.concatenate([np.abs(exact), rest.scales])
    best, runners_up = np.split(wanted.ranking(values, scales)[: 2 * wanted.k], [wanted.k])
    best = best[np.argsort(values[best], kind="stable")]
    vectors, is_exact = np.zeros((len(masses), wanted.k), A.dtype), best < len(alone)
    vectors[alone[best[is_exact]], is_exact] = masses[alone[best[is_exact]]] ** -0.5
    vectors[np.ix_(coupled, ~is_exact)] = on_host(rest.vectors)[:, best[~is_exact] - len(alone)]
    others = np.concatenate([values[runners_up], rest.others])
    return Spectrum(values[best], torch.from_numpy(vectors), scales[best], others, rest.by_products)


def _of_pencil(pencil: HostPencil, wanted: Wanted, start: Tensor | None) -> Spectrum:
    wanted = wanted._replace(sigma=None if wanted.sigma is None else wanted.sigma / pencil.value_scale)
    tried: list[bool] = []
    routes = with_dense(pencil, wanted, _routes(pencil, wanted, start, tried))
    return first_to_succeed("eigsh", pencil, wanted, routes)._replace(by_products=tried == [True])


def _routes(pencil: HostPencil, wanted: Wanted, start: Tensor | None, tried: list[bool]) -> Iterator[Route]:
    """The ways to try in turn. `tried` gains, for each that is begun, whether it takes only products."""
    search, sign = functools.partial(searches, pencil, wanted, start), {"SA": 1, "LA": -1}.get(wanted.which, 0)
    inward = sign * pencil.diagonal_values
    if wanted.sigma is not None:
        for route in search(lambda: _near_sigma(pencil, wanted)):
            yield functools.partial(_within_reach, pencil, wanted, route)
        return
    # Penalties at the far end would drown any product, and milder ones may be why products failed.
    is_drowned = inward.max() > PRODUCT_SPREAD > -inward.min()
    if not is_drowned:
        tried.append(True)
        yield from search(lambda: Products(pencil, wanted.which))
    tried.append(False)
    if is_drowned or (wanted.maxiter is None and inward.max() > SOLVE_SPREAD):
        yield from search(lambda: _beyond_the_end(pencil, sign))


def _within_reach(pencil: HostPencil, wanted: Wanted, route: Route) -> tuple[Pairs, Pairs]:
    """When one side of sigma runs out of eigenvalues, the next are those of penalties, which no solve can see."""
    assert wanted.sigma is not None
    pairs, rough = route()
    has_penalties = np.abs(pencil.diagonal_values).max() > PRODUCT_SPREAD
    if has_penalties and wanted.which != "LM" and len(pairs.values) < pencil.space.size:
        scales = pencil.scales(pairs) + 1
        is_below = (pairs.values < wanted.sigma - TIE * scales)[wanted.ranking(pairs.values, scales)[: wanted.k]]
        if wanted.which == "SM" or (is_below == (wanted.which == "LA")).any():
            raise Unresolved(OUT_OF_REACH)
    return pairs, rough


class _Solves:
    """inv(A - shift M) M, whose eigenvalues are 1 / (w - shift)."""

    def __init__(self, pencil: HostPencil, which: str, shift: float, solve: Callable[[Array], Array]) -> None:
        self.pencil, self.merit, self.shift, self.solve = pencil, MERITS[which], shift, on_tensors(solve)

    def image(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return 1 / (values - self.shift)

    def beside(self, locked: Pairs) -> tuple[Transform, Operator]:
        duals = self.pencil.weighted(locked.vectors).mH.resolve_conj()

        def apply(vectors: Tensor) -> Tensor:
            return self.solve(self.pencil.weighted(vectors))

        def purify(vectors: Tensor) -> Tensor:
            vectors = apply(vectors)
            for _ in range(2):  # A solve on an eigenvalue magnifies what is locked beyond what one pass removes.
                vectors = vectors - locked.vectors @ (duals @ vectors)
            return vectors / vectors.abs().amax(0).clamp(min=np.finfo(float).tiny)

        def is_resolved(values: Array) -> Array:
            return np.abs(values) * SOLVE_SPREAD >= np.abs(values).max()  # type: ignore[no-any-return]

        return Transform(apply, self.merit, is_resolved, SOLVE_BASIS), purify


def _near_sigma(pencil: HostPencil, wanted: Wanted) -> _Solves:
    assert wanted.sigma is not None
    for nudge in NUDGES:
        shift = wanted.sigma - nudge * max(1, abs(wanted.sigma))
        with suppress(LinAlgError):
            factors = LU((pencil.A - shift * pencil.M).tocsc())
            return _Solves(pencil, wanted.which, shift, functools.partial(factors.substitute, 0))
    raise Unresolved(
        "cannot factor A - sigma * M, which is singular at every shift near sigma. Check that M is positive "
        "definite, and that no huge entries of A cancel one another"
    )


def _beyond_the_end(pencil: HostPencil, sign: int) -> _Solves:
    """Shifts to just under the spectrum of sign * A, from where its lowest eigenvalues are the nearest."""
    for bound in LOWER_BOUNDS:
        if solve := definite_solver((sign * pencil.A - bound * pencil.M).tocsc()):
            return _Solves(pencil, "LM", sign * bound, solve if sign > 0 else lambda b: -solve(b))
    raise Unresolved("found no end to the spectrum. Check that M is positive definite, or pass a sigma")
