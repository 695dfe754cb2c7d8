"""out[e] = L[i] . R[j] for each entry e = (i, j)."""

from collections.abc import Callable

from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.products.spmm import LOOKAHEAD, Dense, dense_work, described, preparation_for
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, split
from sparsum._kernels.cpu.runtime.memory import allocator
from sparsum._kernels.cpu.runtime.operands import flat, has_flat_rows, prepared, strip_width
from sparsum._kernels.cpu.runtime.vectors import (
    blend,
    lane_sum,
    lane_sums,
    load,
    multiply,
    multiply_add,
    store,
    zero_vector,
)
from sparsum._kernels.cpu.structure.rows import Csr, cut

# The left operand is read in order, but faster than the hardware fetches it where rows are short.
ROWS_AHEAD = 8


@Kernel
def _sddmm(task: Task, a: Csr, left: Dense, gathered: Dense, out: Pointer, lanes: Lanes) -> int:
    idx, right, stride, width, limit = a.idx, gathered.data, gathered.stride, gathered.width, gathered.limit
    first, entry = cut(a.ptr, a.rows, task.chunk, task.chunks)
    last, end = cut(a.ptr, a.rows, task.chunk + 1, task.chunks)
    count, nothing = lane_count(lanes), zero_vector(out, lanes)
    for row in range(first, min(last + 1, a.rows)):
        stop = min(a.ptr[row + 1], end)
        if entry == stop:
            continue
        own = advance(left.data, row * left.stride)
        head = load(own, 0, lanes)
        if limit:
            prefetch(own, ROWS_AHEAD * left.stride, lanes)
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


def bind_sddmm(rows: Compressed, left: Tensor, right: Tensor) -> Callable[..., Tensor]:
    """A function of two matrices like these, which have a column or more."""
    (ptr, idx, _), dtype, width = rows, left.dtype, left.shape[1]
    plan, allocate = split(dense_work(len(idx) + len(ptr), width)), allocator(dtype, len(idx))
    first, second = None if has_flat_rows(left) else flat, preparation_for(len(idx), right)
    operands = Csr(len(ptr) - 1, ptr, idx), described(left, first, len(idx)), described(right, second, len(idx))
    launch = _sddmm.bind(plan, *operands, Slot(dtype), strip_width(width, dtype))

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        out = allocate()
        launch(left.data_ptr(), right.data_ptr(), out.data_ptr())
        return out

    return prepared(multiply, first, second)
