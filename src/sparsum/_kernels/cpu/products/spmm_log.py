"""SpMM in the log semiring: the largest term first, and then the sum of exponentials below it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._kernels.backend import Bound, Compressed
from sparsum._kernels.cpu.products.operators import exp
from sparsum._kernels.cpu.products.spgemm import PADDING
from sparsum._kernels.cpu.products.spmv import stored_at
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows

# The cost of one exponential, in the launcher's steps.
EXP_COST = 2


@Kernel
def _sum_shares(
    task: Task,
    a: Csr,
    x: Pointer,
    shifts: Pointer,
    gradient: Pointer,
    width: int,
    sums: Pointer,
    out: Pointer,
    by_entry: Pointer,
) -> int:
    """Each row's sum of exp(term - shift). With a gradient, `a` is the transpose, and those shares weigh it."""
    (first, last), sums = whole_rows(task, a.ptr, a.rows), advance(sums, task.worker * (width + PADDING))
    for row in range(first, last):
        for column in range(width):
            sums[column] = 0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            at, own, other, total = stored_at(a.order, entry), row * width, a.idx[entry] * width, 0.0
            value = a.values[at]
            for column in range(width):
                if gradient is None:
                    sums[column] += exp(value + x[other + column] - shifts[own + column])
                else:
                    term = exp(value + x[own + column] - shifts[other + column]) * gradient[other + column]
                    sums[column] += term
                    total += widen(term)
            if by_entry is not None:
                by_entry[at] = total
        for column in range(width):
            out[row * width + column] = sums[column]
    return 0


def _shares(
    rows: Compressed, values: Tensor, dense: Tensor, shifts: Tensor, gradient: Tensor | None, by_entry: Tensor | None
) -> Tensor:
    (ptr, idx, order), width = rows, math.prod(dense.shape[1:])
    plan, out = split(EXP_COST * width * (len(idx) + len(ptr))), empty(dense.dtype, len(ptr) - 1, *dense.shape[1:])
    a, sums = Csr(len(ptr) - 1, ptr, idx, flat(values), order), empty(torch.float64, plan.workers, width + PADDING)
    # Where a sum is not finite, no term has a share of it.
    shifts = shifts.detach().nan_to_num(math.inf, math.inf, math.inf)
    _sum_shares(plan, a, flat(dense), shifts, gradient, width, sums, out, by_entry)
    return out


def log_spmm(rows: Compressed, max_plus: Bound, values: Tensor, dense: Tensor) -> Tensor:
    largest = max_plus(values, dense)
    return torch.where(largest.isfinite(), _shares(rows, values, dense, largest, None, None).log_() + largest, largest)


def log_spmm_gradients(
    columns: Compressed, wanted: Sequence[bool], gradient: Tensor, values: Tensor, dense: Tensor, out: Tensor
) -> list[Tensor | None]:
    by_entry = empty(values.dtype, len(values)) if wanted[0] else None
    return [by_entry, _shares(columns, values, dense, out, flat(gradient), by_entry)]
