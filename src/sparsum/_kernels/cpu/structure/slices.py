"""Rows, column ranges and triangles. Each row of the result is one run of entries: measure, scan, copy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import INT32_MAX, INT64_MAX, elements
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import BITS, as_bits
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span
from sparsum._kernels.cpu.structure.rows import ROW_COST, Csr, accumulate, cut
from sparsum._kernels.portable.slices import Part

# Finding a row's run takes about as long as this many steps of work.
SEARCH_COST = 8
# From this many entries up, a block copy repays the cost of calling it.
LONG_RUN = 16


def outputs_for(idx: Tensor, values: Tensor | None, entries: int) -> tuple[Tensor, Tensor, Span | None, Span]:
    """A part's idx and third array, and as bits the values to read and that array."""
    out_idx, moved = empty(idx.dtype, entries), empty(idx.dtype if values is None else values.dtype, entries)
    return (
        out_idx,
        moved,
        None if values is None else as_bits(values),
        Span((moved.data_ptr(), BITS[moved.itemsize], moved)),
    )


def for_any_values(kernel: Callable[..., Part]) -> Callable[..., Part]:
    """Values too wide for a kernel to move are gathered afterwards."""

    @functools.wraps(kernel)
    def run(ptr: Tensor, idx: Tensor, values: Tensor | None, *arguments: Any) -> Part:
        if values is None or values.itemsize in BITS:
            return kernel(ptr, idx, values, *arguments)
        ptr, idx, source = kernel(ptr, idx, None, *arguments)
        return ptr, idx, PORTABLE.gather(values, source)

    return run


@Kernel
def _copy_runs(task: Task, starts: Pointer, picks: Pointer, idx: Pointer, values: Pointer, shift: int, out: Csr) -> int:
    """Row r of `out` is the run that begins at starts[picks[r]], or at starts[r]."""
    first, entry = cut(out.ptr, out.rows, task.chunk, task.chunks)
    last, end = cut(out.ptr, out.rows, task.chunk + 1, task.chunks)
    for row in range(first, min(last + 1, out.rows)):
        stop, offset = min(out.ptr[row + 1], end), starts[row if picks is None else picks[row]] - out.ptr[row]
        if values is not None and stop - entry >= LONG_RUN:
            copy_items(advance(out.values, entry), advance(values, entry + offset), stop - entry)
            target, run = advance(out.idx, entry), advance(idx, entry + offset)
            if shift == 0:
                copy_items(target, run, stop - entry)
            else:
                for i in range(stop - entry):
                    target[i] = run[i] - shift
            entry = stop
        while entry < stop:
            source = entry + offset
            out.idx[entry], out.values[entry] = idx[source] - shift, source if values is None else values[source]
            entry += 1
    return 0


def _runs(
    starts: Any, picks: Tensor | None, ptr: Tensor, entries: int, idx: Tensor, values: Tensor | None, shift: int
) -> Part:
    (out_idx, moved, source, target), rows = outputs_for(idx, values, entries), ptr.shape[0] - 1
    _copy_runs(
        split(entries // 2 + ROW_COST * rows), starts, picks, idx, source, shift, Csr(rows, ptr, out_idx, target)
    )
    return ptr, out_idx, moved


@Kernel
def _measure_rows(task: Task, ptr: Pointer, rows: Pointer, count: int, out_ptr: Pointer) -> int:
    out_ptr[0] = total = 0
    for i in range(count):
        total += ptr[rows[i] + 1] - ptr[rows[i]]
        out_ptr[i + 1] = total
    return total


@for_any_values
def take_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, rows: Tensor) -> Part:
    count = rows.shape[0]
    out_ptr = empty(ptr.dtype, count + 1)
    entries = _measure_rows(SERIAL, ptr, rows, count, out_ptr)
    if max(entries, count) > INT32_MAX and ptr.dtype == torch.int32:
        return PORTABLE.take_rows(ptr, idx, values, rows)
    return _runs(ptr, rows, out_ptr, entries, idx, values, 0)


class Band(NamedTuple):
    """Row r keeps the columns from start + r * start_slope up to stop + r * stop_slope."""

    start: int
    start_slope: int
    stop: int
    stop_slope: int


@Kernel
def _measure_band(task: Task, a: Csr, band: Band, starts: Pointer, counts: Pointer) -> int:
    (first, last), idx = share(task, a.rows), a.idx
    for row in range(first, last):
        start, stop = band.start + row * band.start_slope, band.stop + row * band.stop_slope
        low = high = widen(a.ptr[row])
        size = a.ptr[row + 1] - low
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


def _take_band(ptr: Tensor, idx: Tensor, values: Tensor | None, band: Band, shift: int) -> Part:
    rows = ptr.shape[0] - 1
    starts, out_ptr = Scratch().empty(ptr.dtype, rows), empty(ptr.dtype, rows + 1)
    _measure_band(split(SEARCH_COST * rows), Csr(rows, ptr, idx), band, starts, out_ptr)
    return _runs(starts, None, out_ptr, accumulate(SERIAL, out_ptr, rows), idx, values, shift)


@for_any_values
def slice_columns(ptr: Tensor, idx: Tensor, values: Tensor | None, start: int, stop: int) -> Part:
    return _take_band(ptr, idx, values, Band(start, 0, stop, 0), start)


@for_any_values
def take_triangle(ptr: Tensor, idx: Tensor, values: Tensor | None, offset: int, upper: bool) -> Part:
    return _take_band(ptr, idx, values, Band(offset, 1, INT64_MAX, 0) if upper else Band(0, 0, offset + 1, 1), 0)


@Kernel
def _copy_rows(task: Task, a: Csr, first: int, values: Pointer, shift: int, row: int, entry: int, out: Csr) -> int:
    """Copy the `a.rows` rows from `first` on to that row and entry of `out`."""
    start, stop = share(task, a.rows + 1)
    begin = widen(a.ptr[first])
    for i in range(start, stop):
        out.ptr[row + i] = a.ptr[first + i] - begin + entry
    start, stop = share(task, a.ptr[first + a.rows] - begin)
    for i in range(start, stop):
        out.idx[entry + i] = a.idx[begin + i] + shift
    if values is not None:
        copy_items(advance(out.values, entry + start), advance(values, begin + start), stop - start)
    return 0


def slice_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, first: int, stop: int) -> Part:
    if values is None or values.itemsize not in BITS:
        return PORTABLE.slice_rows(ptr, idx, values, first, stop)
    bounds, rows = elements(ptr), stop - first
    entries, out_ptr = bounds[stop] - bounds[first], empty(ptr.dtype, rows + 1)
    out_idx, moved, source, target = outputs_for(idx, values, entries)
    _copy_rows(split(entries // 4), Csr(rows, ptr, idx), first, source, 0, 0, 0, Csr(rows, out_ptr, out_idx, target))
    return out_ptr, out_idx, moved


def stack_rows(blocks: Sequence[Sequence[Tensor]], shifts: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    parts, rows, entries = [], 0, 0
    for (ptr, idx), shift in zip(blocks, shifts, strict=True):
        parts.append((split(idx.shape[0] // 8), Csr(ptr.shape[0] - 1, ptr, idx), 0, None, shift, rows, entries))
        rows, entries = rows + ptr.shape[0] - 1, entries + idx.shape[0]
    out = Csr(rows, empty(dtype, rows + 1), empty(dtype, entries))
    for part in parts:
        _copy_rows(*part, out)
    return out.ptr, out.idx
