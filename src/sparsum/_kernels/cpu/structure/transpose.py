"""The transpose by a counting sort on columns: count, scan, place. O(entries + columns)."""

from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, prefetch_for_writing
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split_with_tables
from sparsum._kernels.cpu.runtime.operands import BITS, as_bits
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import last_at_most

# Writes go all over the output, so the place of the entry this far ahead is fetched meanwhile.
LOOKAHEAD = 24
# A smaller output stays in cache, where prefetching only costs time.
PREFETCH_FROM_ENTRIES = 1 << 20
# A smaller output fits one core's cache, and threads would only take its lines from each other.
FEWEST_TO_SHARE = 1 << 17
# Entries whose rows are marked at a time, in the first-level cache.
STRETCH = 1024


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
    marks: Pointer,
    out_idx: Pointer,
    values: Pointer,
    moved: Pointer,
) -> int:
    cursors = advance(tables, task.chunk * columns)
    entry, end = share(task, ptr[rows])
    row = last_at_most(ptr, rows, 0, entry)
    limit = end - LOOKAHEAD if ptr[rows] >= PREFETCH_FROM_ENTRIES else 0
    marks, marked = advance(marks, task.worker * STRETCH), row
    while entry < end:
        # Marking where rows start, and then taking the entries in one loop, leaves no branch at the end of a row.
        start, stop = entry, min(entry + STRETCH, end)
        for i in range(stop - start):
            marks[i] = 0
        while ptr[marked + 1] < stop:
            marked += 1
            marks[ptr[marked] - start] = marked
        while entry < stop:
            row = max(row, marks[entry - start])
            if entry < limit:
                ahead = cursors[idx[entry + LOOKAHEAD]]
                prefetch_for_writing(out_idx, ahead)
                prefetch_for_writing(moved, ahead)
            column = idx[entry]
            place = cursors[column]
            cursors[column] = place + 1
            out_idx[place], moved[place] = row, entry if values is None else values[entry]
            entry += 1
    return 0


def transpose(ptr: Tensor, idx: Tensor, columns: int, values: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    if values is not None and values.itemsize not in BITS:
        out_ptr, out_idx, order = transpose(ptr, idx, columns)
        return out_ptr, out_idx, PORTABLE.gather(values, order)
    entries, rows, dtype, room = idx.numel(), ptr.numel() - 1, ptr.dtype, Scratch()
    plan = split_with_tables(entries, columns) if entries >= FEWEST_TO_SHARE else SERIAL
    tables, out_ptr = room.empty(dtype, plan.chunks * columns), empty(dtype, columns + 1)
    out_idx, moved = empty(dtype, entries), empty(dtype if values is None else values.dtype, entries)
    _count(plan, idx, entries, tables, columns)
    scan_tables(SERIAL, tables, plan.chunks, columns, out_ptr)
    payload = (None, moved) if values is None else (as_bits(values), as_bits(moved))
    _place(plan, ptr, rows, idx, tables, columns, room.empty(dtype, plan.workers * STRETCH), out_idx, *payload)
    return out_ptr, out_idx, moved
