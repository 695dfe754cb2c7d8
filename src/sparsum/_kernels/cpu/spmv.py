"""y[i] = sum over the entries (i, j) of A[i, j] * x[j]."""

from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import Pointer, zero
from sparsum._kernels.cpu.launch import SERIAL, Kernel, split
from sparsum._kernels.cpu.operands import flat
from sparsum._kernels.cpu.rows import PIECE, add_carries, cut


@inline
def value_at(values: Pointer, order: Pointer, entry: int) -> float:
    if order is None:
        return values[entry]  # type: ignore[no-any-return]
    return values[order[entry]]  # type: ignore[no-any-return]


@inline
def _term(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int) -> float:
    if idx is None:
        return value_at(values, order, entry)
    return value_at(values, order, entry) * x[idx[entry]]  # type: ignore[no-any-return]


@inline
def _piece(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int, stop: int) -> float:
    total = zero(values)
    while entry + 4 <= stop:
        total += (_term(idx, values, order, x, entry) + _term(idx, values, order, x, entry + 1)) + (
            _term(idx, values, order, x, entry + 2) + _term(idx, values, order, x, entry + 3)
        )
        entry += 4
    if entry + 2 <= stop:
        total += _term(idx, values, order, x, entry) + _term(idx, values, order, x, entry + 1)
        entry += 2
    if entry < stop:
        total += _term(idx, values, order, x, entry)
    return total  # type: ignore[no-any-return]


@inline
def _row(idx: Pointer, values: Pointer, order: Pointer, x: Pointer, entry: int, stop: int) -> float:
    if stop - entry <= PIECE:
        return _piece(idx, values, order, x, entry, stop)
    total = zero(values) + 0  # Adding an int widens float32 to float64, and leaves integers exact.
    while entry < stop:
        total += _piece(idx, values, order, x, entry, min(entry + PIECE, stop))
        entry += PIECE
    return total  # type: ignore[no-any-return]


@Kernel
def _spmv(
    task: Task,
    ptr: Pointer,
    rows: int,
    idx: Pointer,
    values: Pointer,
    order: Pointer,
    x: Pointer,
    out: Pointer,
    carries: Pointer,
) -> int:
    row, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    while row < last:
        stop = ptr[row + 1]
        out[row] = _row(idx, values, order, x, entry, stop)
        row, entry = row + 1, stop
    if end == ptr[last]:
        return 0
    carries[task.chunk] = _row(idx, values, order, x, entry, end)
    return 1


def spmv(ptr: Tensor, idx: Tensor | None, values: Tensor, order: Tensor | None, x: Tensor | None) -> Tensor:
    """Without `idx` and `x`, the sum of each row."""
    rows, dtype = ptr.numel() - 1, values.dtype
    out, plan = empty(dtype, rows), split(values.numel() + rows)
    carries = out if plan is SERIAL else empty(dtype, plan.chunks)
    if _spmv(plan, ptr, rows, idx, flat(values), order, None if x is None else flat(x), out, carries):
        add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, 1)
    return out
