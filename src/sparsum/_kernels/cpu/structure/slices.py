"""Rows and column ranges. Each row of the result is one run of the operand's entries: measure, scan, copy."""

import torch
from torch import Tensor

from sparsum._kernels import portable
from sparsum._kernels.arrays import INT32_MAX, empty
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split
from sparsum._kernels.cpu.runtime.operands import NATIVE, flat
from sparsum._kernels.cpu.structure.rows import ROW_COST, accumulate, cut
from sparsum._kernels.cpu.structure.segments import gather

# Finding a row's run takes about as long as this many steps of work.
SEARCH_COST = 8
# From this many entries up, a block copy repays the cost of calling it.
LONG_RUN = 16


@Kernel
def _copy_runs(
    task: Task,
    starts: Pointer,
    picks: Pointer,
    out_ptr: Pointer,
    rows: int,
    idx: Pointer,
    shift: int,
    out_idx: Pointer,
    values: Pointer,
    moved: Pointer,
) -> int:
    first, entry = cut(out_ptr, rows, task.chunk, task.chunks)
    last, end = cut(out_ptr, rows, task.chunk + 1, task.chunks)
    for row in range(first, min(last + 1, rows)):
        stop, offset = min(out_ptr[row + 1], end), starts[row if picks is None else picks[row]] - out_ptr[row]
        if values is not None and stop - entry >= LONG_RUN:
            copy_items(advance(moved, entry), advance(values, entry + offset), stop - entry)
            target, run = advance(out_idx, entry), advance(idx, entry + offset)
            if shift == 0:
                copy_items(target, run, stop - entry)
            else:
                for i in range(stop - entry):
                    target[i] = run[i] - shift
            entry = stop
        while entry < stop:
            source = entry + offset
            out_idx[entry], moved[entry] = idx[source] - shift, source if values is None else values[source]
            entry += 1
    return 0


def _runs(
    starts: Tensor, picks: Tensor | None, out_ptr: Tensor, entries: int, idx: Tensor, shift: int, values: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Row r is the run that begins at starts[picks[r]], or at starts[r]."""
    if values is not None and values.dtype not in NATIVE:
        _, out_idx, source = _runs(starts, picks, out_ptr, entries, idx, shift, None)
        return out_ptr, out_idx, gather(values, source)
    rows, dtype, values = out_ptr.shape[0] - 1, idx.dtype, None if values is None else flat(values)
    out_idx, moved = empty(dtype, entries), empty(dtype if values is None else values.dtype, entries)
    _copy_runs(split(entries + ROW_COST * rows), starts, picks, out_ptr, rows, idx, shift, out_idx, values, moved)
    return out_ptr, out_idx, moved


@Kernel
def _measure_rows(task: Task, ptr: Pointer, rows: Pointer, count: int, out_ptr: Pointer) -> int:
    out_ptr[0] = total = 0
    for i in range(count):
        total += ptr[rows[i] + 1] - ptr[rows[i]]
        out_ptr[i + 1] = total
    return total


def take_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = rows.shape[0]
    out_ptr = empty(ptr.dtype, count + 1)
    entries = _measure_rows(SERIAL, ptr, rows, count, out_ptr)
    if max(entries, count) > INT32_MAX and ptr.dtype == torch.int32:
        return portable.take_rows(ptr, idx, values, rows)
    return _runs(ptr, rows, out_ptr, entries, idx, 0, values)


@Kernel
def _measure_columns(
    task: Task, ptr: Pointer, rows: int, idx: Pointer, start: int, stop: int, starts: Pointer, counts: Pointer
) -> int:
    if task.chunk == 0:
        counts[0] = 0
    first, last = share(task, rows)
    for row in range(first, last):
        low = high = ptr[row] + 0
        size = ptr[row + 1] - low
        # In a banded matrix, most rows lie wholly outside the range or wholly inside it.
        if size > 0 and idx[low] < stop and idx[low + size - 1] >= start:
            if idx[low] >= start and idx[low + size - 1] < stop:
                high += size
            else:
                # Two binary searches in step, with no branch on the data.
                while size > 1:
                    half = size >> 1
                    low += half * (idx[low + half - 1] < start)
                    high += half * (idx[high + half - 1] < stop)
                    size -= half
                low, high = low + (idx[low] < start), high + (idx[high] < stop)
        starts[row], counts[row + 1] = low, high - low
    return 0


def slice_columns(
    ptr: Tensor, idx: Tensor, values: Tensor | None, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows = ptr.shape[0] - 1
    starts, out_ptr = empty(ptr.dtype, rows), empty(ptr.dtype, rows + 1)
    _measure_columns(split(SEARCH_COST * rows), ptr, rows, idx, start, stop, starts, out_ptr)
    return _runs(starts, None, out_ptr, accumulate(SERIAL, out_ptr, rows), idx, start, values)
