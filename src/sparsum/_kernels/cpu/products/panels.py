"""SpMM and SDDMM with wide dense operands whose rows are read many times, as by a pruned layer's weights.

A thread copies a panel of columns into an array that fits its own cache, and passes over the entries once a panel.
The copy takes any strides, so transposed operands and results cost no pass of their own.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.backend import Bound, Compressed
from sparsum._kernels.cpu.products.spmm import Dense, dense_work, row_strip
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, quotient, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Split, Width, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import HALVES, WIDEST_STRIP_BYTES, flat
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.runtime.vectors import add, blend, lane_sum, lane_sums, load, multiply, store, zero_vector
from sparsum._kernels.cpu.structure.rows import PIECE, Csr, whole_rows
from sparsum._kernels.cpu.structure.segments import gather
from sparsum._torch import is_zero_tensor

# Most of the smallest second-level cache in use, and the most that is worth copying for the third level.
PANEL_BYTES, LARGEST_PANEL_BYTES = 400 << 10, 4 << 20
# Copying a row is repaid once it is read this often, in a product of this many entries.
READS_TO_REPAY, FEWEST_ENTRIES = 24, 1 << 14
# Rows that are transposed together: a cache line of float32.
BLOCK = 16
FOUR = Width(4)


class Strided(NamedTuple):
    data: Pointer
    rows: int
    width: int
    row_stride: int
    column_stride: int


def panel_width(entries: int, dense: Tensor) -> Width | None:
    """For the operand whose rows are gathered, or None where panels would not pay."""
    (rows, width), is_wide = dense.shape, dense.shape[1] * dense.itemsize > WIDEST_STRIP_BYTES
    if not dense.dtype.is_floating_point or entries < max(FEWEST_ENTRIES, READS_TO_REPAY * rows):
        return None
    widest = WIDEST_STRIP_BYTES // max(4, dense.itemsize)
    if width < widest or rows * WIDEST_STRIP_BYTES > LARGEST_PANEL_BYTES:
        return None
    if dense.stride(1) == 1 and not (is_wide and dense.nbytes > PANEL_BYTES):
        return None
    return Width(widest // 2 if PANEL_BYTES < rows * WIDEST_STRIP_BYTES <= 2 * PANEL_BYTES else widest)


@inline
def _pack(x: Strided, first: int, last: int, column: int, panel: Pointer, lanes: Lanes) -> None:
    count, source = lane_count(lanes), advance(x.data, column * x.column_stride)
    if x.column_stride == 1:
        for row in range(first, last):
            store(panel, (row - first) * count, load(source, row * x.row_stride, lanes))
        return
    for start in range(first, last, BLOCK):
        for lane in range(count):
            for row in range(start, min(start + BLOCK, last)):
                panel[(row - first) * count + lane] = source[row * x.row_stride + lane * x.column_stride]


@inline
def _unpack(block: Pointer, first: int, last: int, column: int, skipped: int, out: Strided, lanes: Lanes) -> None:
    count, target = lane_count(lanes), advance(out.data, column * out.column_stride)
    if out.column_stride == 1 and not skipped:
        for row in range(first, last):
            store(target, row * out.row_stride, load(block, (row - first) * count, lanes))
        return
    for lane in range(skipped, count):
        for row in range(first, last):
            target[row * out.row_stride + lane * out.column_stride] = block[(row - first) * count + lane]


@Kernel
def _spmm_by_panels(task: Task, a: Csr, x: Strided, out: Strided, parts: int, room: Pointer, lanes: Lanes) -> int:
    """A chunk is one of the `parts` of one panel's rows. The last panel overlaps the one before."""
    count, number = lane_count(lanes), quotient(task.chunk, parts)
    first, last = whole_rows(Task(task.chunk - number * parts, parts, 0), a.ptr, a.rows)
    column, panel = min(number * count, x.width - count), advance(room, task.worker * (x.rows + BLOCK) * count)
    block, packed = advance(panel, x.rows * count), Dense(panel, count, count, 0, None, None, None)
    _pack(x, 0, x.rows, column, panel, lanes)
    for start in range(first, last, BLOCK):
        for row in range(start, min(start + BLOCK, last)):
            total, piece, stop = zero_vector(panel, lanes), widen(a.ptr[row]), widen(a.ptr[row + 1])
            while piece < stop:
                total, piece = (
                    add(total, row_strip(a, packed, 0, piece, min(piece + PIECE, stop), lanes)),
                    piece + PIECE,
                )
            store(block, (row - start) * count, total)
        _unpack(block, start, min(start + BLOCK, last), column, number * count - column, out, lanes)
    return 0


@inline
def _products(own: Any, panel: Pointer, row: int, skipped: Any, lanes: Lanes) -> Any:
    products = multiply(own, load(panel, row * lane_count(lanes), lanes))
    if skipped is None:
        return products
    return blend(zero_vector(panel, lanes), products, skipped)


@inline
def _add_dots(a: Csr, row: int, own: Any, panel: Pointer, skipped: Any, lanes: Lanes, four: Lanes) -> None:
    entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
    while entry + 4 <= stop:
        dots = lane_sums(
            _products(own, panel, a.idx[entry], skipped, lanes),
            _products(own, panel, a.idx[entry + 1], skipped, lanes),
            _products(own, panel, a.idx[entry + 2], skipped, lanes),
            _products(own, panel, a.idx[entry + 3], skipped, lanes),
        )
        store(a.values, entry, add(dots, load(a.values, entry, four)))
        entry += 4
    while entry < stop:
        a.values[entry] += lane_sum(_products(own, panel, a.idx[entry], skipped, lanes))
        entry += 1


@Kernel
def _sddmm_by_panels(
    task: Task, a: Csr, left: Strided, right: Strided, room: Pointer, lanes: Lanes, four: Lanes
) -> int:
    """Writes the values of `a`."""
    count, (first, last) = lane_count(lanes), whole_rows(task, a.ptr, a.rows)
    panel = advance(room, task.worker * (right.rows + BLOCK) * count)
    block = advance(panel, right.rows * count)
    for entry in range(a.ptr[first], a.ptr[last]):
        a.values[entry] = 0
    for covered in range(0, left.width, count):
        column = min(covered, left.width - count)
        _pack(right, 0, right.rows, column, panel, lanes)
        for start in range(first, last, BLOCK):
            _pack(left, start, min(start + BLOCK, last), column, block, lanes)
            for row in range(start, min(start + BLOCK, last)):
                own = load(block, (row - start) * count, lanes)
                if column == covered:
                    _add_dots(a, row, own, panel, None, lanes, four)
                else:
                    _add_dots(a, row, own, panel, covered - column, lanes, four)
    return 0


def _strided(x: Tensor) -> Strided:
    x = flat(x) if x.is_neg() or is_zero_tensor(x) else x
    return Strided(x, *x.shape, *x.stride())


def _summed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def bind_spmm_by_panels(rows: Compressed, width: int, lanes: Width, by_columns: bool) -> Bound:
    (ptr, idx, order), height, panels = rows, len(rows.ptr) - 1, -(-width // lanes)
    whole = split(dense_work(len(idx) + height, width))
    # Every thread gets the same number of chunks.
    parts = whole.workers // math.gcd(panels, whole.workers)
    chunks = panels * parts
    plan = Split(chunks, whole.workers, chunks if whole.chunks == whole.chunks_per_launch else whole.workers)

    def multiply(values: Tensor, dense: Tensor) -> Tensor:
        a = Csr(height, ptr, idx, flat(values) if order is None else gather(values, order))
        out = empty(dense.dtype, height, width)
        if by_columns:
            out.as_strided_(out.shape, (1, height))
        room = Scratch().empty(_summed_in(dense.dtype), plan.workers * (len(dense) + BLOCK) * lanes)
        _spmm_by_panels(plan, a, _strided(dense), _strided(out), parts, room, lanes)
        return out

    return multiply


def bind_sddmm_by_panels(rows: Compressed, right: Tensor, lanes: Width) -> Bound:
    ptr, idx, _ = rows
    plan = split_with_tables(dense_work(len(idx), right.shape[1]), right.numel() // 2)

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        out = empty(wide := _summed_in(left.dtype), len(idx))
        room = Scratch().empty(wide, plan.workers * (len(right) + BLOCK) * lanes)
        _sddmm_by_panels(plan, Csr(len(ptr) - 1, ptr, idx, out), _strided(left), _strided(right), room, lanes, FOUR)
        return out.to(left.dtype)

    return multiply
