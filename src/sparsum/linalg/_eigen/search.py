"""Finds the wanted eigenpairs: chooses a spectral transformation, and locks pairs until none better is left."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import LU, Array, definite_solver
from sparsum.linalg._eigen.lanczos import Transform, lanczos
from sparsum.linalg._eigen.pencil import EPS, Pairs, Pencil, Unresolved, couplings, indefinite_mass
from sparsum.linalg._layout import noise

# How much each `which` wants a value, of w or of 1 / (w - sigma).
MERITS: dict[str, Callable[[Array], Array]] = {
    "LM": np.abs,
    "SM": lambda values: -np.abs(values),
    "LA": np.positive,
    "SA": np.negative,
}
# How far a shift that hits an eigenvalue is moved, relative to it or to a typical eigenvalue.
NUDGES = (0.0, 1e-11, 1e-8)
# Eigenvalues this close, relative to their scales, are one value.
TIE = 64 * EPS
# Rounding in an eigenvalue this many times another blurs that one: in products with A, and in solves, whose errors
# grow with the square of it.
PRODUCT_SPREAD, SOLVE_SPREAD = 1e6, 1e3
# The fewest Lanczos vectors. With products, restarts are many and lose much. Solves seldom need one.
PRODUCT_BASIS, SOLVE_BASIS = 30, 20
# Shifts to try in turn for one under the spectrum. The first suits a semidefinite matrix.
LOWER_BOUNDS = (-1e-7, *(-(4.0**power) for power in range(-2, 10)))
# The most runs that lock only eigenvalues which are in the way.
MOST_DETOURS = 100
# Up to this size a dense solve takes seconds, so it is the last resort.
LARGEST_DENSE = 2000
# SciPy's default.
RESTARTS_PER_UNKNOWN = 10
OUT_OF_REACH = "cannot reach the eigenvalues of penalties, or of unknowns without mass, from sigma: lower k"


class Spectrum(NamedTuple):
    """The wanted pairs in rising order, how large the terms of each value are, and the runners-up that were seen."""

    values: Array
    vectors: Array
    scales: Array
    others: Array

    def labels(self, widths: Array) -> Array:
        """Equal among values that follow one another within both their widths."""
        return np.cumsum([False, *(np.diff(self.values) > np.minimum(widths[:-1], widths[1:]))])

    def copies(self) -> list[list[int]]:
        return groups(self.labels(TIE * self.scales))


class Wanted(NamedTuple):
    k: int
    which: str
    sigma: float | None
    # A gradient needs to know whether a copy of the last eigenvalue was left out.
    needs_runner_up: bool

    def ranking(self, values: Array, scales: Array) -> Array:
        """From the most wanted. An eigenvalue on sigma counts as above it, whichever way it was rounded."""
        if self.sigma is not None:
            distances = values - self.sigma
            with np.errstate(divide="ignore", over="ignore"):
                values = 1 / np.where(np.abs(distances) <= TIE * scales, np.abs(distances), distances)
        return np.argsort(-MERITS[self.which](values), kind="stable")


def eigenpairs(A: Any, M: Any | None, wanted: Wanted, maxiter: int | None) -> Spectrum:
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
    exact, rest = A.diagonal().real[alone] / masses[alone], Spectrum(*(np.zeros(x) for x in (0, (0, 0), 0, 0)))
    if len(coupled):
        A, M = (matrix[coupled][:, coupled] if len(alone) else matrix for matrix in (A, M))
        rest = _of_pencil(Pencil(A, M, is_standard), wanted._replace(k=min(wanted.k, len(coupled))), maxiter)
    values, scales = np.concatenate([exact, rest.values]), np.concatenate([np.abs(exact), rest.scales])
    best, runners_up = np.split(wanted.ranking(values, scales)[: 2 * wanted.k], [wanted.k])
    best = best[np.argsort(values[best], kind="stable")]
    vectors, is_exact = np.zeros((len(masses), wanted.k), A.dtype), best < len(alone)
    vectors[alone[best[is_exact]], is_exact] = masses[alone[best[is_exact]]] ** -0.5
    vectors[np.ix_(coupled, ~is_exact)] = rest.vectors[:, best[~is_exact] - len(alone)]
    spectrum = Spectrum(values[best], vectors, scales[best], np.concatenate([values[runners_up], rest.others]))
    for group in spectrum.copies():
        # In a basis that is special to no loss, a gradient shows whether the loss depends on the basis.
        turn = np.linalg.qr(noise(len(group) ** 2, 0).double().numpy().reshape(len(group), -1))[0]
        vectors[:, group] = vectors[:, group] @ turn
    return spectrum


def groups(labels: Array) -> list[list[int]]:
    """The places in each run of two or more equal labels."""
    runs = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
    return [run.tolist() for run in runs if len(run) > 1]


def _of_pencil(pencil: Pencil, wanted: Wanted, maxiter: int | None) -> Spectrum:
    unit, failures = pencil.value_scale, []
    wanted = wanted._replace(sigma=None if wanted.sigma is None else wanted.sigma / unit)
    for route in _routes(pencil, wanted, maxiter):
        try:
            pairs, rough = route()
            scales = pencil.scales(pairs) + 1
            best, rest = np.split(wanted.ranking(pairs.values, scales), [wanted.k])
            (values, vectors), others = pairs.take(best), pairs.take(rest).joined(rough)
            pencil.check(Pairs(values, vectors), others)
            if len(pairs.values) < pencil.size:
                _check_side(pencil, wanted, values, scales[best])
            return Spectrum(values * unit, vectors / pencil.mass_scale**0.5, scales[best] * unit, others.values * unit)
        except Unresolved as failure:
            failures.append(failure)
    raise LinAlgError(f"eigsh {failures[0]}")


def _check_side(pencil: Pencil, wanted: Wanted, values: Array, scales: Array) -> None:
    """When one side of sigma runs out of eigenvalues, the next are those of penalties, which no solve can see."""
    if wanted.sigma is not None and wanted.which != "LM" and np.abs(pencil.diagonal_values).max() > PRODUCT_SPREAD:
        is_below = values < wanted.sigma - TIE * scales
        if wanted.which == "SM" or (is_below == (wanted.which == "LA")).any():
            raise Unresolved(OUT_OF_REACH)


def _routes(pencil: Pencil, wanted: Wanted, maxiter: int | None) -> Iterator[Callable[[], tuple[Pairs, Pairs]]]:
    """The ways to try in turn. Each gives accurate pairs that include the wanted ones, and rough ones that do not."""
    is_small = pencil.size <= max(2 * wanted.k + 1, SOLVE_BASIS)
    if not is_small:
        search = functools.partial(_search, pencil, wanted, maxiter or RESTARTS_PER_UNKNOWN * pencil.size)
        sign = {"SA": 1, "LA": -1}.get(wanted.which, 0)
        inward = sign * pencil.diagonal_values
        if wanted.sigma is not None:
            yield lambda: search(_near_sigma(pencil, wanted))
        elif inward.max() > PRODUCT_SPREAD > -inward.min():  # Penalties at the far end would drown any product.
            yield lambda: search(_beyond_the_end(pencil, sign))
        else:
            yield lambda: search(_Products(pencil, wanted.which))
            if maxiter is None and inward.max() > SOLVE_SPREAD:  # Milder ones may be why products failed.
                yield lambda: search(_beyond_the_end(pencil, sign))
    if is_small or (maxiter is None and pencil.size <= LARGEST_DENSE):
        yield lambda: (pencil.ritz_pairs(np.eye(pencil.size, dtype=pencil.dtype)), pencil.no_pairs())


class _Products:
    """inv(M) A, whose eigenvalues are the pencil's."""

    def __init__(self, pencil: Pencil, which: str) -> None:
        self.pencil, self.merit, self.rows = pencil, MERITS[which], pencil.A.tocsr()
        solve = np.asarray if pencil.is_standard else definite_solver(pencil.M)
        if solve is None:
            raise indefinite_mass()
        self.solve: Callable[[Array], Array] = solve

    def image(self, values: Array) -> Array:
        return values

    def beside(self, locked: Pairs) -> tuple[Transform, Callable[[Array], Array]]:
        """The operator for the space beside these pairs, and what clears a vector of rounding that A would magnify."""
        purify = functools.partial(self.pencil.without, locked.take(np.abs(locked.values) > PRODUCT_SPREAD))

        def is_resolved(values: Array) -> Array:
            return np.abs(values) + 1 >= np.abs(values).max() / PRODUCT_SPREAD  # type: ignore[no-any-return]

        def apply(vector: Array) -> Array:
            return self.solve(self.rows @ purify(vector))

        return Transform(apply, self.merit, is_resolved, PRODUCT_BASIS), purify


class _Solves:
    """inv(A - shift M) M, whose eigenvalues are 1 / (w - shift)."""

    def __init__(self, pencil: Pencil, which: str, shift: float, solve: Callable[[Array], Array]) -> None:
        self.pencil, self.merit, self.shift, self.solve = pencil, MERITS[which], shift, solve

    def image(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return 1 / (values - self.shift)

    def beside(self, locked: Pairs) -> tuple[Transform, Callable[[Array], Array]]:
        duals = self.pencil.weighted(locked.vectors).conj().T

        def apply(vectors: Array) -> Array:
            return self.solve(self.pencil.weighted(vectors))

        def purify(vectors: Array) -> Array:
            vectors = apply(vectors)
            for _ in range(2):  # A solve on an eigenvalue magnifies what is locked beyond what one pass removes.
                vectors = vectors - locked.vectors @ (duals @ vectors)
            return vectors / np.abs(vectors).max(0).clip(np.finfo(float).tiny)  # type: ignore[no-any-return]

        def is_resolved(values: Array) -> Array:
            return np.abs(values) * SOLVE_SPREAD >= np.abs(values).max()  # type: ignore[no-any-return]

        return Transform(apply, self.merit, is_resolved, SOLVE_BASIS), purify


def _near_sigma(pencil: Pencil, wanted: Wanted) -> _Solves:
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


def _beyond_the_end(pencil: Pencil, sign: int) -> _Solves:
    """Shifts to just under the spectrum of sign * A, from where its lowest eigenvalues are the nearest."""
    for bound in LOWER_BOUNDS:
        if solve := definite_solver((sign * pencil.A - bound * pencil.M).tocsc()):
            return _Solves(pencil, "LM", sign * bound, solve if sign > 0 else lambda b: -solve(b))
    raise Unresolved("found no end to the spectrum. Check that M is positive definite, or pass a sigma")


def _search(pencil: Pencil, wanted: Wanted, maxiter: int, operator: _Products | _Solves) -> tuple[Pairs, Pairs]:
    """One run can miss copies of a repeated eigenvalue, so runs go on until one finds nothing better."""
    locked = pencil.no_pairs()
    for seed in range(2 * wanted.k + MOST_DETOURS):
        if len(locked.values) == pencil.size:
            return locked, pencil.no_pairs()
        transform, purify = operator.beside(locked)
        missing, bar = wanted.k - len(locked.values), -np.inf
        if missing <= 0:
            last = locked.take(wanted.ranking(locked.values, pencil.scales(locked) + 1)[[wanted.k - 1]])
            bar = float(operator.merit(operator.image(last.values))[0])
        start = purify(noise(pencil.size, seed).numpy().astype(pencil.dtype))
        basis, are_wanted = lanczos(pencil, transform, locked.vectors, start, max(missing, 1), bar, maxiter)
        if not basis.size:  # Solves see nothing of huge eigenvalues, and have found all the others.
            if missing > 0:
                raise Unresolved(OUT_OF_REACH)
            return locked, pencil.no_pairs()
        try:
            found = pencil.ritz_pairs(purify(basis))
        except LinAlgError:
            raise Unresolved("lost its basis. Check that M is positive definite, and move sigma") from None
        if missing <= 0 and are_wanted:
            rivals = last.joined(found)
            scales = pencil.scales(rivals) + 1
            if wanted.ranking(rivals.values, scales)[0] == 0 or np.ptp(rivals.values) <= TIE * scales.min():
                return locked, found
        if wanted.k == 1 and are_wanted and not wanted.needs_runner_up:  # A missed copy would be no better.
            return locked.joined(found), pencil.no_pairs()
        locked = locked.joined(found)
    raise Unresolved("met too many eigenvalues that blur the wanted ones. Pass a sigma nearer to those")
