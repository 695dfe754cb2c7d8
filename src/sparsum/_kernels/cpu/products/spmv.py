"""y[i] = sum over the entries (i, j) of A[i, j] * x[j], with one kernel for each kind of row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.products.operators import Ring, add_term, fold, nothing, plus, times
from sparsum._kernels.cpu.products.spmv_analysis import BLOCK_ROWS, WINDOW, SpmvAnalysis, is_sorted_window
from sparsum._kernels.cpu.products.spmv_runs import multiply_run
from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, quotient, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, Width, split
from sparsum._kernels.cpu.runtime.vectors import blend, load, load_indexed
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
def stored_at(order: Pointer, entry: int) -> int:
    if order is None:
        return entry
    return widen(order[entry])  # type: ignore[no-any-return]


@inline
def value_at(values: Pointer, order: Pointer, entry: int) -> float:
    return values[stored_at(order, entry)]  # type: ignore[no-any-return]


class Operand(NamedTuple):
    """x, which is None for the sums of rows, with the width of the blocks and the semiring."""

    data: Pointer
    lanes: Lanes
    ring: Ring = None


@inline
def _term(idx: Pointer, values: Pointer, order: Pointer, x: Operand, entry: int) -> float:
    if idx is None:
        return value_at(values, order, entry)
    return times(x.ring, value_at(values, order, entry), x.data[idx[entry]])  # type: ignore[no-any-return]


@inline
def _pair(a: Csr, x: Operand, entry: int) -> float:
    first, second = _term(a.idx, a.values, a.order, x, entry), _term(a.idx, a.values, a.order, x, entry + 1)
    return plus(x.ring, first, second)  # type: ignore[no-any-return]


@inline
def _add_block(idx: Pointer, values: Pointer, order: Pointer, x: Operand, entry: int, total: Any) -> Any:
    block = load(values, entry, x.lanes) if order is None else load_indexed(values, order, entry, x.lanes)
    if idx is None:
        return plus(x.ring, block, total)
    return add_term(x.ring, block, load_indexed(x.data, idx, entry, x.lanes), total)


@inline
def _piece(a: Csr, x: Operand, entry: int, stop: int) -> float:
    total, count = nothing(x.ring, a.values, None), lane_count(x.lanes)
    if entry + count <= stop:
        totals = nothing(x.ring, a.values, x.lanes)
        while entry + count < stop:
            totals = _add_block(a.idx, a.values, a.order, x, entry, totals)
            entry += count
        # The last block overlaps the one before, so that the rest of the row costs no branch.
        whole = _add_block(a.idx, a.values, a.order, x, stop - count, totals)
        return fold(x.ring, blend(totals, whole, entry + count - stop))  # type: ignore[no-any-return]
    if entry + 4 <= stop:
        total = plus(x.ring, plus(x.ring, _pair(a, x, entry), _pair(a, x, entry + 2)), total)
        entry += 4
    if entry + 2 <= stop:
        total = plus(x.ring, _pair(a, x, entry), total)
        entry += 2
    if entry < stop:
        total = plus(x.ring, _term(a.idx, a.values, a.order, x, entry), total)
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
def _long_row(a: Csr, x: Operand, entry: int, stop: int) -> float:
    total = widen(nothing(x.ring, a.values, None))
    while entry < stop:
        total = plus(x.ring, _piece(a, x, entry, min(entry + PIECE, stop)), total)
        entry += PIECE
    return total  # type: ignore[no-any-return]


@inline
def _write_row(a: Csr, x: Operand, row: int, entry: int, out: Pointer) -> int:
    """Sum a row from `entry` on, and return its end."""
    stop: int = widen(a.ptr[row + 1])
    if stop - entry <= PIECE:
        out[row] = _piece(a, x, entry, stop)
    else:
        out[row] = _long_row(a, x, entry, stop)
    return stop


@inline
def _carry(task: Task, a: Csr, x: Operand, last: int, entry: int, end: int, carries: Pointer) -> int:
    """Sum the part of row `last` in which this chunk ends. Returns whether there is one."""
    if carries is not None:  # noqa: SIM102  Numba drops a branch only if it is tested alone.
        if end > a.ptr[last]:
            carries[task.chunk] = _long_row(a, x, entry, end)
            return 1
    return 0


@Kernel
def _spmv_in_order(task: Task, a: Csr, x: Operand, out: Pointer, carries: Pointer) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        row, entry = row + 1, _write_row(a, x, row, entry, out)
    return _carry(task, a, x, last, entry, end, carries)


@Kernel
def _spmv_by_runs(task: Task, a: Csr, x: Operand, out: Pointer, carries: Pointer, runs: Pointer, depth: Lanes) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        done, length = 0, a.ptr[row + 1] - entry
        if runs[row]:
            idx, values = advance(a.idx, entry), advance(a.values, entry)
            done = multiply_run(runs[row], last - row, length, idx, values, x.data, advance(out, row), depth, x.lanes)
        if done:
            row, entry = row + done, entry + done * length
        else:
            row, entry = row + 1, _write_row(a, x, row, entry, out)
    return _carry(task, a, x, last, entry, end, carries)


@inline
def _write_window(a: Csr, x: Operand, row: int, by_length: Pointer, out: Pointer, line: Lanes) -> None:
    if line is not None:
        ahead = goal = widen(a.ptr[row + WINDOW])
        each = quotient(a.ptr[min(row + 2 * WINDOW, a.rows)] - ahead, WINDOW) + 1
    for place in range(row, row + WINDOW):
        if line is not None:
            goal += each
            ahead = _request(a.idx, a.values, a.order, ahead, goal, line)
        taken = row + by_length[place]
        out[taken] = _piece(a, x, a.ptr[taken], a.ptr[taken + 1])


@Kernel
def _spmv_by_length(
    task: Task, a: Csr, x: Operand, out: Pointer, carries: Pointer, by_length: Pointer, line: Lanes
) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    while row < last:
        if row & (WINDOW - 1) == 0 and row + WINDOW <= last and is_sorted_window(a.ptr, a.rows, row, by_length):
            _write_window(a, x, row, by_length, out, line)
            row, entry = row + WINDOW, widen(a.ptr[row + WINDOW])
        else:
            row, entry = row + 1, _write_row(a, x, row, entry, out)
    return _carry(task, a, x, last, entry, end, carries)


def bind_spmv(
    rows: Compressed, dtype: torch.dtype, shape: tuple[int, ...], found: SpmvAnalysis, ring: Ring
) -> Callable[..., Tensor]:
    """A function of flat values and a flat x, whose result has `shape`."""
    (ptr, idx, order), slot = rows, Slot(dtype)
    work = len(idx) + shape[0]
    operands = (
        Csr(shape[0], ptr, idx, slot, order),
        Operand(slot, BLOCK, ring),
        slot,
        carries_slot(dtype) if ring is None else None,
    )
    if found.runs is not None and ring is None:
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
    launch = _spmv_in_order.bind(plan, Csr(rows, ptr, None, slot), Operand(None, BLOCK), slot, carries_slot(dtype))
    return with_carries(launch, plan, ptr, dtype, rows)
