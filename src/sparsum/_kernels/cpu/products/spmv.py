"""y[i] = sum over the entries (i, j) of A[i, j] * x[j]."""

from typing import Any

from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.products.spmv_analysis import (
    BLOCK_ROWS,
    NO_NOTES,
    WINDOW,
    RowNotes,
    cut_at_windows,
    is_sorted_window,
)
from sparsum._kernels.cpu.products.spmv_runs import multiply_run
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    add,
    advance,
    blend,
    lane_count,
    lane_sum,
    load,
    load_indexed,
    multiply_add,
    prefetch,
    quotient,
    zero,
    zero_vector,
)
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Width, split
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import PIECE, add_carries

BLOCK = Width(BLOCK_ROWS)
# Rows taken by length defeat the hardware's prefetcher, so each asks for a share of the next window's entries.
# With fewer entries than this, they all stay in the cores' own caches.
PREFETCH_FROM_ENTRIES = 1 << 19
# Entries asked for at a time: a cache line of float32.
LINE = Width(16)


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


@Kernel
def _spmv(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    values: Pointer,
    order: Pointer,
    x: Pointer,
    out: Pointer,
    carries: Pointer,
    runs: Pointer,
    depth: Lanes,
    by_length: Pointer,
    line: Lanes,
    lanes: Lanes,
) -> int:
    row, entry = cut_at_windows(ptr, rows, task.chunk, task.chunks, by_length)
    last, end = cut_at_windows(ptr, rows, task.chunk + 1, task.chunks, by_length)
    carried = int(end > ptr[last])
    while row < last + carried:
        while row < last and ptr[row + 1] - entry <= PIECE:
            stop = ptr[row + 1] + 0
            if runs is not None:  # noqa: SIM102
                if runs[row]:
                    own_idx, own, target = advance(idx, entry), advance(values, entry), advance(out, row)
                    done = multiply_run(runs[row] + 0, last - row, stop - entry, own_idx, own, x, target, depth, lanes)
                    if done:
                        row, entry = row + done, entry + done * (stop - entry)
                        continue
            if by_length is not None:  # noqa: SIM102
                if row & (WINDOW - 1) == 0 and is_sorted_window(ptr, rows, row, by_length):
                    if line is not None:
                        ahead = goal = ptr[row + WINDOW] + 0
                        share = quotient(ptr[min(row + 2 * WINDOW, rows)] - ahead, WINDOW) + 1
                    for place in range(row, row + WINDOW):
                        if line is not None:
                            goal += share
                            ahead = _request(idx, values, order, ahead, goal, line)
                        taken = row + by_length[place]
                        out[taken] = _piece(idx, values, order, x, ptr[taken] + 0, ptr[taken + 1] + 0, lanes)
                    row, entry = row + WINDOW, ptr[row + WINDOW] + 0
                    continue
            out[row] = _piece(idx, values, order, x, entry, stop, lanes)
            row, entry = row + 1, stop
        if row < last + carried:
            stop = min(ptr[row + 1], end)
            total = zero(values) + 0  # Adding an int widens float32 to float64, and leaves integers exact.
            while entry < stop:
                total += _piece(idx, values, order, x, entry, min(entry + PIECE, stop), lanes)
                entry += PIECE
            (advance(out, row) if row < last else advance(carries, task.chunk))[0] = total
            row, entry = row + 1, stop
    return carried


def spmv(
    ptr: Tensor,
    idx: Tensor | None,
    values: Tensor,
    order: Tensor | None,
    x: Tensor | None,
    notes: RowNotes | None = None,
) -> Tensor:
    """Without `idx` and `x`, the sum of each row."""
    rows, dtype, notes = ptr.numel() - 1, values.dtype, notes or NO_NOTES
    out, plan = empty(dtype, rows), split(values.numel() + rows)
    carries = Scratch().empty(dtype, plan.chunks)
    if _spmv(
        plan,
        ptr,
        rows,
        idx,
        flat(values),
        order,
        None if x is None else flat(x),
        out,
        carries,
        *notes,
        LINE if notes.by_length is not None and values.numel() >= PREFETCH_FROM_ENTRIES else None,
        BLOCK,
    ):
        add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, 1)
    return out
