"""Coarsens a matrix level by level.

Every level is scaled to a unit diagonal. Its entries then fit single precision whatever the problem's units, and the
smoother needs no diagonal. The coarse matrices come from products in double precision, so rounding a level afterwards
disturbs only its smoothing, and not the small eigenvalues that the levels below it stand for.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._layout import noise
from sparsum.linalg._multigrid import coarsening
from sparsum.linalg._multigrid.chebyshev import Smoother, chebyshev, estimate_spectrum
from sparsum.linalg._multigrid.coarsest import CLEARLY_NEGATIVE, coarsest_solver, not_definite
from sparsum.linalg._multigrid.cycle import Level
from sparsum.linalg._multigrid.matrices import Linear, Matrix
from sparsum.linalg._multigrid.unknowns import Unknowns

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
# What the sums of the Galerkin products can leave of a Rayleigh quotient that should be zero.
SETUP_ROUNDING = 1e-14
# This lets through asymmetry of about a hundredth of the entries.
MOST_ASYMMETRY = 1e-4


class Scaled(NamedTuple):
    """A level's matrix S A S, with its modes in the same units and a bound on its eigenvalues."""

    A: Matrix
    scale: Tensor
    modes: Tensor
    bound: float
    unknowns: Unknowns


class Hierarchy(NamedTuple):
    """inv(A) is near `scale * v_cycle(levels, solve_coarsest, scale * b)`, with the cycle run in `dtype`."""

    scale: Tensor
    levels: list[Level]
    solve_coarsest: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    # Those of the finest level. `scale` has no places for ghosts.
    unknowns: Unknowns
    # Each level's rows and entries, how the last is solved, and the bytes of the arrays that A does not share.
    sizes: list[tuple[int, int]]
    method: str
    nbytes: int


def with_unit_diagonal(
    A: Matrix, modes: Tensor, unknowns: Unknowns, masses: Tensor | None = None, rounding: float = 0
) -> Scaled:
    """On a coarse level, an unknown whose diagonal is under `rounding` times its mass is null, and is dropped."""
    from sparsum._kernels.host.coarsening import read_diagonal, scale_both_sides

    diagonal, is_coupled, is_finite = read_diagonal(A.csr)
    if unknowns.greatest(not is_finite):
        raise not_finite("A")
    diagonal, is_coupled = unknowns.completed(diagonal), unknowns.completed(is_coupled)
    roots = diagonal.sqrt()
    scale = roots.reciprocal()
    if masses is not None:
        if unknowns.greatest(bool((diagonal < -CLEARLY_NEGATIVE * masses).any())):
            raise not_definite("it has a negative eigenvalue")
        scale, roots = (torch.where(diagonal > rounding * masses, x, 0) for x in (scale, roots))
    elif unknowns.greatest(-float(diagonal.min())) >= 0:
        faults = ((diagonal < 0) | ((diagonal == 0) & is_coupled)).nonzero()[:1, 0]
        found = f"{int(unknowns.in_whole(faults))} is {float(diagonal[faults]):g}" if len(faults) else None
        if found := unknowns.first(found):
            raise not_definite(f"diagonal element {found}")
        # An empty row, as of a graph's isolated node, takes the units of the stiffest.
        scale.masked_fill_(diagonal == 0, 1 / (unknowns.greatest(float(roots.max())) or 1))
    modes = modes * roots.div_(unknowns.greatest(float(roots.max())) or 1)[:, None]
    weights = modes.abs().amax(1) if modes.shape[1] > 1 else modes[:, 0].abs()
    values, pulls, bound = scale_both_sides(A.csr, scale, is_coupled, weights)
    modes.masked_fill_((pulls < weights.mul_(PINNED))[:, None], 0)
    return Scaled(Matrix(A.pattern, values), scale, unknowns.completed(modes), unknowns.greatest(bound), unknowns)


def _radius(A: Matrix, bound: float, unknowns: Unknowns, is_finest: bool) -> float:
    # No entry of a semidefinite matrix exceeds its unit diagonal.
    if is_finest and bound > 2 * unknowns.extent:
        raise not_definite("some entries are far larger than the diagonal")
    start = noise(A.shape[0], unknowns.start)
    lowest, radius, asymmetry = estimate_spectrum(unknowns.reading(A), start, bound, unknowns.dot)
    if is_finest and asymmetry > MOST_ASYMMETRY:
        raise LinAlgError('amg needs a symmetric matrix, and this one is not: use M="ilu" with gmres or bicgstab')
    if is_finest and lowest < -CLEARLY_NEGATIVE:
        raise not_definite("it has a negative eigenvalue")
    return radius


class _Transfer(NamedTuple):
    coarse: Matrix
    prolongator: Matrix
    unknowns: Unknowns
    nbytes: int


def _transfer(level: Scaled, tentative: coarsening.Tentative, jacobi: Matrix, room: int, itemsize: int) -> _Transfer:
    """To the next level. T itself serves as the prolongator where smoothing it takes too much room."""
    A, rows, T = level.A, level.unknowns, tentative.prolongator

    def nbytes(part: Matrix, unknowns: Unknowns) -> int:
        return unknowns.total(part.pattern.store.nbytes + part.pattern.nnz * itemsize)

    def attempt(P: Matrix, most_entries: float) -> _Transfer | None:
        if (found := coarsening.galerkin_product(A, P, most_entries, rows, tentative.columns)) is None:
            return None
        coarse, P, unknowns = found
        return _Transfer(coarse, P, unknowns, 2 * nbytes(P, rows) + nbytes(coarse, unknowns))

    pairs_of_modes = max(1, rows.total(T.pattern.nnz) / rows.total(T.shape[0]) / 2)
    smoothed = jacobi.times_once(T).on_known_pattern("prolongator", A.pattern)
    found = attempt(smoothed, MOST_GROWTH * pairs_of_modes * rows.total(A.pattern.nnz))
    if found is None or found.nbytes > LEVEL_SHARE * room:
        found = attempt(T.on_known_pattern("tentative prolongator", A.pattern), math.inf)
    assert found is not None
    return found


class _Step(NamedTuple):
    """A level on the host, before the cycle's precision is known. The last has no prolongator."""

    A: Matrix
    single: Matrix
    smoother: Smoother
    unknowns: Unknowns
    prolongator: Matrix | None = None


def _coarsen(
    level: Scaled, nodes: Tensor | None, fewest_rows: float, room: int, given: torch.dtype
) -> tuple[list[_Step], Tensor, float]:
    """The levels, the last one's masses, and the least Rayleigh quotient of any unknown's function.

    An unknown's mass is about the squared length of its function on the finest level, where its energy is 1.
    """
    steps: list[_Step] = []
    masses, lowest = level.scale.new_ones(1).expand(level.A.shape[0]), 1.0
    while True:
        A, single, unknowns = level.A, level.A.to(torch.float32), level.unknowns
        radius = _radius(single, level.bound, unknowns, not steps)
        step = _Step(A, single, chebyshev(radius, DEGREE), unknowns)
        aggregates = coarsening.aggregate(A, level.modes, nodes, unknowns) if unknowns.extent > fewest_rows else None
        if aggregates is None or not aggregates.held.extent:
            return [*steps, step], masses, lowest
        T, modes, nodes, columns = tentative = coarsening.tentative_prolongator(aggregates, level.modes, unknowns)
        jacobi = coarsening.prolongator_smoother(A, radius, level.modes, aggregates.grades, unknowns)
        coarse, P, held, nbytes = _transfer(level, tentative, jacobi, room, given.itemsize)
        if steps:
            shares = T.values.square() * unknowns.without_ghosts(masses).index_select(0, T.pattern.coordinate(0))
            columns.add_up(masses := coarsening.sums_by(T.pattern.coordinate(1), T.shape[1], shares))
        else:  # T's columns have a length of 1.
            masses = T.values.new_ones(T.shape[1])
        modes, masses = held.adopted(modes, columns), held.adopted(masses, columns)
        nodes = None if nodes is None else held.adopted(nodes, columns)
        level = with_unit_diagonal(coarse, modes, held, masses, _rounding(given))
        masses = torch.where(level.scale > 0, masses * level.scale.square(), 1)
        lowest, room = min(lowest, 1 / float(masses.max())), room - nbytes
        scaled = level.scale.index_select(0, P.pattern.coordinate(1)).mul_(P.values)
        steps.append(step._replace(prolongator=Matrix(P.pattern, scaled)))


def _rounding(given: torch.dtype) -> float:
    """The error in a Rayleigh quotient, from rounding the entries or from the set-up's own sums."""
    return max(torch.finfo(given).eps, SETUP_ROUNDING)


def _smoothing_alone(A: Linear, smoother: Smoother) -> Callable[[Tensor], Tensor]:
    return lambda b: smoother.unweighted(A, b).mul_(smoother.weight)


def build_hierarchy(matrix: Matrix, modes: Tensor, nodes: Tensor | None, unknowns: Unknowns) -> Hierarchy:
    """`modes` and `nodes` are on the host. The levels end on the matrix's device."""
    rows, device, given = unknowns.extent, matrix.values.device, matrix.values.dtype
    most_to_factor = min(max(COARSEST_SHARE * rows, FEWEST_TO_COARSEN), MOST_TO_FACTOR)
    finest = with_unit_diagonal(matrix.to(torch.float64), modes, unknowns)
    scale = unknowns.own(finest.scale).to(device, given)
    room = unknowns.total(MOST_BYTES * matrix.nbytes - matrix.values.nbytes - scale.nbytes)
    steps, masses, lowest = _coarsen(finest, nodes, most_to_factor, room, given)
    # Coarsening stops early where no links are strong, and there smoothing is enough.
    last = steps[-1]
    coarsest = coarsest_solver(last.A, masses, _rounding(given)) if last.unknowns.extent <= most_to_factor else None
    lowest = -unknowns.greatest(-min(lowest, coarsest.lowest if coarsest else 1))
    dtype = torch.float32 if lowest > LOWEST_IN_SINGLE else given
    held = [scale.nbytes]

    def placed(part: Matrix) -> Matrix:
        is_finest = part.pattern is finest.A.pattern
        part = Matrix(matrix.pattern, part.values.to(device, dtype)) if is_finest else part.to(dtype, device)
        held.append(part.values.nbytes if is_finest else part.nbytes)
        return part

    def operator(step: _Step) -> Linear:
        return step.unknowns.reading(placed(step.single if dtype == torch.float32 else step.A))

    levels = []
    for step, below in itertools.pairwise(steps):
        assert step.prolongator is not None
        P, coarse = step.prolongator.to(dtype), below.unknowns
        transfers = coarse.reading(placed(P)), coarse.summing(placed(P.transposed()))
        levels.append(Level(operator(step), step.smoother, *transfers))
    solve = coarsest.solve if coarsest else _smoothing_alone(operator(last), last.smoother)
    sizes = [(step.unknowns.extent, step.unknowns.total(step.A.pattern.nnz)) for step in steps]
    method = coarsest.method if coarsest else "smoothed"
    return Hierarchy(scale, levels, solve, dtype, unknowns, sizes, method, sum(held))
