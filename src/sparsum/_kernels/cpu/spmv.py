"""y[i] = sum over the entries (i, j) of A[i, j] * x[j]."""

from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty, zeros
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import (
    Lanes,
    Pointer,
    add,
    advance,
    blend,
    lane_count,
    lane_sum,
    load,
    load_indexed,
    load_strided,
    multiply_add,
    quotient,
    store,
    zero,
    zero_vector,
)
from sparsum._kernels.cpu.launch import SERIAL, Kernel, Width, share, split
from sparsum._kernels.cpu.operands import flat
from sparsum._kernels.cpu.rows import PIECE, add_carries, cut

# Entries of a long row, or rows of a stencil, that are multiplied at once: one AVX2 register of float32.
BLOCK_ROWS = 8
BLOCK = Width(BLOCK_ROWS)
# The longest row that a stencil's mark, one byte, can describe.
LONGEST_STENCIL = 127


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


@Kernel
def _mark_stencil(task: Task, ptr: Pointer, idx: Pointer, blocks: int, marks: Pointer) -> int:
    block, stop = share(task, blocks)
    found = 0
    while block < stop:
        row, start, end = block * BLOCK_ROWS, ptr[block * BLOCK_ROWS] + 0, ptr[(block + 1) * BLOCK_ROWS] + 0
        length, checked = ptr[row + 1] - start, 1
        while checked <= BLOCK_ROWS and ptr[row + checked] == start + checked * length:
            checked += 1
        entry = start + length
        while checked > BLOCK_ROWS and entry < end and idx[entry] == idx[entry - length] + 1:
            entry += 1
        marks[block] = length if checked > BLOCK_ROWS and entry == end and length <= LONGEST_STENCIL else 0
        found, block = found + (marks[block] > 0), block + 1
    return found


def find_stencil(ptr: Tensor, idx: Tensor) -> Tensor | None:
    """For each block of rows that repeat the first, each one column further on, their length; for the others 0."""
    blocks = (len(ptr) - 1) // BLOCK_ROWS
    marks = zeros(torch.int8, blocks + 1)
    return marks if 2 * _mark_stencil(split(len(ptr)), ptr, idx, blocks, marks) > blocks else None


@inline
def _stencil_rows(
    marks: Pointer,
    row: int,
    last: int,
    entry: int,
    idx: Pointer,
    values: Pointer,
    x: Pointer,
    out: Pointer,
    lanes: Lanes,
) -> int:
    """Multiply marked blocks, and return the next row. A lane takes a row, so x is read in vectors, and few indices."""
    while row + BLOCK_ROWS <= last and marks[quotient(row, BLOCK_ROWS)]:
        length = marks[quotient(row, BLOCK_ROWS)] + 0
        total, stop = zero_vector(values, lanes), entry + length
        while entry < stop:
            total = multiply_add(load_strided(values, entry, length, lanes), load(x, idx[entry], lanes), total)
            entry += 1
        store(out, row, total)
        row, entry = row + BLOCK_ROWS, entry + (BLOCK_ROWS - 1) * length
    return row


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
    stencil: Pointer,
    lanes: Lanes,
) -> int:
    row, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    carried = int(end > ptr[last])
    while row < last + carried:
        while row < last and ptr[row + 1] - entry <= PIECE:
            stop = ptr[row + 1] + 0
            if stencil is not None:  # noqa: SIM102  Numba drops a branch only if it is tested alone.
                if row & (BLOCK_ROWS - 1) == 0 and row + BLOCK_ROWS <= last and stencil[quotient(row, BLOCK_ROWS)]:
                    row = _stencil_rows(stencil, row, last, entry, idx, values, x, out, lanes)
                    entry = ptr[row] + 0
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
    stencil: Tensor | None = None,
) -> Tensor:
    """Without `idx` and `x`, the sum of each row."""
    rows, dtype = ptr.numel() - 1, values.dtype
    out, plan = empty(dtype, rows), split(values.numel() + rows)
    carries = out if plan is SERIAL else empty(dtype, plan.chunks)
    if _spmv(plan, ptr, rows, idx, flat(values), order, None if x is None else flat(x), out, carries, stencil, BLOCK):
        add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, 1)
    return out
