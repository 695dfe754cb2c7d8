"""torch.lobpcg: Knyazev's locally optimal block preconditioned conjugate gradients, on the matrix's device.

The basis [X, P, W] is kept M-orthonormal (Hetmaniuk and Lehoucq), and P is chosen among its weights (Duersch, Shao,
Yang and Gu), so the small eigenproblem stays well conditioned to the end.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._tensor import eager_only, implements
from sparsum.linalg import _checks as checks
from sparsum.linalg._eigen.arguments import checked_guess, checked_k, checked_limits, mass_matrix, matrix_map
from sparsum.linalg._eigen.derivative import Problem, differentiable_pairs, is_tracked, mixed
from sparsum.linalg._eigen.hermitian import OfEntries
from sparsum.linalg._eigen.lanczos import SEARCH_TOLERANCE
from sparsum.linalg._eigen.pencil import EPS, MOST_ROUNDINGS, Pairs, Pencil, Unresolved, indefinite_mass
from sparsum.linalg._eigen.product_pencil import ProductPencil
from sparsum.linalg._eigen.search import RESTARTS_PER_UNKNOWN, SMALL, Spectrum, Wanted, first_to_succeed
from sparsum.linalg._eigen.space import Space, on_host
from sparsum.linalg._iterative.preconditioners import NAMES, as_callable, named
from sparsum.linalg._layout import Operator, in_double
from sparsum.linalg._operator import MatrixMap, is_scipy_operator, through_numpy

# torch's.
DEFAULT_ITERATIONS = 1000
# Relative to the rows' entries. A value's error goes with the square, but a gradient's goes with the residual itself.
DEFAULT_TOLERANCE, GRADIENT_TOLERANCE = 1e-9, 1e-12
# Vectors beyond the k wanted. They keep the last from stalling beside a near neighbour, and show a copy that k cuts.
GUARDS = 2
# A direction is dropped if its share of a Gram matrix is under this, since the rounding of the others is as large.
DEPENDENT = 1e-14
# Orthonormalising is repeated until a pass shrinks no direction's square under this.
SURVIVING, MOST_PASSES = 0.25, 4


def _orthonormal(pencil: Pencil, block: Tensor, beside: Tensor) -> Tensor:
    """An M-orthonormal basis for what the block adds to the M-orthonormal columns `beside`."""
    space, peaks = pencil.space, pencil.space.peaks(block)
    if not peaks.isfinite().all():
        raise Unresolved("met NaN or infinity in the preconditioner's result. Use another iK")
    block = block / peaks.clamp(min=torch.finfo(peaks.dtype).tiny)
    for _ in range(MOST_PASSES):
        parts = space.inner(beside, pencil.weighted(block))
        block = torch.addmm(block, beside, parts, alpha=-1)
        gram = on_host(space.inner(block, pencil.weighted(block)))
        left, taken = gram.diagonal().real, (np.abs(on_host(parts)) ** 2).sum(0)
        is_new = np.abs(left) > DEPENDENT**2 * taken
        scaling = np.divide(1, np.sqrt(np.abs(left)), out=np.zeros(len(left)), where=is_new)
        # NumPy's BLAS has threads of its own, which would go on spinning against torch's.
        shares, turn = map(on_host, torch.linalg.eigh(torch.from_numpy(gram * scaling * scaling[:, None])))
        if shares.min(initial=0) < -(EPS**0.5):
            raise indefinite_mass()
        kept = shares > DEPENDENT * shares.max(initial=0)
        block = block @ space.tensor(scaling[:, None] * turn[:, kept] / np.sqrt(shares[kept]))
        if not kept.any() or (shares.min() > SURVIVING and (left > SURVIVING * taken).all()):
            break
    return block


def _iterate(
    pencil: Pencil, wanted: Wanted, width: int, guess: Tensor | None, precondition: Operator | None
) -> tuple[Pairs, Pairs]:
    space, k, maxiter = pencil.space, wanted.k, wanted.maxiter or RESTARTS_PER_UNKNOWN * pencil.space.size
    if space.size <= max(3 * width, SMALL):
        return pencil.ritz_pairs(space.identity()), pencil.no_pairs()
    basis = space.zeros(0) if guess is None else _orthonormal(pencil, in_double(guess), space.zeros(0))
    # Preconditioned noise is smooth, and all but vanishes under penalties. Plain noise makes up for what that drops.
    for smoothing in (precondition, None):
        if missing := width - basis.shape[1]:
            noise = space.noise_columns(missing, basis.shape[1])
            basis = torch.cat([basis, _orthonormal(pencil, smoothing(noise) if smoothing else noise, basis)], 1)
    for _ in range(maxiter + 1):
        values, weights = pencil.projected_pairs(basis, pencil.times(basis))
        order = wanted.ranking(values, values)
        best, rest = torch.from_numpy(weights[:, order]).tensor_split([width], 1)
        # P spans the part of the last step that lies beside the new X.
        steps = rest @ torch.linalg.qr(rest[:width].mH).Q
        basis = basis @ torch.cat([best, steps], 1).to(basis)
        pairs = Pairs(values[order[:width]], basis[:, :width].contiguous())
        residuals = pencil.residuals(pairs)
        errors, limits = pencil.errors(pairs, residuals), np.full(width, wanted.tol)
        # The runner-up shows whether k cuts a value's copies, and whether a guess has missed a better vector.
        judged = k + (wanted.needs_runner_up or guess is not None)
        if judged > k:
            gap = abs(pairs.values[k] - pairs.values[k - 1]) / (pencil.scales(pairs.take([k]))[0] + 1)
            limits[k] = max(wanted.tol, SEARCH_TOLERANCE * gap)
        if (errors <= limits)[:judged].all():
            return pairs.take(slice(k)), pairs.take(slice(k, judged))
        residuals = Pairs(errors, residuals).take(~(errors <= wanted.tol)).vectors
        basis = torch.cat(
            [basis, _orthonormal(pencil, precondition(residuals) if precondition else residuals, basis)], 1
        )
    raise Unresolved(
        f"did not converge: after {maxiter} iterations the relative residual is {errors[:judged].max():.1e}, where "
        f"{wanted.tol:.1e} was asked for. Raise niter or n, or pass a preconditioner iK"
    )


def _preconditioner(A: MatrixMap, iK: Any) -> Operator | None:
    """On columns in double precision."""
    if iK is None:
        return None
    if isinstance(iK, str) and iK not in NAMES:
        raise ValueError(f"iK must be one of {', '.join(map(repr, NAMES))}, a matrix or a function, not {iK!r}")
    if (function := as_callable(iK, A.shape)) is None:
        return named(iK, A.layout, A.values.detach())[0]
    apply = through_numpy(function) if is_scipy_operator(iK) else function
    return lambda block: in_double(A.applying(apply, "iK", block.to(A.dtype)).detach())


@implements(torch.lobpcg)
@eager_only
def lobpcg(
    A: Tensor,
    k: int | None = None,
    B: Tensor | None = None,
    X: Tensor | None = None,
    n: int | None = None,
    iK: Any = None,
    niter: int | None = None,
    tol: float | None = None,
    largest: bool | None = None,
    method: str | None = None,
    **internals: Any,
) -> tuple[Tensor, Tensor]:
    if given := [name for name, value in internals.items() if value is not None]:
        raise NotImplementedError(f"lobpcg takes no {given[0]} with a SparseTensor: leave it out")
    if method not in (None, "ortho", "basic"):
        raise ValueError(f'method must be "ortho" or "basic", not {method!r}')
    if A.dim() > 2:
        operands: tuple[Any, ...] = A, B, X, iK
        samples = [[x[i] if getattr(x, "ndim", 0) == A.dim() else x for x in operands] for i in range(len(A))]
        found = [lobpcg(a, k, b, x, n, inverse, niter, tol, largest) for a, b, x, inverse in samples]
        return torch.stack([w for w, _ in found]), torch.stack([v for _, v in found])
    matrix = matrix_map("lobpcg", A)
    (mass, masses), start = mass_matrix(matrix, B, "B"), checked_guess(matrix, X, "X", dims=2)
    guessed, space, operator = 0 if start is None else start.shape[1], Space.of(matrix), OfEntries(matrix, "A")
    k = checked_k((guessed or 1) if k is None else k, space.size)
    width = max(k + GUARDS, guessed + 1, 0 if n is None else checks.checked_count(n, "n"))
    maxiter = None if niter == -1 else DEFAULT_ITERATIONS if niter is None else checks.checked_count(niter, "niter")
    tol, track = checked_limits(DEFAULT_TOLERANCE if tol is None else tol, None)[0], is_tracked(matrix.values, masses)
    tol, largest = max(min(tol, GRADIENT_TOLERANCE) if track else tol, MOST_ROUNDINGS * EPS), largest in (None, True)
    wanted, precondition = Wanted(k, "LA" if largest else "SA", None, track, tol, maxiter), _preconditioner(matrix, iK)

    def find(of_a: Tensor, of_m: Tensor | None, guess: Tensor | None) -> Spectrum:
        pencil = ProductPencil(space, operator.product(of_a, checks_symmetry=True), EPS, mass, of_m)
        route = functools.partial(_iterate, pencil, wanted, width, guess, precondition)
        return mixed(first_to_succeed("lobpcg", pencil, wanted, [route]))

    problem = Problem(space, operator, mass, precondition=precondition)
    values, vectors = differentiable_pairs(problem, find, matrix.values, masses, start)
    vectors = vectors * space.phases(vectors)
    return (values.flip(0), vectors.flip(1)) if largest else (values, vectors)
