"""Each row's k best elements. A heap holds the best entries so far, and the unstored columns are merged in after."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat, native
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows

# An entry's pass through the heap, in the launcher's steps.
ENTRY_COST = 8


@inline
def _beats(x: float, y: float, largest: int) -> bool:
    high, low = choose(largest != 0, x, y), choose(largest != 0, y, x)
    return (high > low) | ((high != high) & (low == low))  # type: ignore[no-any-return]


@inline
def _is_worse(values: Pointer, entry: int, other: int, largest: int) -> bool:
    x, y = values[entry], values[other]
    return _beats(y, x, largest) | ((entry > other) & (not _beats(x, y, largest)))


@out_of_line
def _sink(values: Pointer, heap: Pointer, size: int, place: int, entry: int, largest: int) -> None:
    """Put `entry` at or below `place` in a heap whose root is its worst."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += _is_worse(values, heap[min(child + 1, size - 1)], heap[child], largest)
        if not _is_worse(values, heap[child], entry, largest):
            break
        heap[place], place = heap[child], child
    heap[place] = entry


@inline
def _rank(values: Pointer, start: int, stop: int, best: Pointer, size: int, largest: int) -> None:
    """The `size` best of a row's entries, best first."""
    for place in range(size - 1, -1, -1):
        _sink(values, best, size, place, start + place, largest)
    for entry in range(start + size, stop):
        if _beats(values[entry], values[best[0]], largest):
            _sink(values, best, size, 0, entry, largest)
    for last in range(size - 1, 0, -1):
        entry, best[last] = best[last], best[0]
        _sink(values, best, last, 0, entry, largest)


@Kernel
def _top_of_rows(
    task: Task, a: Csr, fill: Pointer, columns: int, k: int, largest: int, entries: Pointer, found: Pointer
) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for row in range(first, last):
        start, stop, best, places = (
            widen(a.ptr[row]),
            widen(a.ptr[row + 1]),
            advance(entries, row * k),
            advance(found, row * k),
        )
        size, ahead = min(k, stop - start), 0
        _rank(a.values, start, stop, best, size, largest)
        while ahead < size and not _beats(fill[0], a.values[best[ahead]], largest):
            ahead += 1
        gaps = min(k - ahead, columns - (stop - start))
        for rank in range(k - 1, ahead + gaps - 1, -1):
            best[rank] = best[rank - gaps]
        column = 0
        for rank in range(k):
            if ahead <= rank < ahead + gaps:
                while start < stop and a.idx[start] == column:
                    start, column = start + 1, column + 1
                best[rank], places[rank], column = -1, column, column + 1
            else:
                places[rank] = a.idx[best[rank]]
    return 0


def top_of_rows(
    ptr: Tensor, idx: Tensor, values: Tensor, fill: Tensor, columns: int, k: int, largest: bool
) -> tuple[Tensor, Tensor]:
    rows = len(ptr) - 1
    entries, found = empty(torch.int64, rows, k), empty(torch.int64, rows, k)
    if k:
        a, plan = Csr(rows, ptr, idx, flat(native(values))), split(ENTRY_COST * len(idx) + rows * k)
        _top_of_rows(plan, a, native(fill), columns, k, int(largest), entries, found)
    return entries, found
