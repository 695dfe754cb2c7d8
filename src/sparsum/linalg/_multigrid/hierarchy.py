"""Coarsens a matrix level by level.

Every level is scaled to a unit diagonal. Its entries then fit single precision whatever the problem's units, and the
smoother needs no diagonal. The coarse matrices come from products in double precision, so rounding a level afterwards
disturbs only its smoothing, and not the small eigenvalues that the levels below it stand for.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._layout import noise
from sparsum.linalg._multigrid import coarsening
from sparsum.linalg._multigrid.chebyshev import Smoother, chebyshev, estimate_spectrum
from sparsum.linalg._multigrid.coarsest import CLEARLY_NEGATIVE, coarsest_solver, not_definite
from sparsum.linalg._multigrid.cycle import Level
from sparsum.linalg._multigrid.matrices import Matrix

# The coarsest level has at most this share of the rows, within these limits, so that its factors stay small.
COARSEST_SHARE, FEWEST_TO_COARSEN, MOST_TO_FACTOR = 1 / 32, 24, 400
# The smoother's degree. A third saves an iteration or so, which does not repay its products.
DEGREE = 2
# A row is pinned, as by a penalty, if its neighbours pull on the modes with less than this share of its diagonal.
PINNED = 0.1
# The hierarchy's bytes over the matrix's, and the share of what is left of them that one level may take.
MOST_BYTES, LEVEL_SHARE = 4, 0.7
# On a mesh, A P has one or two times A's entries. Far more, as on a social graph, and P.T A P would be nearly dense.
MOST_GROWTH = 4
# Single precision errs by its epsilon over the root of the least eigenvalue: a few thousandths at this one.
LOWEST_IN_SINGLE = 1e-9
# The error in a Rayleigh quotient from rounding the entries, in their epsilons, and from the set-up's own sums.
ENTRY_ROUNDINGS, SETUP_ROUNDING = 1, 1e-14
# This lets through asymmetry of about a hundredth of the entries.
MOST_ASYMMETRY = 1e-4


class Scaled(NamedTuple):
    """A level's matrix S A S, with its modes in the same units and a bound on its eigenvalues."""

    A: Matrix
    scale: Tensor
    modes: Tensor
    bound: float


class Hierarchy(NamedTuple):
    """inv(A) is near `scale * v_cycle(levels, solve_coarsest, scale * b)`, with the cycle run in `dtype`."""

    scale: Tensor
    levels: list[Level]
    solve_coarsest: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    # Each level's rows and entries, how the last is solved, and the bytes of the arrays that A does not share.
    sizes: list[tuple[int, int]]
    method: str
    nbytes: int


def with_unit_diagonal(A: Matrix, modes: Tensor, null_below: Tensor | None = None) -> Scaled:
    """On a coarse level, an unknown whose diagonal is under `null_below` is a whole floating body, and is left out."""
    from sparsum._kernels.host.coarsening import read_diagonal, scale_both_sides

    diagonal, is_coupled, is_finite = read_diagonal(A.csr)
    if not is_finite:
        raise not_finite("A")
    roots = diagonal.sqrt()
    scale = roots.reciprocal()
    if null_below is not None:
        if (diagonal < -CLEARLY_NEGATIVE).any():
            raise not_definite("it has a negative eigenvalue")
        scale, roots = (torch.where(diagonal > null_below, x, 0) for x in (scale, roots))
    elif diagonal.min() <= 0:
        if len(faults := ((diagonal < 0) | ((diagonal == 0) & is_coupled)).nonzero()):
            raise not_definite(f"diagonal element {int(faults[0])} is {float(diagonal[faults[0]]):g}")
        # An empty row, as of a graph's isolated node, takes the units of the stiffest.
        scale.masked_fill_(diagonal == 0, 1 / (float(roots.max()) or 1))
    modes = modes * roots[:, None]
    weights = modes.abs().amax(1) if modes.shape[1] > 1 else modes[:, 0].abs()
    values, pulls, bound = scale_both_sides(A.csr, scale, is_coupled, weights)
    modes.masked_fill_((pulls < weights.mul_(PINNED))[:, None], 0)
    return Scaled(Matrix(A.pattern, values), scale, modes, bound)


def _radius(A: Matrix, bound: float, is_finest: bool) -> float:
    # No entry of a semidefinite matrix exceeds its unit diagonal.
    if is_finest and bound > 2 * A.shape[0]:
        raise not_definite("some entries are far larger than the diagonal")
    lowest, radius, asymmetry = estimate_spectrum(A, noise(A.shape[0], 0), bound)
    if is_finest and asymmetry > MOST_ASYMMETRY:
        raise LinAlgError('amg needs a symmetric matrix, and this one is not: use M="ilu" with gmres or bicgstab')
    if is_finest and lowest < -CLEARLY_NEGATIVE:
        raise not_definite("it has a negative eigenvalue")
    return radius


def _transfer(A: Matrix, T: Matrix, smoother: Matrix, cost: Callable[[Matrix], int], room: int) -> tuple[Matrix, ...]:
    """The prolongator and the coarse matrix. The tentative one serves where smoothing it would take too much room."""
    P = smoother.times(T)
    coarse = coarsening.galerkin_product(A, P, MOST_GROWTH * A.pattern.nnz * max(1, T.pattern.nnz / T.shape[0] / 2))
    if coarse is None or 2 * cost(P) + cost(coarse) > LEVEL_SHARE * room:
        P, coarse = T, coarsening.galerkin_product(A, T, math.inf)
    assert coarse is not None
    return P, coarse


def _smoothing_alone(A: Matrix, smoother: Smoother) -> Callable[[Tensor], Tensor]:
    return lambda b: smoother.unweighted(A, b).mul_(smoother.weight)


def build_hierarchy(matrix: Matrix, modes: Tensor, nodes: Tensor | None) -> Hierarchy:
    """`modes` and `nodes` are on the host. The levels end on the matrix's device."""
    (rows, _), device, given = matrix.shape, matrix.values.device, matrix.values.dtype
    most_to_factor = min(max(COARSEST_SHARE * rows, FEWEST_TO_COARSEN), MOST_TO_FACTOR)
    rounding = max(ENTRY_ROUNDINGS * torch.finfo(given).eps, SETUP_ROUNDING)

    def cost(part: Matrix) -> int:
        return part.pattern.store.nbytes + part.pattern.nnz * given.itemsize

    level = with_unit_diagonal(matrix.to(torch.float64), modes)
    scale, room = level.scale, MOST_BYTES * matrix.nbytes - matrix.values.nbytes - rows * given.itemsize
    # The squared length of each unknown's function on the finest level: one over its Rayleigh quotient there.
    masses, lowest, sizes = scale.new_ones(rows), 1.0, []
    steps: list[tuple[Matrix, Matrix, Smoother, Matrix]] = []
    while True:
        A, single = level.A, level.A.to(torch.float32)
        sizes.append((A.shape[0], A.pattern.nnz))
        radius = _radius(single, level.bound, not steps)
        smoother = chebyshev(radius, DEGREE)
        if A.shape[0] <= most_to_factor:
            break
        aggregates = coarsening.aggregate(A, level.modes, nodes)
        if not aggregates.total:
            break
        T, modes, nodes = coarsening.tentative_prolongator(aggregates, level.modes)
        T = T.on_known_pattern("tentative prolongator", A.pattern)
        jacobi = coarsening.prolongator_smoother(A, radius, level.modes, aggregates.grades)
        P, coarse = _transfer(A, T, jacobi, cost, room)
        room -= 2 * cost(P) + cost(coarse)
        columns = T.pattern.arrays[1]
        if steps:
            masses = coarsening.sums_by(columns, T.shape[1], T.values.square() * masses[T.pattern.coordinate(0)])
        else:
            masses = masses[: T.shape[1]]
        level = with_unit_diagonal(coarse, modes, rounding * masses)
        masses = torch.where(level.scale > 0, masses * level.scale.square(), 1)
        lowest = min(lowest, 1 / float(masses.max()))
        P = Matrix(P.pattern, level.scale.index_select(0, P.pattern.arrays[1]).mul_(P.values))
        steps.append((A, single, smoother, P))

    coarsest = coarsest_solver(A, masses, rounding) if A.shape[0] <= most_to_factor else None
    lowest = min(lowest, coarsest.lowest if coarsest else 1)
    dtype = torch.float32 if lowest > LOWEST_IN_SINGLE else given
    kept: list[Matrix] = []

    def placed(part: Matrix) -> Matrix:
        if part.pattern is matrix.pattern or (steps and part.pattern is steps[0][0].pattern):
            kept.append(Matrix(matrix.pattern, part.values.to(device, dtype)))
        else:
            kept.append(part.to(dtype, device))
        return kept[-1]

    levels = []
    for double, rounded, its_smoother, P in steps:
        P = P.to(dtype)
        levels.append(
            Level(placed(rounded if dtype == torch.float32 else double), its_smoother, placed(P), placed(P.transposed()))
        )
    solve = coarsest.solve if coarsest else _smoothing_alone(placed(A), smoother)
    scale = arrays.copy(scale, given).to(device) if given != scale.dtype else scale.to(device)
    nbytes = scale.nbytes + sum(x.values.nbytes if x.pattern is matrix.pattern else x.nbytes for x in kept)
    return Hierarchy(scale, levels, solve, dtype, sizes, coarsest.method if coarsest else "smoothed", nbytes)
