"""y[i] = sum over the entries (i, j) of A[i, j] * x[j], with one kernel for each kind of row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.products.spmv_analysis import BLOCK_ROWS, WINDOW, SpmvAnalysis, is_sorted_window
from sparsum._kernels.cpu.products.spmv_runs import multiply_run
from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, quotient, widen, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, Width, split
from sparsum._kernels.cpu.runtime.operands import HALVES
from sparsum._kernels.cpu.runtime.vectors import add, blend, lane_sum, load, load_indexed, multiply_add, zero_vector
from sparsum._kernels.cpu.structure.rows import PIECE, Csr, carries_slot, chunk_bounds, with_carries

BLOCK = Width(BLOCK_ROWS)
# Rows taken by length defeat the hardware's prefetcher, so each asks for a share of the next window's entries.
# With fewer entries than this, they all stay in the cores' own caches.
PREFETCH_FROM_ENTRIES = 1 << 19
# Entries asked for at a time: a cache line of float32.
LINE = Width(16)
# Rows that repeat the row above are multiplied about this many times as fast.
SPEED_OF_RUNS = 2


@inline
def value_at(values: Pointer, order: Pointer, entry: int) -> float:
    if order is None:
        return values[entry]  # type: ignore[no-any-return]
    return values[order[entry]]  # type: ignore[no-any-return]


@inline
def _term(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int) -> float:
    if idx is None:
        return value_at(values, order, entry)
    return value_at(values, order, entry) * x[idx[entry]]  # type: ignore[no-any-return]


@inline
def _add_block(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int, total: Any, lanes: Lanes) -> Any:
    block = load(values, entry, lanes) if order is None else load_indexed(values, order, entry, lanes)
    if idx is None:
        return add(block, total)
    return multiply_add(block, load_indexed(x, idx, entry, lanes), total)


@inline
def _piece(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int, stop: int, lanes: Lanes) -> float:
    total = zero(values)
    if entry + lane_count(lanes) <= stop:
        totals = zero_vector(values, lanes)
        while entry + lane_count(lanes) < stop:
            totals = _add_block(idx, values, order, x, entry, totals, lanes)
            entry += lane_count(lanes)
        # The last block overlaps the one before, so that the rest of the row costs no branch.
        whole = _add_block(idx, values, order, x, stop - lane_count(lanes), totals, lanes)
        return lane_sum(blend(totals, whole, entry + lane_count(lanes) - stop))  # type: ignore[no-any-return]
    if entry + 4 <= stop:
        total += (_term(idx, values, order, x, entry) + _term(idx, values, order, x, entry + 1)) + (
            _term(idx, values, order, x, entry + 2) + _term(idx, values, order, x, entry + 3)
        )
        entry += 4
    if entry + 2 <= stop:
        total += _term(idx, values, order, x, entry) + _term(idx, values, order, x, entry + 1)
        entry += 2
    if entry < stop:
        total += _term(idx, values, order, x, entry)
    return total  # type: ignore[no-any-return]


@inline
def _request(idx: Pointer, values: Pointer, order: Pointer, entry: int, stop: int, line: Lanes) -> int:
    while entry < stop:
        if idx is not None:
            prefetch(idx, entry, line)
        if order is None:
            prefetch(values, entry, line)
        if order is not None:
            prefetch(order, entry, line)
        entry += lane_count(line)
    return entry


@out_of_line
def _long_row(a: Csr, x: Pointer, entry: int, stop: int, lanes: Lanes) -> float:
    total = widen(zero(a.values))
    while entry < stop:
        total += _piece(a.idx, a.values, a.order, x, entry, min(entry + PIECE, stop), lanes)
        entry += PIECE
    return total  # type: ignore[no-any-return]


@inline
def _write_row(a: Csr, x: Pointer, row: int, entry: int, out: Pointer, lanes: Lanes) -> int:
    """Sum a row from `entry` on, and return its end."""
    stop: int = widen(a.ptr[row + 1])
    if stop - entry <= PIECE:
        out[row] = _piece(a.idx, a.values, a.order, x, entry, stop, lanes)
    else:
        out[row] = _long_row(a, x, entry, stop, lanes)
    return stop


@inline
def _carry(task: Task, a: Csr, x: Pointer, last: int, entry: int, end: int, carries: Pointer, lanes: Lanes) -> int:
    """Sum the part of row `last` in which this chunk ends. Returns whether there is one."""
    if carries is not None:  # noqa: SIM102  Numba drops a branch only if it is tested alone.
        if end > a.ptr[last]:
            carries[task.chunk] = _long_row(a, x, entry, end, lanes)
            return 1
    return 0


@Kernel
def _spmv_in_order(task: Task, a: Csr, x: Pointer, out: Pointer, carries: Pointer, lanes: Lanes) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        row, entry = row + 1, _write_row(a, x, row, entry, out, lanes)
    return _carry(task, a, x, last, entry, end, carries, lanes)


@Kernel
def _spmv_by_runs(
    task: Task, a: Csr, x: Pointer, out: Pointer, carries: Pointer, lanes: Lanes, runs: Pointer, depth: Lanes
) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        done, length = 0, a.ptr[row + 1] - entry
        if runs[row]:
            idx, values = advance(a.idx, entry), advance(a.values, entry)
            done = multiply_run(runs[row], last - row, length, idx, values, x, advance(out, row), depth, lanes)
        if done:
            row, entry = row + done, entry + done * length
        else:
            row, entry = row + 1, _write_row(a, x, row, entry, out, lanes)
    return _carry(task, a, x, last, entry, end, carries, lanes)


@inline
def _write_window(a: Csr, x: Pointer, row: int, by_length: Pointer, out: Pointer, line: Lanes, lanes: Lanes) -> None:
    if line is not None:
        ahead = goal = widen(a.ptr[row + WINDOW])
        each = quotient(a.ptr[min(row + 2 * WINDOW, a.rows)] - ahead, WINDOW) + 1
    for place in range(row, row + WINDOW):
        if line is not None:
            goal += each
            ahead = _request(a.idx, a.values, a.order, ahead, goal, line)
        taken = row + by_length[place]
        out[taken] = _piece(a.idx, a.values, a.order, x, a.ptr[taken], a.ptr[taken + 1], lanes)


@Kernel
def _spmv_by_length(
    task: Task, a: Csr, x: Pointer, out: Pointer, carries: Pointer, lanes: Lanes, by_length: Pointer, line: Lanes
) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        if row & (WINDOW - 1) == 0 and row + WINDOW <= last and is_sorted_window(a.ptr, a.rows, row, by_length):
            _write_window(a, x, row, by_length, out, line, lanes)
            row, entry = row + WINDOW, widen(a.ptr[row + WINDOW])
        else:
            row, entry = row + 1, _write_row(a, x, row, entry, out, lanes)
    return _carry(task, a, x, last, entry, end, carries, lanes)


def bind_spmv(
    rows: Compressed, dtype: torch.dtype, shape: tuple[int, ...], found: SpmvAnalysis
) -> Callable[..., Tensor]:
    """A function of flat values and a flat x, whose result has `shape`."""
    (ptr, idx, order), slot = rows, Slot(dtype)
    work = len(idx) + shape[0]
    operands = Csr(shape[0], ptr, idx, slot, order), slot, slot, carries_slot(dtype), BLOCK
    if found.runs is not None and dtype not in HALVES:
        launch = _spmv_by_runs.bind(plan := split(work // SPEED_OF_RUNS), *operands, found.runs, found.depth)
    elif found.by_length is not None:
        line = LINE if len(idx) >= PREFETCH_FROM_ENTRIES else None
        launch = _spmv_by_length.bind(plan := split(work), *operands, found.by_length, line)
    else:
        launch = _spmv_in_order.bind(plan := split(work), *operands)
    return with_carries(launch, plan, ptr, dtype, *shape)


def bind_row_sums(ptr: Tensor, entries: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A function of flat values."""
    rows, slot, plan = len(ptr) - 1, Slot(dtype), split(entries // 2 + len(ptr))
    launch = _spmv_in_order.bind(plan, Csr(rows, ptr, None, slot), None, slot, carries_slot(dtype), BLOCK)
    return with_carries(launch, plan, ptr, dtype, rows)
