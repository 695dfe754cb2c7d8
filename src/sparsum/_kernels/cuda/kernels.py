"""The portable back end's contracts, stated as factors for the two kernels. Other dtypes go to that back end."""

import math

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE, arrays
from sparsum._kernels.cuda.dots import dots
from sparsum._kernels.cuda.factors import ACCUMULATORS, factor
from sparsum._kernels.cuda.rows import SIGNS, reduce_rows
from sparsum._kernels.cuda.schedule import schedule_of
from sparsum._kernels.portable.contractions import Factors
from sparsum._kernels.semirings import LOG, OR_AND, Semiring


def _empty(like: Tensor, *shape: int) -> Tensor:
    return arrays.empty(like.dtype, *shape, device=like.device)


def spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, ring: Semiring | None = None
) -> Tensor:
    if values.dtype == torch.bool:
        return _spmm(ptr, idx, values.view(torch.uint8), order, dense.view(torch.uint8), OR_AND).view(torch.bool)
    if values.dtype not in ACCUMULATORS or ring is LOG:
        return PORTABLE.spmm(ptr, idx, values, order, dense, ring)
    return _spmm(ptr, idx, values, order, dense, ring)


def _spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, ring: Semiring | None
) -> Tensor:
    columns, operations = dense.shape[1:], ring[:2] if ring else ("sum", "mul")
    factors = factor(order, values, "r"), factor(idx, dense, "rc" if columns else "r")
    return reduce_rows(
        _empty(values, ptr.numel() - 1, *columns), ptr, None, factors, 1, math.prod(columns), *operations
    )


def sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype not in ACCUMULATORS:
        return PORTABLE.sddmm(ptr, idx, left, right)
    if idx.numel() == 0:
        return _empty(left, 0)
    factors = factor(schedule_of(ptr).entry_rows, left, "rc"), factor(idx, right, "rc")
    return dots(_empty(left, idx.numel()), factors, 1, left.shape[1])


def segment_reduce(values: Tensor, ptr: Tensor, reduce: str) -> Tensor:
    if values.dtype not in ACCUMULATORS or reduce not in SIGNS:
        return PORTABLE.segment_reduce(values, ptr, reduce)
    out, width = _empty(values, ptr.numel() - 1, *values.shape[1:]), math.prod(values.shape[1:])
    return reduce_rows(out, ptr, None, [factor(None, values.reshape(len(values), width), "rc")], 1, width, reduce)


def sum_runs(values: Tensor, order: Tensor | None, ptr: Tensor) -> Tensor:
    return segment_reduce(values if order is None else PORTABLE.gather(values, order), ptr, "sum")


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    if values.dtype not in ACCUMULATORS:
        return PORTABLE.scatter_sum(values, index, size)
    arrays.require_memory(size * 8, values.device)
    ordered, order = index.long().sort(stable=True)
    # The dropped values sort first, before the first pointer.
    ptr = torch.searchsorted(ordered, torch.arange(size + 1, device=index.device))
    return reduce_rows(_empty(values, size), ptr, None, [factor(order, values, "r")], 1, 1, "sum")


def entry_dots(entries: int, heads: int, factors: Factors) -> Tensor:
    like = factors[0][1]
    if like.dtype not in ACCUMULATORS:
        return PORTABLE.entry_dots(entries, heads, factors)
    return dots(_empty(like, entries, heads), [factor(*given, "rhc") for given in factors], heads, like.shape[2])


def entry_sums(ptr: Tensor, order: Tensor | None, heads: int, weights: Tensor, factors: Factors) -> Tensor:
    if weights.dtype not in ACCUMULATORS:
        return PORTABLE.entry_sums(ptr, order, heads, weights, factors)
    width = factors[0][1].shape[2]
    every = [factor(None, weights, "rh"), *(factor(*given, "rhc") for given in factors)]
    return reduce_rows(_empty(weights, ptr.numel() - 1, heads, width), ptr, order, every, heads, width, "sum")
