"""Dropping entries, by a mask or by a map of the columns: count, then copy. Neither pass branches on the data."""

from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import as_bits, flat
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span, Words
from sparsum._kernels.cpu.structure.rows import Csr, first_at_least, sum_before
from sparsum._kernels.cpu.structure.slices import for_any_values, outputs_for, take_rows
from sparsum._kernels.cpu.structure.sort import sort_buckets
from sparsum._kernels.cpu.structure.transpose import transpose
from sparsum._kernels.portable.slices import Part

# Entries are copied this many at a time, and their places stay in the first-level cache for the row pointers to read.
STRETCH = 1024
# How a list of columns is ordered.
RISING, SHUFFLED, REPEATED = range(3)


@inline
def _new_column(idx: Pointer, keep: Pointer, renumbered: Pointer, entry: int) -> int:
    """-1 for an entry that is dropped."""
    column: int = widen(idx[entry])
    if renumbered is not None:
        column = widen(renumbered[column])
    if keep is not None:
        column |= int(keep[entry] != 0) - 1
    return column


@Kernel
def _count_kept(task: Task, idx: Pointer, entries: int, keep: Pointer, renumbered: Pointer, counts: Pointer) -> int:
    (entry, stop), count = share(task, entries), 0
    while entry < stop:
        entry, count = entry + 1, count + (_new_column(idx, keep, renumbered, entry) >= 0)
    counts[task.chunk] = count
    return count


@Kernel
def _copy_kept(
    task: Task, a: Csr, values: Pointer, keep: Pointer, renumbered: Pointer, counts: Pointer, places: Pointer, out: Csr
) -> int:
    entry, end = share(task, a.ptr[a.rows])
    at, places = sum_before(counts, task.chunk), advance(places, task.worker * STRETCH)
    row, full = first_at_least(a.ptr, 0, a.rows, entry), at + counts[task.chunk]
    while entry < end:
        start, stop = entry, min(entry + STRETCH, end)
        # Every entry is written, and the next overwrites one that is dropped. Past `full` lies another chunk's part.
        while entry < stop and at < full:
            column = _new_column(a.idx, keep, renumbered, entry)
            places[entry - start], out.idx[at], out.values[at] = at, column, entry if values is None else values[entry]
            entry, at = entry + 1, at + (column >= 0)
        while entry < stop:
            places[entry - start], entry = at, entry + 1
        while a.ptr[row] < stop:
            out.ptr[row], row = places[a.ptr[row] - start], row + 1
    while task.chunk == task.chunks - 1 and row <= a.rows:
        out.ptr[row], row = at, row + 1
    return 0


def _kept(
    ptr: Tensor, idx: Tensor, values: Tensor | None, keep: Tensor | None, renumbered: Span | None, room: Scratch
) -> Part:
    rows, entries = ptr.shape[0] - 1, idx.shape[0]
    plan = split(entries + rows)
    counts, out_ptr = Words([0] * plan.chunks), empty(ptr.dtype, rows + 1)
    kept = _count_kept(plan, idx, entries, keep, renumbered, counts)
    out_idx, moved, source, target = outputs_for(idx, values, kept)
    places = room.empty(ptr.dtype, plan.workers * STRETCH)
    _copy_kept(plan, Csr(rows, ptr, idx), source, keep, renumbered, counts, places, Csr(rows, out_ptr, out_idx, target))
    return out_ptr, out_idx, moved


@for_any_values
def keep_entries(ptr: Tensor, idx: Tensor, values: Tensor | None, keep: Tensor) -> Part:
    return _kept(ptr, idx, values, flat(keep), None, Scratch())


@Kernel
def _map_columns(task: Task, picked: Pointer, count: int, renumbered: Pointer, columns: int) -> int:
    """Each column's place among those picked, or -1. Returns how they are ordered."""
    for column in range(columns):
        renumbered[column] = -1
    falls, repeats, last = 0, 0, -1
    for place in range(count):
        column = picked[place]
        falls, repeats = falls | (column < last), repeats | (renumbered[column] >= 0)
        renumbered[column], last = place, column
    return REPEATED if repeats else SHUFFLED if falls else RISING


@for_any_values
def take_columns(ptr: Tensor, idx: Tensor, values: Tensor | None, picked: Tensor, columns: int) -> Part:
    count, room = picked.shape[0], Scratch()
    ordering = _map_columns(SERIAL, picked, count, renumbered := room.empty(idx.dtype, columns), columns)
    if ordering == REPEATED:
        distinct, copies = picked.unique(return_inverse=True)
        ptr, idx, moved = take_columns(ptr, idx, values, distinct, columns)
        by_columns = take_rows(*transpose(ptr, idx, len(distinct), moved), copies)
        return transpose(by_columns[0], by_columns[1], len(ptr) - 1, by_columns[2])
    ptr, idx, moved = _kept(ptr, idx, values, None, renumbered, room)
    if ordering == SHUFFLED:
        sort_buckets(ptr, idx, as_bits(moved), count.bit_length(), min(count, idx.shape[0]))
    return ptr, idx, moved
