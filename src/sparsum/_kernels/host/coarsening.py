"""The passes over a matrix that multigrid's set-up makes. All values are float64.

With weights w, the link from i to j has the strength -w[i] A[i, j] w[j]. Where w is a near-null vector, that is the
conductance between the two, however the unknowns are scaled.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Split, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.structure.rows import Csr as Csr
from sparsum._kernels.cpu.structure.rows import whole_rows

# A link is weak, strong for its row alone, or fit to hold an aggregate together.
WEAK, STRONG, MUTUAL = range(3)
NO_AGGREGATE = -1
# Links within this factor tie, and the first wins, so that rounding does not choose the aggregates.
TIE = 1.001


def as_csr(ptr: Tensor, idx: Tensor, values: Tensor) -> Csr:
    return Csr(len(ptr) - 1, ptr, idx, flat(values))


def _plan(a: Csr) -> Split:
    return split(2 * len(a.idx) + a.rows)


def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


@Kernel
def _read_diagonal(task: Task, a: Csr, diagonal: Pointer, is_coupled: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    faults = 0
    for row in range(first, last):
        own, others = 0.0, 0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            value, is_own = a.values[entry], a.idx[entry] == row
            own += value if is_own else 0.0
            others += (value != 0) & (not is_own)
            faults += value - value != 0
        diagonal[row], is_coupled[row] = own, others > 0
    return faults


def read_diagonal(a: Csr) -> tuple[Tensor, Tensor, bool]:
    """The diagonal, which rows hold another nonzero, and whether all values are finite."""
    diagonal, is_coupled = empty(torch.float64, a.rows), empty(torch.bool, a.rows)
    return diagonal, is_coupled, not _read_diagonal(_plan(a), a, diagonal, is_coupled)


@Kernel
def _scale(
    task: Task, a: Csr, scale: Pointer, is_coupled: Pointer, w: Pointer, out: Pointer, pulls: Pointer, bounds: Pointer
) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    bound = 0.0
    for row in range(first, last):
        own, total, pull = scale[row], 0.0, 0.0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            column = a.idx[entry]
            value = a.values[entry] * own * scale[column] if is_coupled[column] | (column == row) else 0.0
            out[entry] = value
            total += abs(value)
            pull += 0.0 if column == row else abs(value) * w[column]
        pulls[row], bound = pull, max(bound, total)
    bounds[task.chunk] = bound
    return 0


def scale_both_sides(a: Csr, scale: Tensor, is_coupled: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, float]:
    """The values of S A S, the sums of |S A S| w off the diagonal, and Gershgorin's bound on the eigenvalues.

    A row that is not coupled fixes its unknown, so its column is cleared to match.
    """
    plan, values, pulls = _plan(a), empty(torch.float64, len(a.idx)), empty(torch.float64, a.rows)
    _scale(plan, a, scale, is_coupled, weights, values, pulls, bounds := empty(torch.float64, plan.chunks))
    return values, pulls, float(bounds.max())


@inline
def _strength(a: Csr, w: Pointer, row: int, entry: int) -> float:
    return 0.0 if a.idx[entry] == row else -a.values[entry] * (w[row] * w[a.idx[entry]])


@Kernel
def _find_strongest(task: Task, a: Csr, w: Pointer, strongest: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for row in range(first, last):
        most = 0.0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            most = max(most, _strength(a, w, row, entry))
        strongest[row] = most
    return 0


@Kernel
def _grade(task: Task, a: Csr, w: Pointer, strongest: Pointer, shares: Pointer, grades: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    share, lesser_share = shares[0], shares[1]
    for row in range(first, last):
        ours = strongest[row]
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            strength, theirs = _strength(a, w, row, entry), strongest[a.idx[entry]]
            is_mutual = (strength > share * min(ours, theirs)) & (strength > lesser_share * max(ours, theirs))
            grades[entry] = max(MUTUAL * is_mutual, STRONG * (strength > share * ours))
    return 0


def grade_links(
    a: Csr, weights: Tensor, share: float, lesser_share: float, completed: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each entry's grade.

    A link is strong for a node above `share` of that node's strongest. It is mutual if it is strong for one end, and
    above `lesser_share` at the other. `completed` fills in a vector at the nodes whose rows other ranks hold.
    """
    strongest, grades = empty(torch.float64, a.rows), empty(torch.int8, len(a.idx))
    _find_strongest(_plan(a), a, weights, strongest)
    _grade(_plan(a), a, weights, completed(strongest), _numbers(share, lesser_share), grades)
    return grades


@Kernel
def _seed(task: Task, a: Csr, grades: Pointer, seeded: Pointer) -> int:
    """A node whose mutual neighbours are all free starts an aggregate with them. Returns how many there are."""
    count = 0
    for row in range(a.rows):
        if seeded[row] != NO_AGGREGATE:
            continue
        entry, stop, neighbours = widen(a.ptr[row]), widen(a.ptr[row + 1]), 0
        while entry < stop and not (grades[entry] == MUTUAL) & (seeded[a.idx[entry]] != NO_AGGREGATE):
            neighbours += grades[entry] == MUTUAL
            entry += 1
        if entry == stop and neighbours:
            seeded[row] = count
            for link in range(a.ptr[row], stop):
                if grades[link] == MUTUAL:
                    seeded[a.idx[link]] = count
            count += 1
    return count


@Kernel
def _join(task: Task, a: Csr, w: Pointer, grades: Pointer, before: Pointer, after: Pointer) -> int:
    """Each free node joins the aggregate to which it has the strongest link. Returns how many did."""
    first, last = whole_rows(task, a.ptr, a.rows)
    joined = 0
    for row in range(first, last):
        chosen, most = before[row], 0.0
        if chosen == NO_AGGREGATE:
            for entry in range(a.ptr[row], a.ptr[row + 1]):
                strength, theirs = _strength(a, w, row, entry), before[a.idx[entry]]
                if (grades[entry] != WEAK) & (theirs != NO_AGGREGATE) & (strength > TIE * most):
                    chosen, most = theirs, strength
            joined += chosen != NO_AGGREGATE
        after[row] = chosen
    return joined


def seed(a: Csr, grades: Tensor, labels: Tensor) -> int:
    """Starts aggregates among the nodes whose label is NO_AGGREGATE, and returns their number."""
    return _seed(SERIAL, a, grades, labels)


def join(a: Csr, weights: Tensor, grades: Tensor, before: Tensor, after: Tensor) -> int:
    """One round of joining, from the labels `before` to those `after`. Returns how many nodes joined."""
    return _join(_plan(a), a, weights, grades, before, after)


@Kernel
def _jacobi_step(task: Task, a: Csr, w: Pointer, grades: Pointer, damping: Pointer, longest: int, out: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    zeros, omega = 0, damping[0]
    for row in range(first, last):
        own, lumped = -1, 0.0
        step = omega if a.ptr[row + 1] - a.ptr[row] <= longest else 0.0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            column, value = a.idx[entry], -step * a.values[entry]
            own = entry if column == row else own
            if grades is not None:
                is_dropped = (grades[entry] == WEAK) & (column != row)
                lumped += value * w[column] if is_dropped else 0.0
                value = 0.0 if is_dropped else value
            out[entry] = value
            zeros += (value == 0) & (column != row)
        if own >= 0:
            out[own] += 1 + (lumped / w[row] if lumped != 0 and w[row] != 0 else 0.0)
    return zeros


def jacobi_step(a: Csr, weights: Tensor, grades: Tensor | None, damping: float, longest: int) -> tuple[Tensor, int]:
    """The values of I - damping A, and how many are zeros off the diagonal.

    Weak links move to the diagonal in such a way that the product with the weights stays. A row of more than
    `longest` entries becomes the identity's.
    """
    values = empty(torch.float64, len(a.idx))
    return values, _jacobi_step(_plan(a), a, weights, grades, _numbers(damping), longest, values)
