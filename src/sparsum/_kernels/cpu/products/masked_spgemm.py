"""out[e] = A[i] . B[j] for each entry e = (i, j) of a mask.

Row i of A is marked in a table, and row j of B is looked up in it. Where B's row is far the longer, A's row is
searched for in it instead, so a hub costs little more than its neighbours do.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty, zeros
from sparsum._kernels.cpu.products.spgemm import PADDING
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, keep_if, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.operands import by_native_parts, flat
from sparsum._kernels.cpu.structure.rows import first_at_least, last_at_most

# One binary search costs about as much as this many look-ups in the table.
SEARCH_COST = 32


@Kernel
def _masked_spgemm(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    a_ptr: Pointer,
    a_idx: Pointer,
    a_values: Pointer,
    b_ptr: Pointer,
    b_idx: Pointer,
    b_values: Pointer,
    table: Pointer,
    marked: Pointer,
    stride: int,
    out: Pointer,
) -> int:
    table, marked = advance(table, task.worker * stride), advance(marked, task.worker * stride)
    entry, end = share(task, ptr[rows])
    row = last_at_most(ptr, rows, 0, entry)
    while entry < end:
        stop = min(ptr[row + 1], end)
        a_start, a_stop = a_ptr[row], a_ptr[row + 1] if entry < stop else a_ptr[row]
        for a in range(a_start, a_stop):
            table[a_idx[a]], marked[a_idx[a]] = a_values[a], 1
        while entry < stop:
            b, b_stop = b_ptr[idx[entry]] + 0, b_ptr[idx[entry] + 1] + 0
            total = zero(out) + 0  # Adding an int widens float32 to float64, so a long row does not drift.
            if b_stop - b > SEARCH_COST * (a_stop - a_start):
                for a in range(a_start, a_stop):
                    b = first_at_least(b_idx, b, b_stop, a_idx[a] + 0)
                    if b < b_stop and b_idx[b] == a_idx[a]:
                        total += a_values[a] * b_values[b]
            else:
                while b < b_stop:
                    # Masking the product, not a factor, lets an unstored zero annihilate NaN.
                    total += keep_if(marked[b_idx[b]], table[b_idx[b]] * b_values[b])
                    b += 1
            out[entry] = total
            entry += 1
        for a in range(a_start, a_stop):
            marked[a_idx[a]] = 0
        row += 1
    return 0


def masked_spgemm(
    ptr: Tensor,
    idx: Tensor,
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
) -> Tensor:
    plan, stride = split(len(a_idx) + len(idx) * (2 + len(b_idx) // len(b_ptr))), columns + 4 * PADDING

    def product(a_values: Tensor, b_values: Tensor) -> Tensor:
        out = empty(a_values.dtype, len(idx))
        scratch = zeros(out.dtype, plan.workers, stride), zeros(torch.int8, plan.workers, stride)
        operands = (a_ptr, a_idx, flat(a_values), b_ptr, b_idx, flat(b_values))
        _masked_spgemm(plan, ptr, len(ptr) - 1, idx, *operands, *scratch, stride, out)
        return out

    return by_native_parts(product, a_values, b_values)
