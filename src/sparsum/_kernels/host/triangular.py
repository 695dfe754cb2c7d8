"""Forward and back substitution with one triangle of a CSR matrix, or with that triangle's transpose.

By rows:  x[i] = (b[i] - sum of T[i, j] x[j]) / T[i, i].     Transposed: once x[i] is known, b[j] -= T[i, j] x[i].
"""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import LONGEST_LAUNCH, SERIAL, Kernel, Split, share
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.structure.rows import Csr

# Each row waits for earlier ones, so threads share out the columns of b: at least a cache line of them each.
COLUMNS_A_THREAD = 16


class ZeroDiagonalError(ArithmeticError):
    """The diagonal element of `row` is zero, or is not stored."""

    def __init__(self, row: int) -> None:
        super().__init__(f"diagonal element {row} is zero")
        self.row = row


@inline
def _subtract(target: Pointer, source: Pointer, value: float, count: int) -> None:
    for column in range(count):
        target[column] -= value * source[column]


@inline
def _vector_by_rows(a: Csr, x: Pointer, first: int, last: int, upper: int, unit: int) -> int:
    """The common case, with the sum in a register. Rows are read towards the diagonal: the newest x comes last."""
    for turn in range(first, last):
        row = a.rows - 1 - turn if upper else turn
        start, stop, total = widen(a.ptr[row]), widen(a.ptr[row + 1]), x[row]
        if upper:
            entry = stop - 1
            while entry >= start and a.idx[entry] > row:
                total -= a.values[entry] * x[a.idx[entry]]
                entry -= 1
        else:
            entry = start
            while entry < stop and a.idx[entry] < row:
                total -= a.values[entry] * x[a.idx[entry]]
                entry += 1
        if not unit:
            if entry < start or entry >= stop or a.idx[entry] != row or a.values[entry] == 0:
                return row + 1
            total /= a.values[entry]
        x[row] = total
    return 0


@Kernel
def _substitute(
    task: Task, a: Csr, x: Pointer, width: int, first: int, last: int, upper: int, unit: int, transposed: int
) -> int:
    """Takes turns [first, last). Every chunk returns 1 + the row whose diagonal is zero, or 0."""
    if width == 1 and not transposed:
        return _vector_by_rows(a, x, first, last, upper, unit)
    low, high = share(task, width)
    step = 1 - 2 * upper
    for turn in range(first, last):
        row = turn if upper == transposed else a.rows - 1 - turn
        start, stop, own = widen(a.ptr[row]), widen(a.ptr[row + 1]), advance(x, row * width + low)
        outermost = entry = stop - 1 if upper else start
        while start <= entry < stop and (row - a.idx[entry]) * step > 0:
            if not transposed:
                _subtract(own, advance(x, a.idx[entry] * width + low), a.values[entry], high - low)
            entry += step
        if not unit:
            if entry < start or entry >= stop or a.idx[entry] != row or a.values[entry] == 0:
                return row + 1
            pivot = a.values[entry]
            for column in range(high - low):
                own[column] /= pivot
        while transposed and outermost != entry:
            _subtract(advance(x, a.idx[outermost] * width + low), own, a.values[outermost], high - low)
            outermost += step
    return 0


def solve_triangular(
    ptr: Tensor, idx: Tensor, values: Tensor, b: Tensor, *, upper: bool, unit: bool = False, transposed: bool = False
) -> Tensor:
    """inv(T) b, or inv(T.T) b, where T is one triangle of a square CSR matrix. b is [n] or [n, k], of values' dtype.

    The other triangle is not read, and with `unit` nor is the diagonal, so one matrix can hold both L and U.
    Raises ZeroDiagonalError.
    """
    rows, width = len(ptr) - 1, b.shape[1] if b.dim() == 2 else 1
    a, x = Csr(rows, ptr, idx, flat(values)), empty(values.dtype, *b.shape).copy_(b)
    workers = min(torch.get_num_threads(), width // COLUMNS_A_THREAD)
    plan = Split(workers, workers, workers) if workers > 1 else SERIAL
    launches = 1 + (len(idx) + rows) * width // LONGEST_LAUNCH
    for launch in range(launches):
        first, last = rows * launch // launches, rows * (launch + 1) // launches
        if status := _substitute(plan, a, x, width, first, last, int(upper), int(unit), int(transposed)):
            raise ZeroDiagonalError(status // plan.chunks - 1)
    return x
