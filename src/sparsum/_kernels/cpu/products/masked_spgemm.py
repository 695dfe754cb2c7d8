"""out[e] = A[i] . B[j] for each entry e = (i, j) of a mask.

Row i of A is marked in a table, and row j of B is looked up in it. Where B's row is far the longer, A's row is
searched for in it instead, so a hub costs little more than its neighbours do.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import zeros
from sparsum._kernels.cpu.products.spgemm import PADDING, start_ahead
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, keep_if, prefetch, widen, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, Width, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import by_native_parts, flat
from sparsum._kernels.cpu.structure.rows import Csr, first_at_least, last_at_most

# One binary search costs about as much as this many look-ups in the table.
SEARCH_COST = 32
# Entries at the start of a row of B that are requested early. The CPU fetches the rest by itself.
PREFETCHED = Width(16)


@Kernel
def _masked_spgemm(
    task: Task, mask: Csr, a: Csr, b: Csr, table: Pointer, marked: Pointer, stride: int, lanes: Lanes
) -> int:
    """Writes the mask's values."""
    table, marked = advance(table, task.worker * stride), advance(marked, task.worker * stride)
    entry, end = share(task, mask.ptr[mask.rows])
    row = last_at_most(mask.ptr, mask.rows, 0, entry)
    while entry < end:
        stop = min(mask.ptr[row + 1], end)
        a_start, a_stop = a.ptr[row], a.ptr[row + 1] if entry < stop else a.ptr[row]
        for i in range(a_start, a_stop):
            table[a.idx[i]], marked[a.idx[i]] = a.values[i], 1
        while entry < stop:
            j, b_stop = widen(b.ptr[mask.idx[entry]]), widen(b.ptr[mask.idx[entry] + 1])
            total, later = widen(zero(table)), start_ahead(mask, b, entry, end - 1, lanes)
            prefetch(b.idx, later, lanes)
            prefetch(b.values, later, lanes)
            if b_stop - j > SEARCH_COST * (a_stop - a_start):
                for i in range(a_start, a_stop):
                    j = first_at_least(b.idx, j, b_stop, a.idx[i])
                    if j < b_stop and b.idx[j] == a.idx[i]:
                        total += a.values[i] * b.values[j]
            else:
                while j < b_stop:
                    # Masking the product, not a factor, lets an unstored zero annihilate NaN.
                    total += keep_if(marked[b.idx[j]], table[b.idx[j]] * b.values[j])
                    j += 1
            mask.values[entry] = total
            entry += 1
        for i in range(a_start, a_stop):
            marked[a.idx[i]] = 0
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
        a, b = Csr(len(a_ptr) - 1, a_ptr, a_idx, flat(a_values)), Csr(len(b_ptr) - 1, b_ptr, b_idx, flat(b_values))
        _masked_spgemm(plan, Csr(len(ptr) - 1, ptr, idx, out), a, b, *scratch, stride, PREFETCHED)
        return out

    return by_native_parts(product, a_values, b_values)
