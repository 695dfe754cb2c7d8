"""Sums over any dimensions, and what is made of them: means, counts, variances. Products too."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import collect
from sparsum._kernels import backend_for
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import to
from sparsum._ops.common.precision import WIDER, widened
from sparsum._ops.elementwise.apply import everywhere
from sparsum._ops.reduce.apply import reduce, total
from sparsum._tensor import SparseTensor, implements, values_of
from sparsum._torch import hidden_functions

Dtype = torch.dtype | None

# What remains of a matrix, by the dimension that is summed.
_OTHER_DIM = {0: (1,), 1: (0,), -2: (1,), -1: (0,)}
# The dimension along which the lines of CSR, and of CSC, run.
_MINOR = ((1, -1), (0, -2))


def summed(groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    return [total(groups, values if fill == 0 else widened(values), fill).to(values.dtype)]


@implements("sum", *hidden_functions("_sparse_sum"))
def sum_(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    own = input._stored.dtype
    if dtype is None:
        dtype = own if own.is_floating_point or own.is_complex else torch.int64
    if dtype is not own:
        return sum_(to(input, dtype), dim, keepdim, dtype=dtype)
    # A row or column sum takes tens of microseconds, so the general route would be a good part of it.
    if type(dim) is int and dim in _OTHER_DIM and input.fill_value == 0 and len(input._pattern.shape) == 2:
        sums = collect(input._pattern, _OTHER_DIM[dim], values_of(input))
        return sums.unsqueeze(dim) if keepdim else sums
    return reduce(summed, input, dim, keepdim)[0]


def _averaged(groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    return [(total(groups, widened(values), fill) / groups.length).to(values.dtype)]


@implements("mean")
def mean(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    dtype = torch.mean(miniature(input), dim, dtype=dtype).dtype
    return reduce(_averaged, to(input, dtype), dim, keepdim)[0]


@implements("nansum")
def nansum(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    dtype = torch.nansum(miniature(input), dim, dtype=dtype).dtype
    return everywhere(lambda x: x.masked_fill(x.isnan(), 0), input).sum(dim, keepdim, dtype=dtype)


@implements("nanmean")
def nanmean(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    dtype = torch.nanmean(miniature(input), dim, dtype=dtype).dtype
    counts = everywhere(lambda x: ~x.isnan(), input).sum(dim, keepdim)
    return everywhere(torch.div, nansum(input, dim, keepdim, dtype=WIDER.get(dtype, dtype)), counts).to(dtype)


@implements("count_nonzero")
def count_nonzero(input: SparseTensor, dim: Any = None) -> Tensor:
    pattern = input._pattern
    if input.fill_value != 0 or pattern.store.traced or pattern.format == "coo" or dim not in _MINOR[pattern.major]:
        return sum_(to(input, torch.bool), dim)
    return backend_for(input._stored, pattern.nnz).count_nonzero(input._stored, pattern.arrays[0])


def _quantifier(every: bool, input: SparseTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    dtype = torch.uint8 if input.dtype == torch.uint8 else torch.bool
    if isinstance(dim, tuple | list) and not dim:  # Here alone, torch takes an empty list at its word.
        return everywhere(lambda x: x.bool().to(dtype), input)

    def decide(groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
        true = total(groups, values.bool().long(), int(fill != 0))
        return [(true == groups.length if every else true > 0).to(dtype)]

    return reduce(decide, input, dim, keepdim)[0]


implements("any")(functools.partial(_quantifier, False))
implements("all")(functools.partial(_quantifier, True))


def _multiplied(groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    factors, unstored = values.to(accumulator(values)), groups.unstored
    if fill == 0:
        # The zero goes in first, or the entries could overflow to infinity, and make NaN with it.
        factors, rest = torch.where(groups.spread(unstored > 0), factors * 0, factors), unstored == 0
    else:
        rest = torch.where(unstored > 0, factors.new_full((), fill) ** unstored, 1)
    return [(groups.prod(factors) * rest).to(values.dtype)]


@implements("prod")
def prod(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    dtype = torch.prod(miniature(input), dtype=dtype).dtype
    return reduce(_multiplied, to(input, dtype), dim, keepdim)[0]


def squared_size(x: Tensor) -> Tensor:
    """|x|^2, without the kink that `abs` would give its second derivative at 0."""
    return (x * x.conj()).real if x.is_complex() else x * x


def power(x: Tensor, exponent: float) -> Tensor:
    """x^exponent for x >= 0, with a gradient of 0 at 0, as torch's norms and deviations have."""
    is_zero = x == 0
    return (x.masked_fill(is_zero, 1) ** exponent).masked_fill(is_zero, 0 if exponent > 0 else torch.inf)


def moments(name: str, lost: float, groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    """The results of "var", "std", "var_mean" or "std_mean", with `lost` degrees of freedom fewer."""
    stored = values.to(accumulator(values))
    mean = total(groups, stored, fill) / groups.length
    # Centring twice removes the mean's rounding error, so that equal elements have a variance of exactly 0.
    stored, unstored = stored - groups.spread(mean), torch.where(groups.unstored > 0, fill - mean, 0)
    drift = total(groups, stored, unstored) / groups.length
    squares = total(groups, squared_size(stored - groups.spread(drift)), squared_size(unstored - drift))
    variance = squares / max(0, groups.length - lost)
    found = (power(variance, 0.5) if name.startswith("std") else variance).to(values.dtype.to_real())
    return [found, mean.to(values.dtype)] if name.endswith("mean") else [found]


def _dispersion(
    name: str,
    input: SparseTensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    torch.var(miniature(input), dim, correction=-1)
    lost = int(unbiased) if correction is None else correction

    results = reduce(functools.partial(moments, name, lost), input, dim, keepdim)
    return tuple(results) if name.endswith("mean") else results[0]


for _name in ("var", "std", "var_mean", "std_mean"):
    implements(_name)(functools.partial(_dispersion, _name))
