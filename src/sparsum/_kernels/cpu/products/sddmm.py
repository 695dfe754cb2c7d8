"""out[e] = L[i] . R[j] for each entry e = (i, j)."""

from torch import Tensor

from sparsum._kernels.arrays import empty, zeros
from sparsum._kernels.cpu.products.spmm import LOOKAHEAD, aligned_for, dense_work, prefetch_limit
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    advance,
    blend,
    lane_count,
    lane_sum,
    lane_sums,
    load,
    multiply,
    multiply_add,
    prefetch,
    store,
    zero_vector,
)
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.operands import NATIVE, by_native_parts, strip_width, with_flat_rows
from sparsum._kernels.cpu.structure.rows import cut

# The left operand is read in order, but faster than the hardware fetches it where rows are short.
ROWS_AHEAD = 8


@Kernel
def _sddmm(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    left: Pointer,
    left_stride: int,
    right: Pointer,
    stride: int,
    width: int,
    limit: int,
    out: Pointer,
    lanes: Lanes,
) -> int:
    first, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    count, nothing = lane_count(lanes), zero_vector(left, lanes)
    for row in range(first, min(last + 1, rows)):
        stop = min(ptr[row + 1], end)
        if entry == stop:
            continue
        own = advance(left, row * left_stride)
        head = load(own, 0, lanes)
        if limit:
            prefetch(own, ROWS_AHEAD * left_stride, lanes)
        while width == count and entry + 4 <= stop:
            if entry + 4 <= limit:
                for i in range(4):
                    prefetch(right, idx[entry + LOOKAHEAD + i] * stride, lanes)
            sums = lane_sums(
                multiply(head, load(right, idx[entry] * stride, lanes)),
                multiply(head, load(right, idx[entry + 1] * stride, lanes)),
                multiply(head, load(right, idx[entry + 2] * stride, lanes)),
                multiply(head, load(right, idx[entry + 3] * stride, lanes)),
            )
            store(out, entry, sums)
            entry += 4
        while entry < stop:
            other = advance(right, idx[entry] * stride)
            ahead = idx[entry + LOOKAHEAD] * stride if entry < limit else 0
            if entry < limit:
                prefetch(right, ahead, lanes)
            total = multiply_add(head, load(other, 0, lanes), nothing)
            if width > count:
                column = count
                while column + count <= width:
                    prefetch(right, ahead + column, lanes)
                    total = multiply_add(load(own, column, lanes), load(other, column, lanes), total)
                    column += count
                if column < width:
                    # The last strip overlaps the one before, so its repeated lanes are dropped.
                    start = width - count
                    prefetch(right, ahead + start, lanes)
                    whole = multiply_add(load(own, start, lanes), load(other, start, lanes), total)
                    total = blend(total, whole, column - start)
            out[entry] = lane_sum(total)
            entry += 1
    return 0


def sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    dtype, rows, entries, width = left.dtype, ptr.numel() - 1, idx.numel(), left.shape[1]
    if dtype not in NATIVE:
        return by_native_parts(lambda left, right: sddmm(ptr, idx, left, right), left, right)
    if width == 0:
        return zeros(dtype, entries)
    out, left, right = empty(dtype, entries), with_flat_rows(left), aligned_for(entries, right)
    operands = (left, left.stride(0), right, right.stride(0), width, prefetch_limit(entries, right))
    _sddmm(split(dense_work(entries + rows, width)), ptr, rows, idx, *operands, out, strip_width(width, dtype))
    return out
