"""The portable back end's contracts, stated as factors for the two kernels. Other dtypes go to that back end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE, arrays
from sparsum._kernels.backend import Bound, Compressed
from sparsum._kernels.cuda.dots import bind_dots
from sparsum._kernels.cuda.factors import ACCUMULATORS, Factor, factor, stored
from sparsum._kernels.cuda.rows import SIGNS, bind_rows
from sparsum._kernels.cuda.schedule import schedule_of
from sparsum._kernels.portable.contractions import Factors
from sparsum._kernels.semirings import LOG, OR_AND, Semiring


def bind_spmm(rows: Compressed, ring: Semiring | None, values: Tensor, dense: Tensor) -> Bound:
    columns, operations = dense.shape[1:], ring[:2] if ring else ("sum", "mul")
    factors = factor(rows.order, values, "r"), factor(rows.idx, dense, "rc" if columns else "r")
    return bind_rows((len(rows.ptr) - 1, *columns), rows.ptr, None, factors, 1, math.prod(columns), *operations)


def bind_sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Bound:
    rows = schedule_of(ptr).entry_rows if len(idx) else idx
    return bind_dots((len(idx),), (factor(rows, left, "rc"), factor(idx, right, "rc")), 1, left.shape[1])


def _reduce_rows(
    shape: tuple[int, ...], ptr: Tensor, order: Tensor | None, factors: Sequence[Factor], reduce: str, heads: int = 1
) -> Tensor:
    run = bind_rows(shape, ptr, order, factors, heads, math.prod(shape[1:]) // max(heads, 1), reduce)
    return run(*(array for _, array, *_ in factors))


def spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, ring: Semiring | None = None
) -> Tensor:
    rows, dtype = Compressed(ptr, idx, order), values.dtype
    if dtype == torch.bool:
        operands = stored(values).view(torch.uint8), stored(dense).view(torch.uint8)
        return bind_spmm(rows, OR_AND, *operands)(*operands).view(dtype)
    if dtype not in ACCUMULATORS or ring is LOG:
        return PORTABLE.spmm(ptr, idx, values, order, dense, ring)
    operands = stored(values), stored(dense)
    return bind_spmm(rows, ring, *operands)(*operands)


def sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype not in ACCUMULATORS:
        return PORTABLE.sddmm(ptr, idx, left, right)
    operands = stored(left), stored(right)
    return bind_sddmm(ptr, idx, *operands)(*operands)


def segment_reduce(values: Tensor, ptr: Tensor, reduce: str) -> Tensor:
    if values.dtype not in ACCUMULATORS or reduce not in SIGNS:
        return PORTABLE.segment_reduce(values, ptr, reduce)
    terms = stored(values).reshape(len(values), math.prod(values.shape[1:]))
    return _reduce_rows((len(ptr) - 1, *values.shape[1:]), ptr, None, [factor(None, terms, "rc")], reduce)


def sum_runs(values: Tensor, order: Tensor | None, ptr: Tensor) -> Tensor:
    if values.dtype not in ACCUMULATORS or values.dim() > 1:
        return segment_reduce(values if order is None else PORTABLE.gather(values, order), ptr, "sum")
    return _reduce_rows((len(ptr) - 1,), ptr, None, [factor(order, stored(values), "r")], "sum")


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    if values.dtype not in ACCUMULATORS:
        return PORTABLE.scatter_sum(values, index, size)
    arrays.require_memory(size * 8, values.device)
    ordered, order = index.sort(stable=True)
    # The dropped values sort first, before the first pointer.
    return sum_runs(values, order, torch.searchsorted(ordered.long(), torch.arange(size + 1, device=index.device)))


def _gathered(factors: Factors) -> list[Factor]:
    return [factor(index, stored(array), "rhc") for index, array in factors]


def entry_dots(entries: int, heads: int, factors: Factors) -> Tensor:
    like = factors[0][1]
    if like.dtype not in ACCUMULATORS:
        return PORTABLE.entry_dots(entries, heads, factors)
    every = _gathered(factors)
    return bind_dots((entries, heads), every, heads, like.shape[2])(*(array for _, array, *_ in every))


def entry_sums(ptr: Tensor, order: Tensor | None, heads: int, weights: Tensor, factors: Factors) -> Tensor:
    if weights.dtype not in ACCUMULATORS:
        return PORTABLE.entry_sums(ptr, order, heads, weights, factors)
    every = [factor(None, stored(weights), "rh"), *_gathered(factors)]
    return _reduce_rows((len(ptr) - 1, heads, factors[0][1].shape[2]), ptr, order, every, "sum", heads)
