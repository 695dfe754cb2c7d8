"""Sums, extremes and norms. Over the split axis the result is a plain tensor, and otherwise it stays split."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.primitive import is_differentiated
from sparsum._ops.common import checks
from sparsum._ops.common.precision import widened
from sparsum._ops.reduce.norm_front_ends import front_ends
from sparsum._ops.reduce.sums import power
from sparsum._tensor import SparseTensor, values_at, values_of, wrap
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import total
from sparsum.distributed._comm import combined
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._types import DNDarray

Dims = tuple[int, ...]
Dtype = torch.dtype | None


def _dims(input: Distributed, dim: Any) -> Dims:
    return (dim is not None and checks.checked_dims(dim, input.ndim)) or tuple(range(input.ndim))


def _split_result(input: Distributed, block: Tensor) -> Any:
    block = block.to_dense()
    if input._axis and block.dim() == 2:
        # One row, cut along its columns, is no DNDarray.
        return DNDarray(block[0], input._partition).gather()[None]
    return DNDarray(block, input._partition)


def _result_dtype(function: Function, input: Distributed, **options: Any) -> torch.dtype:
    """Torch also checks the options, on every rank alike."""
    return function(torch.ones(1, dtype=input.dtype, device=input.device), **options).dtype  # type: ignore[no-any-return]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return widened(torch.empty(0, dtype=dtype)).dtype


@handles("sum", "nansum", "mean")
def sum_or_mean(
    function: Function, input: Distributed, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Any:
    dims = _dims(input, dim)
    if input._axis not in dims:
        return _split_result(input, function(input._block, dims, keepdim, dtype=dtype))
    dtype, is_mean = _result_dtype(function, input, dtype=dtype), function.__name__ == "mean"
    part = (torch.sum if is_mean else function)(input._block, dims, keepdim, dtype=_wide(dtype))
    sums = total(input._partition.comm, part.to_dense())
    return (sums / math.prod(input.shape[dim] for dim in dims) if is_mean else sums).to(dtype)


@handles("any", "all", "count_nonzero")
def count(function: Function, input: Distributed, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    dims = _dims(input, dim)
    part = function(input._block, dims, *args, **kwargs)
    if input._axis not in dims:
        return _split_result(input, part)
    combine = {"any": torch.maximum, "all": torch.minimum}.get(function.__name__, torch.add)
    return combined(input._partition.comm, part.to_dense(), combine)


def _ties(block: Tensor, best: Tensor, dims: Dims) -> Tensor:
    """How many of the block's elements equal `best`, which has kept its dimensions."""
    if not isinstance(block, SparseTensor):
        return (block == best).sum(dims, keepdim=True)
    pattern, values = block._pattern, values_of(block)
    unstored = (~wrap(pattern, torch.ones_like(values, dtype=torch.bool))).sum(dims, keepdim=True).to_dense()
    stored = wrap(pattern, values == values_at(best, pattern)).sum(dims, keepdim=True).to_dense()
    return stored + unstored * (best == block.fill_value)  # type: ignore[no-any-return]


@handles("amax", "amin")
def extreme(function: Function, input: Distributed, dim: Any = None, keepdim: bool = False) -> Any:
    dims, block, comm = _dims(input, dim), input._block, input._partition.comm
    if input._axis not in dims:
        return _split_result(input, function(block, dims, keepdim))
    if not all(input.shape[dim] for dim in dims):
        raise IndexError(f"{function.__name__} needs elements to choose from, but the shape is {tuple(input.shape)}")
    largest = function.__name__ == "amax"
    if input._partition.length:
        part = function(block, dims, True).to_dense()
    else:  # An empty block offers the worst value, and still takes its part in the backward pass.
        part = block.sum(dims, keepdim=True, dtype=block.dtype).to_dense() + _worst(block.dtype, largest)
    best = combined(comm, part, torch.maximum if largest else torch.minimum)
    if block.is_floating_point() and is_differentiated(block):
        # Equal elements share the gradient evenly, whichever ranks they are on.
        ties = _ties(block.detach(), best, dims).to(_wide(block.dtype))
        average = total(comm, part * (ties / combined(comm, ties).clamp_min(1))).clone()
        # The average has the right derivatives, but rounding and infinities spoil its value.
        average.detach().copy_(best)
        best = average
    return (best if keepdim else best.squeeze(dims)).to(input.dtype)


def _worst(dtype: torch.dtype, largest: bool) -> float:
    if dtype == torch.bool:
        return not largest
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least if largest else most


@handles("max", "min", "argmax", "argmin", "logsumexp")
def along_rows(function: Function, input: Distributed, dim: Any = None, keepdim: bool = False) -> Any:
    name = function.__name__
    if name in ("max", "min") and isinstance(dim, Distributed | Tensor):
        return getattr(torch, f"{name}imum")(input, dim)
    if name in ("max", "min") and dim is None:
        return extreme(getattr(torch, f"a{name}"), input)
    if input._axis in _dims(input, dim):
        raise unsupported(function, "along the split axis")
    found = function(input._block, dim, keepdim)
    if isinstance(found, Tensor):
        return _split_result(input, found)
    return type(found)([_split_result(input, part) for part in found])


@handles(torch.linalg.vector_norm)
def vector_norm(
    _: Function, input: Distributed, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Any:
    dims, norm = _dims(input, dim), functools.partial(torch.linalg.vector_norm, ord=ord)
    if input._axis not in dims:
        return _split_result(input, norm(input._block, dim=dims, keepdim=keepdim, dtype=dtype))
    result_dtype = _result_dtype(norm, input, dtype=dtype)
    if math.isinf(ord):
        return extreme(torch.amax if ord > 0 else torch.amin, input.abs().to(result_dtype), dims, keepdim)
    if ord < 0:
        raise unsupported("a norm of negative order", "along the split axis")
    block, comm, wide = input._block, input._partition.comm, _wide(dtype or input.dtype)
    if ord == 2 and is_differentiated(block):
        # The norm of a block of zeros has no second derivative, though the norm of the whole has one.
        block = block.to(wide)
        squares = torch.real(block * block.conj()).sum(dims, keepdim).to_dense()
        return power(total(comm, squares), 1 / 2).to(result_dtype)
    part = norm(block, dim=dims, keepdim=keepdim, dtype=wide).to_dense()
    return (total(comm, part) if ord in (0, 1) else power(total(comm, power(part, ord)), 1 / ord)).to(result_dtype)


def _line_sums(input: Distributed, dim: int, dtype: Dtype) -> Any:
    return torch.linalg.vector_norm(input, 1, dim, keepdim=True, dtype=dtype)


def _refuse_spectral(ord: Any) -> Exception:
    return unsupported(torch.linalg.matrix_norm, f"with ord={ord!r} on a distributed array")


def _without_function(handler: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    return handler(*args, **kwargs)


for _target, _handler in front_ends(torch.linalg.vector_norm, _line_sums, _refuse_spectral).items():
    handles(_target)(functools.partial(_without_function, _handler))
