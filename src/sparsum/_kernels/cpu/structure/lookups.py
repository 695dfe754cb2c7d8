"""Checking indices, and searching rows for single positions."""

from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import BITS, as_bits, element, flat
from sparsum._kernels.cpu.runtime.scratch import Span, Words
from sparsum._kernels.cpu.structure.rows import Csr

# A binary search in a row that is not in cache, in the launcher's steps.
SEARCH_COST = 8
# A launch returns the sum over its chunks, and never has this many.
UNSOUND = 1 << 20


@Kernel
def _extents(task: Task, coords: Pointer, rank: int, entries: int, found: Pointer) -> int:
    start, stop = share(task, entries)
    for dim in range(rank):
        row = advance(coords, dim * entries)
        least = greatest = row[0]
        for i in range(start, stop):
            least, greatest = min(least, row[i]), max(greatest, row[i])
        at = 2 * (dim * task.chunks + task.chunk)
        found[at], found[at + 1] = least, greatest
    return 0


def extents(coords: Tensor) -> list[tuple[int, int]]:
    (rank, entries), plan = coords.shape, split(coords.numel() // 4)
    each = 2 * plan.chunks
    _extents(plan, flat(coords), rank, entries, found := Words([0] * (rank * each)))
    return [(min(own := found.numbers[at : at + each]), max(own)) for at in range(0, rank * each, each)]


@Kernel
def _copy_checked(task: Task, index: Pointer, count: int, size: int, out: Pointer) -> int:
    """Returns whether any index is out of range."""
    (start, stop), outside = share(task, count), 0
    for i in range(start, stop):
        out[i] = place = index[i] + (size if index[i] < 0 else 0)
        outside |= (place < 0) | (place >= size)
    return outside


def checked_index(index: Tensor, size: int) -> Tensor | None:
    out, count = empty(torch.int64, *index.shape), index.numel()
    return None if _copy_checked(split(count // 2), flat(index), count, size, out) else out


@Kernel
def _copy_lines(task: Task, given: Csr, entries: int, size: int, out: Csr) -> int:
    """Returns UNSOUND, or else whether a row is unsorted. No pointer is followed before it is checked."""
    (first, last), outside, unsorted = share(task, given.rows), 0, 0
    for row in range(first, last):
        start, stop, before = widen(given.ptr[row]), widen(given.ptr[row + 1]), -1
        if start < 0 or stop < start or stop > entries:
            return UNSOUND
        for entry in range(start, stop):
            out.idx[entry] = column = widen(given.idx[entry])
            outside |= (column < 0) | (column >= size)
            unsorted, before = unsorted | (column <= before), column
        out.ptr[row], out.ptr[row + 1] = start, stop
    return UNSOUND if outside or given.ptr[0] != 0 or given.ptr[given.rows] != entries else unsorted


def checked_lines(ptr: Tensor, idx: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool] | None:
    rows, entries = ptr.numel() - 1, idx.numel()
    out = Csr(rows, empty(dtype, rows + 1), empty(dtype, entries))
    faults = _copy_lines(split(rows + entries // 2), Csr(rows, flat(ptr), flat(idx)), entries, size, out)
    return None if faults >= UNSOUND else (out.ptr, out.idx, not faults)


@inline
def _find(a: Csr, row: int, column: int) -> int:
    entry = widen(a.ptr[row])
    size = a.ptr[row + 1] - entry
    if size == 0:
        return -1
    while size > 1:  # No branch on the data.
        half = size >> 1
        entry, size = choose(a.idx[entry + half] <= column, entry + half, entry), size - half
    return choose(a.idx[entry] == column, entry, -1)  # type: ignore[no-any-return]


@inline
def _write(entry: int, values: Pointer, fill: Pointer, out: Pointer, at: int) -> None:
    out[at] = entry if values is None else choose(entry >= 0, advance(values, entry), fill)[0]


def _outputs(ptr: Tensor, values: Tensor | None, fill: complex, count: int) -> tuple[Tensor, tuple[Any, ...]]:
    """The result, and as bits the values, the fill and that result."""
    if values is None:
        return (out := empty(ptr.dtype, count)), (None, None, out)
    out, source = empty(values.dtype, count), as_bits(values)
    return out, (source, element(values.dtype, fill, repr(fill)), Span((out.data_ptr(), source[1], out)))


@Kernel
def _find_entries(
    task: Task,
    a: Csr,
    width: int,
    rows: Pointer,
    columns: Pointer,
    count: int,
    values: Pointer,
    fill: Pointer,
    out: Pointer,
) -> int:
    """Returns whether any index is out of range."""
    start, stop = share(task, count)
    for i in range(start, stop):
        row, column = widen(rows[i]), widen(columns[i])
        row, column = row + (a.rows if row < 0 else 0), column + (width if column < 0 else 0)
        if (row < 0) | (row >= a.rows) | (column < 0) | (column >= width):
            return 1
        _write(_find(a, row, column), values, fill, out, i)
    return 0


def find_entries(
    ptr: Tensor, idx: Tensor, values: Tensor | None, fill: complex, rows: Tensor, columns: Tensor, width: int
) -> Tensor | None:
    if values is not None and values.itemsize not in BITS:
        return PORTABLE.find_entries(ptr, idx, values, fill, rows, columns, width)
    out, arrays = _outputs(ptr, values, fill, count := rows.shape[0])
    a, plan = Csr(ptr.shape[0] - 1, ptr, idx), split(SEARCH_COST * count)
    return None if _find_entries(plan, a, width, flat(rows), flat(columns), count, *arrays) else out


@Kernel
def _find_diagonal(task: Task, a: Csr, offset: int, length: int, values: Pointer, fill: Pointer, out: Pointer) -> int:
    start, stop = share(task, length)
    for i in range(start, stop):
        _write(_find(a, i + max(-offset, 0), i + max(offset, 0)), values, fill, out, i)
    return 0


def find_diagonal(ptr: Tensor, idx: Tensor, values: Tensor | None, fill: complex, offset: int, length: int) -> Tensor:
    if values is not None and values.itemsize not in BITS:
        return PORTABLE.find_diagonal(ptr, idx, values, fill, offset, length)
    out, arrays = _outputs(ptr, values, fill, length)
    _find_diagonal(split(SEARCH_COST * length // 2), Csr(0, ptr, idx), offset, length, *arrays)
    return out
