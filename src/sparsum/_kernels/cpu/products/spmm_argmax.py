"""For each row i and column c, the entry (i, j) with the largest A[i, j] * X[j, c]."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.products.spgemm import PADDING
from sparsum._kernels.cpu.products.spmm import dense_work
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat, native
from sparsum._kernels.cpu.structure.rows import whole_rows


@Kernel
def _spmm_argmax(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    values: Pointer,
    x: Pointer,
    width: int,
    best: Pointer,
    out: Pointer,
) -> int:
    best = advance(best, task.worker * (width + PADDING))
    first, last = whole_rows(task, ptr, rows)
    for row in range(first, last):
        chosen, start = advance(out, row * width), widen(ptr[row])
        for column in range(width):
            chosen[column] = -1
        for entry in range(start, ptr[row + 1]):
            value, source = values[entry], advance(x, idx[entry] * width)
            for column in range(width):
                product, leader = value * source[column], best[column]
                wins = (entry == start) | (product > leader) | ((product != product) & (leader == leader))
                best[column], chosen[column] = choose(wins, product, leader), choose(wins, entry, chosen[column])
    return 0


def spmm_argmax(ptr: Tensor, idx: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    rows, width, values = len(ptr) - 1, dense.shape[1], flat(native(values))
    plan, out = split(2 * dense_work(len(idx) + rows, width)), empty(torch.int64, rows, width)
    best = empty(values.dtype, plan.workers, width + PADDING)
    _spmm_argmax(plan, ptr, rows, idx, values, flat(native(dense)), width, best, out)
    return out
