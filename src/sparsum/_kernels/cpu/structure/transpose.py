"""The transpose by a counting sort on columns: count, scan, place. O(entries + columns)."""

from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, prefetch_for_writing, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split_with_tables
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import BITS
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, last_at_most
from sparsum._kernels.cpu.structure.slices import outputs_for

# Writes go all over the output, so the place of the entry this far ahead is fetched meanwhile.
LOOKAHEAD = 24
# A smaller output stays in cache, where prefetching only costs time.
PREFETCH_FROM_ENTRIES = 1 << 20
# A smaller output fits one core's cache, and threads would only take its lines from each other.
FEWEST_TO_SHARE = 1 << 16


@inline
def _count(task: Task, idx: Pointer, entries: int, tables: Pointer, columns: int) -> int:
    counts = advance(tables, task.chunk * columns)
    for column in range(columns):
        counts[column] = 0
    start, stop = share(task, entries)
    for entry in range(start, stop):
        counts[idx[entry]] += 1
    return 0


@inline
def _scan(task: Task, tables: Pointer, chunks: int, buckets: int, ptr: Pointer) -> int:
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


@inline
def _moved(values: Pointer, entry: int) -> int:
    return entry if values is None else values[entry]


@inline
def _request(idx: Pointer, entry: int, cursors: Pointer, out: Csr) -> None:
    ahead = cursors[idx[entry + LOOKAHEAD]]
    prefetch_for_writing(out.idx, ahead)
    prefetch_for_writing(out.values, ahead)


@inline
def _place(task: Task, a: Csr, values: Pointer, tables: Pointer, out: Csr) -> int:
    idx, cursors, entries = a.idx, advance(tables, task.chunk * out.rows), widen(a.ptr[a.rows])
    entry, end = share(task, entries)
    row, limit = last_at_most(a.ptr, a.rows, 0, entry), end - LOOKAHEAD - 4 if entries >= PREFETCH_FROM_ENTRIES else 0
    while entry < end:
        stop = min(widen(a.ptr[row + 1]), end)
        # A row's columns differ, so four can be read before any is written, and no load waits for a store.
        while entry + 4 <= stop:
            if entry < limit:
                for step in range(4):
                    _request(idx, entry + step, cursors, out)
            i, j, k, m = idx[entry], idx[entry + 1], idx[entry + 2], idx[entry + 3]
            v, w = _moved(values, entry), _moved(values, entry + 1)
            x, y = _moved(values, entry + 2), _moved(values, entry + 3)
            p, q, r, s = cursors[i], cursors[j], cursors[k], cursors[m]
            cursors[i], cursors[j], cursors[k], cursors[m] = p + 1, q + 1, r + 1, s + 1
            out.idx[p] = out.idx[q] = out.idx[r] = out.idx[s] = row
            out.values[p], out.values[q], out.values[r], out.values[s], entry = v, w, x, y, entry + 4
        while entry < stop:
            if entry < limit:
                _request(idx, entry, cursors, out)
            column, value = idx[entry], _moved(values, entry)
            place = cursors[column]
            cursors[column], out.idx[place], out.values[place], entry = place + 1, row, value, entry + 1
        row += 1
    return 0


@Kernel
def _count_columns(task: Task, idx: Pointer, entries: int, tables: Pointer, columns: int) -> int:
    return _count(task, idx, entries, tables, columns)


@Kernel
def scan_tables(task: Task, tables: Pointer, chunks: int, buckets: int, ptr: Pointer) -> int:
    return _scan(task, tables, chunks, buckets, ptr)


@Kernel
def _transpose(task: Task, a: Csr, values: Pointer, tables: Pointer, out: Csr) -> int:
    """A lone chunk counts and scans too, which saves two launches."""
    if task.chunks == 1:
        _count(task, a.idx, a.ptr[a.rows], tables, out.rows)
        _scan(task, tables, 1, out.rows, out.ptr)
    return _place(task, a, values, tables, out)


def transpose(ptr: Tensor, idx: Tensor, columns: int, values: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    if values is not None and values.itemsize not in BITS:
        out_ptr, out_idx, order = transpose(ptr, idx, columns)
        return out_ptr, out_idx, PORTABLE.gather(values, order)
    entries, dtype = idx.numel(), ptr.dtype
    plan = split_with_tables(entries, columns) if entries >= FEWEST_TO_SHARE else SERIAL
    tables = Scratch().empty(dtype, plan.chunks * columns)
    out_ptr, (out_idx, moved, source, target) = empty(dtype, columns + 1), outputs_for(idx, values, entries)
    if plan.chunks > 1:
        _count_columns(plan, idx, entries, tables, columns)
        scan_tables(SERIAL, tables, plan.chunks, columns, out_ptr)
    _transpose(plan, Csr(ptr.numel() - 1, ptr, idx), source, tables, Csr(columns, out_ptr, out_idx, target))
    return out_ptr, out_idx, moved
