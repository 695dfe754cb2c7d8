"""Y[i] = sum over the entries (i, j) of A[i, j] * X[j], a strip of Y's row at a time, held in registers."""

from typing import Any

from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import (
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
from sparsum._kernels.cpu.launch import SERIAL, Kernel, split
from sparsum._kernels.cpu.operands import NATIVE, by_native_parts, flat, strip_width, with_flat_rows
from sparsum._kernels.cpu.rows import PIECE, add_carries, cut
from sparsum._kernels.cpu.spmv import spmv, value_at

# How many entries ahead a dense row is requested: about a memory latency's worth of arithmetic.
LOOKAHEAD = 16
# A dense operand smaller than a core's own cache gains nothing from being prefetched.
PREFETCH_FROM_BYTES = 1 << 20


def prefetch_limit(entries: int, dense: Tensor) -> int:
    """The entry at which prefetching stops, so that it never reads past the indices."""
    return entries - LOOKAHEAD if dense.nbytes >= PREFETCH_FROM_BYTES else 0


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
    # Two sums hide the latency of the addition.
    even = odd = zero_vector(x, lanes)
    ahead = stop <= limit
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


def spmm(ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor) -> Tensor:
    dtype = values.dtype
    if dtype not in NATIVE:
        return by_native_parts(lambda values, dense: spmm(ptr, idx, values, order, dense), values, dense)
    if dense.dim() == 1:
        return spmv(ptr, idx, values, order, dense)
    rows, entries, width = ptr.numel() - 1, idx.numel(), dense.shape[1]
    if width == 1:
        return spmv(ptr, idx, values, order, dense).unsqueeze_(1)
    out = empty(dtype, rows, width)
    if width:
        dense, plan = with_flat_rows(dense), split(dense_work(entries + rows, width))
        carries = out if plan is SERIAL else empty(dtype, plan.chunks, width)
        operands = (flat(values), order, dense, dense.stride(0), width, prefetch_limit(entries, dense))
        if _spmm(plan, ptr, rows, idx, *operands, out, carries, strip_width(width, dtype)):
            add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, width)
    return out
