"""Y[i] = sum over the entries (i, j) of A[i, j] * X[j], a strip of Y's row at a time, held in registers."""

from typing import Any

from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.products.spmv import spmv, value_at
from sparsum._kernels.cpu.products.spmv_analysis import RowNotes
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    add,
    advance,
    lane_count,
    load,
    multiply_add,
    prefetch,
    store,
    zero_vector,
)
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, split
from sparsum._kernels.cpu.runtime.operands import NATIVE, by_native_parts, flat, strip_width, with_flat_rows
from sparsum._kernels.cpu.runtime.scratch import CACHE_LINE, Scratch
from sparsum._kernels.cpu.structure.rows import PIECE, add_carries, cut

# How many entries ahead a dense row is requested: about a memory latency's worth of arithmetic.
LOOKAHEAD = 16
# A dense operand smaller than a core's own cache gains nothing from being prefetched.
PREFETCH_FROM_BYTES = 1 << 20
# With one cache line a row, the core runs far enough ahead by itself until the operand outgrows the shared cache.
PREFETCH_NARROW_FROM_BYTES = 64 << 20
# Copying a dense row to align it is repaid once it is read this often, in a product of this many entries.
READS_TO_REPAY = 48
# A row of one cache line gains most: each read then touches one line instead of two.
NARROW_READS_TO_REPAY = 12
NARROW_LANES = 16
FEWEST_TO_ALIGN = 1 << 15


def prefetch_limit(entries: int, dense: Tensor) -> int:
    """The entry at which prefetching stops, so that it never reads past the indices."""
    is_narrow = dense.shape[1] * dense.itemsize <= CACHE_LINE
    return (
        entries - LOOKAHEAD if dense.nbytes >= (PREFETCH_NARROW_FROM_BYTES if is_narrow else PREFETCH_FROM_BYTES) else 0
    )


def aligned_for(entries: int, dense: Tensor) -> Tensor:
    """The operand with flat rows. If they are read often, they are moved to start on cache lines.

    NumPy's arrays and slices often do not, and then every vector straddles two lines.
    """
    (rows, width), dense = dense.shape, with_flat_rows(dense)
    is_aligned = dense.data_ptr() % CACHE_LINE == 0 and dense.stride(0) * dense.itemsize % CACHE_LINE == 0
    reads = NARROW_READS_TO_REPAY if width * dense.itemsize == CACHE_LINE else READS_TO_REPAY
    if is_aligned or width * dense.itemsize % CACHE_LINE or entries < max(reads * rows, FEWEST_TO_ALIGN):
        return dense
    return Scratch().empty(dense.dtype, rows * width).as_tensor(rows * width).view(rows, width).copy_(dense.detach())


def dense_work(entries: int, width: int) -> int:
    return entries * (1 + width // 16)


@inline
def _strip(
    idx: Pointer,
    values: Pointer,
    order: Pointer,
    x: Pointer,
    stride: int,
    entry: int,
    stop: int,
    limit: int,
    lanes: Lanes,
) -> Any:
    # Two sums hide the latency of the addition. A strip of one or two registers needs four.
    even = odd = zero_vector(x, lanes)
    ahead = stop <= limit
    if lane_count(lanes) <= NARROW_LANES and entry + 7 < stop and not ahead:
        third = fourth = even
        while entry + 3 < stop:
            even = multiply_add(value_at(values, order, entry), load(x, idx[entry] * stride, lanes), even)
            odd = multiply_add(value_at(values, order, entry + 1), load(x, idx[entry + 1] * stride, lanes), odd)
            third = multiply_add(value_at(values, order, entry + 2), load(x, idx[entry + 2] * stride, lanes), third)
            fourth = multiply_add(value_at(values, order, entry + 3), load(x, idx[entry + 3] * stride, lanes), fourth)
            entry += 4
        even, odd = add(even, third), add(odd, fourth)
    while entry + 1 < stop:
        if ahead:
            prefetch(x, idx[entry + LOOKAHEAD] * stride, lanes)
            prefetch(x, idx[entry + LOOKAHEAD + 1] * stride, lanes)
        even = multiply_add(value_at(values, order, entry), load(x, idx[entry] * stride, lanes), even)
        odd = multiply_add(value_at(values, order, entry + 1), load(x, idx[entry + 1] * stride, lanes), odd)
        entry += 2
    if entry < stop:
        if ahead:
            prefetch(x, idx[entry + LOOKAHEAD] * stride, lanes)
        even = multiply_add(value_at(values, order, entry), load(x, idx[entry] * stride, lanes), even)
    return add(even, odd)


@Kernel
def _spmm(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    values: Pointer,
    order: Pointer,
    x: Pointer,
    stride: int,
    width: int,
    limit: int,
    out: Pointer,
    carries: Pointer,
    lanes: Lanes,
) -> int:
    row, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    carried = int(end > ptr[last])
    while row < last + carried:
        if width == lane_count(lanes):
            # Short rows of one strip get a loop of their own, whose few variables all stay in registers.
            while row < last and ptr[row + 1] - entry <= PIECE:
                stop = ptr[row + 1] + 0
                store(out, row * lane_count(lanes), _strip(idx, values, order, x, stride, entry, stop, limit, lanes))
                row, entry = row + 1, stop
            if row == last + carried:
                break
        stop = min(ptr[row + 1], end)
        target = advance(out, row * width) if row < last else advance(carries, task.chunk * width)
        covered = 0
        while covered < width:
            column = min(covered, width - lane_count(lanes))
            strip = advance(x, column)
            total = _strip(idx, values, order, strip, stride, entry, min(entry + PIECE, stop), limit, lanes)
            piece = entry + PIECE
            while piece < stop:
                total = add(
                    total, _strip(idx, values, order, strip, stride, piece, min(piece + PIECE, stop), limit, lanes)
                )
                piece += PIECE
            store(target, column, total)
            covered += lane_count(lanes)
        row, entry = row + 1, stop
    return carried


def spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, notes: RowNotes | None = None
) -> Tensor:
    dtype = values.dtype
    if dtype not in NATIVE:
        return by_native_parts(lambda values, dense: spmm(ptr, idx, values, order, dense, notes), values, dense)
    if dense.dim() == 1:
        return spmv(ptr, idx, values, order, dense, notes)
    rows, entries, width = ptr.numel() - 1, idx.numel(), dense.shape[1]
    if width == 1:
        return spmv(ptr, idx, values, order, dense, notes).unsqueeze_(1)
    out = empty(dtype, rows, width)
    if width:
        dense, plan = aligned_for(entries, dense), split(dense_work(entries + rows, width))
        carries = out if plan is SERIAL else empty(dtype, plan.chunks, width)
        operands = (flat(values), order, dense, dense.stride(0), width, prefetch_limit(entries, dense))
        if _spmm(plan, ptr, rows, idx, *operands, out, carries, strip_width(width, dtype)):
            add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, width)
    return out
