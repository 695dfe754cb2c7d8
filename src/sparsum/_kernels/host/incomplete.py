"""A = L D U on A's own pattern, with unit diagonals in L and U: Gaussian elimination by rows that drops all fill."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, widen
from sparsum._kernels.cpu.runtime.launch import LONGEST_LAUNCH, SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.structure.rows import Csr, first_at_least

# An entry's elimination, in the launcher's steps.
ENTRY_COST = 32


@inline
def _size(number: complex) -> float:
    return abs(number.real) + abs(number.imag)


@inline
def _skip_to(idx: Pointer, entry: int, stop: int, column: int) -> int:
    """Usually the next entry. The search keeps a hub's long row from being read once for each neighbour."""
    if entry + 1 == stop or idx[entry + 1] >= column:
        return entry + 1
    return first_at_least(idx, entry + 2, stop, column)


@Kernel
def _eliminate(
    task: Task, a: Csr, diagonals: Pointer, inverses: Pointer, least: Pointer, is_definite: int, first: int, last: int
) -> int:
    """Returns 1 at a pivot that is not above its `least`."""
    for row in range(first, last):
        entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
        while a.idx[entry] < row:
            above, factor = a.idx[entry], a.values[entry]
            ours, theirs, end = entry + 1, diagonals[above] + 1, widen(a.ptr[above + 1])
            while ours < stop and theirs < end:
                if a.idx[ours] < a.idx[theirs]:
                    ours = _skip_to(a.idx, ours, stop, a.idx[theirs])
                elif a.idx[ours] > a.idx[theirs]:
                    theirs = _skip_to(a.idx, theirs, end, a.idx[ours])
                else:
                    a.values[ours] -= factor * a.values[theirs]
                    ours, theirs = ours + 1, theirs + 1
            a.values[entry] = factor * inverses[above]
            entry += 1
        pivot = a.values[entry]
        size = _size(pivot)
        if not (pivot.real if is_definite else size) > least[row]:
            return 1
        # Squaring the pivot itself could leave the range.
        real, imag = pivot.real / size, pivot.imag / size
        diagonals[row], inverses[row] = (
            entry,
            pivot.conjugate() * (1 / size) * (1 / (size * (real * real + imag * imag))),
        )
        for later in range(entry + 1, stop):
            a.values[later] *= inverses[row]
    return 0


def eliminate(ptr: Tensor, idx: Tensor, values: Tensor, least: Tensor, is_definite: bool) -> Tensor | None:
    """Overwrites the values with L and U, and returns the inverse of D. The whole diagonal must be stored.

    None if a pivot's size, or with `is_definite` its value, is not above `least` in its row.
    """
    rows = len(ptr) - 1
    a, diagonals, inverses = Csr(rows, ptr, idx, values), empty(torch.int64, rows), empty(values.dtype, rows)
    launches = 1 + ENTRY_COST * len(idx) // LONGEST_LAUNCH
    for launch in range(launches):
        first, last = rows * launch // launches, rows * (launch + 1) // launches
        if _eliminate(SERIAL, a, diagonals, inverses, least, int(is_definite), first, last):
            return None
    return inverses
