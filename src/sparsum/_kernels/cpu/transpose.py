"""The transpose by a counting sort on columns: count, scan, place. O(entries + columns)."""

from torch import Tensor

from sparsum._kernels import portable
from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.compiler import Task
from sparsum._kernels.cpu.intrinsics import Pointer, advance, prefetch_for_writing
from sparsum._kernels.cpu.launch import SERIAL, Kernel, share, split_with_tables
from sparsum._kernels.cpu.operands import BITS, as_bits
from sparsum._kernels.cpu.rows import last_at_most

# Writes go all over the output, so the place of the entry this far ahead is fetched meanwhile.
LOOKAHEAD = 24
# A smaller output stays in cache, where prefetching only costs time.
PREFETCH_FROM_ENTRIES = 1 << 20


@Kernel
def _count(task: Task, idx: Pointer, entries: int, tables: Pointer, columns: int) -> int:
    counts = advance(tables, task.chunk * columns)
    for column in range(columns):
        counts[column] = 0
    start, stop = share(task, entries)
    for entry in range(start, stop):
        counts[idx[entry]] += 1
    return 0


@Kernel
def scan_tables(task: Task, tables: Pointer, chunks: int, buckets: int, ptr: Pointer) -> int:
    """Turn each chunk's count for each bucket into the place where it starts to write. Returns the largest bucket."""
    total, largest = 0, 0
    for bucket in range(buckets):
        ptr[bucket] = start = total
        at = bucket
        while at < chunks * buckets:
            tables[at], total = total, total + tables[at]
            at += buckets
        largest = max(largest, total - start)
    ptr[buckets] = total
    return largest


@Kernel
def _place(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    tables: Pointer,
    columns: int,
    out_idx: Pointer,
    values: Pointer,
    moved: Pointer,
) -> int:
    cursors = advance(tables, task.chunk * columns)
    entry, end = share(task, ptr[rows])
    row = last_at_most(ptr, rows, 0, entry)
    limit = end - LOOKAHEAD if ptr[rows] >= PREFETCH_FROM_ENTRIES else 0
    while entry < end:
        stop = min(ptr[row + 1], end)
        while entry < stop:
            if entry < limit:
                ahead = cursors[idx[entry + LOOKAHEAD]]
                prefetch_for_writing(out_idx, ahead)
                prefetch_for_writing(moved, ahead)
            column = idx[entry]
            place = cursors[column]
            cursors[column] = place + 1
            out_idx[place], moved[place] = row, entry if values is None else values[entry]
            entry += 1
        row += 1
    return 0


def transpose(ptr: Tensor, idx: Tensor, columns: int, values: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    if values is not None and values.itemsize not in BITS:
        out_ptr, out_idx, order = transpose(ptr, idx, columns)
        return out_ptr, out_idx, portable.gather(values, order)
    entries, dtype = len(idx), ptr.dtype
    plan = split_with_tables(entries, columns)
    tables, out_ptr = empty(dtype, plan.chunks, columns), empty(dtype, columns + 1)
    out_idx, moved = empty(dtype, entries), empty(dtype if values is None else values.dtype, entries)
    _count(plan, idx, entries, tables, columns)
    scan_tables(SERIAL, tables, plan.chunks, columns, out_ptr)
    payload = (None, moved) if values is None else (as_bits(values), as_bits(moved))
    _place(plan, ptr, len(ptr) - 1, idx, tables, columns, out_idx, *payload)
    return out_ptr, out_idx, moved
