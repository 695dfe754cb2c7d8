"""Reductions. Over the split axis the result is a plain tensor, and otherwise it stays split."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.common.precision import widened
from sparsum._ops.reduce.extremes import first_best, shared_best
from sparsum._ops.reduce.norm_front_ends import front_ends
from sparsum._ops.reduce.norms import measure
from sparsum._ops.reduce.sums import moments
from sparsum._tensor import SparseTensor, wrap
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import concatenated, total
from sparsum.distributed._comm import combined
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._groups import reduce_over_ranks
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import DCOO_tensor, DCSC_matrix, DNDarray, from_blocks

Dims = tuple[int, ...]
Dtype = torch.dtype | None


def _dims(input: Distributed, dim: Any) -> Dims:
    dims = (dim is not None and checks.checked_dims(dim, input.ndim)) or tuple(range(input.ndim))
    if isinstance(input, DCOO_tensor) and 0 in dims and input.ndim - len(dims) > 1:
        raise unsupported("a reduction with a sparse result", "along the split axis (einsum can sum along it)")
    return dims


def _miniature(input: Distributed) -> Tensor:
    """A stand-in on which torch checks the arguments, on every rank alike."""
    return torch.ones([min(size, 1) for size in input.shape], dtype=input.dtype, device=input.device)


def _split_result(input: Distributed, block: Tensor) -> Any:
    if isinstance(block, SparseTensor):
        return from_blocks(block, input._partition)
    if input._axis and block.dim() == 2:
        # One row, cut along its columns, is no DNDarray.
        return DNDarray(block[0], input._partition).gather()[None]
    return DNDarray(block, input._partition)


def _result_dtype(function: Function, input: Distributed, **options: Any) -> torch.dtype:
    """Torch also checks the options, on every rank alike."""
    return function(torch.ones(1, dtype=input.dtype, device=input.device), **options).dtype  # type: ignore[no-any-return]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return widened(torch.empty(0, dtype=dtype)).dtype


@DCOO_tensor._taken_by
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


@DCOO_tensor._taken_by
@handles("any", "all", "count_nonzero")
def count(function: Function, input: Distributed, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    dims = _dims(input, dim)
    part = function(input._block, dims, *args, **kwargs)
    if input._axis not in dims:
        return _split_result(input, part)
    combine = {"any": torch.maximum, "all": torch.minimum}.get(function.__name__, torch.add)
    return combined(input._partition.comm, part.to_dense(), combine)


@DCOO_tensor._taken_by
@handles("amax", "amin")
def extreme(function: Function, input: Distributed, dim: Any = None, keepdim: bool = False) -> Any:
    dims = _dims(input, dim)
    function(_miniature(input), dims)
    if input._axis not in dims:
        return _split_result(input, function(input._block, dims, keepdim))
    return reduce_over_ranks(functools.partial(shared_best, function.__name__ == "amax"), input, dims, keepdim)[0]


@DCOO_tensor._taken_by
@handles("max", "min", "argmax", "argmin", "logsumexp")
def along_rows(function: Function, input: Distributed, dim: Any = None, keepdim: bool = False) -> Any:
    name = function.__name__
    if name in ("max", "min") and isinstance(dim, Distributed | Tensor):
        return getattr(torch, f"{name}imum")(input, dim)
    if name in ("max", "min") and dim is None:
        return extreme(getattr(torch, f"a{name}"), input)
    dims, like = _dims(input, dim), function(_miniature(input), dim)
    if input._axis not in dims:
        found = function(input._block, dim, keepdim)
        if isinstance(found, Tensor):
            return _split_result(input, found)
        return type(found)([_split_result(input, part) for part in found])
    if name == "logsumexp":
        raise unsupported(function, "along the split axis")
    if name.startswith("arg"):
        input = input.detach()
    if dim is None and isinstance(input, DCSC_matrix):  # The first of equals is the first in the order of the rows.
        input = input.tocsr()
    best, place = reduce_over_ranks(functools.partial(first_best, name.endswith("max")), input, dims, keepdim)
    return place if name.startswith("arg") else type(like)((best, place))


@DCOO_tensor._taken_by
@handles("var", "std", "var_mean", "std_mean")
def dispersion(
    function: Function,
    input: Distributed,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    name, dims, lost = function.__name__, _dims(input, dim), int(unbiased) if correction is None else correction
    torch.var(_miniature(input).new_ones(1), correction=-1)
    if input._axis in dims:
        found = reduce_over_ranks(functools.partial(moments, name, lost), input, dims, keepdim)
    else:
        with warnings.catch_warnings():
            if not input._partition.length:  # torch takes a block without rows for a lack of degrees of freedom.
                warnings.simplefilter("ignore")
            parts = function(input._block, dims, keepdim=keepdim, correction=lost)
        found = [_split_result(input, part) for part in (parts if name.endswith("mean") else [parts])]
    return tuple(found) if name.endswith("mean") else found[0]


@handles("topk")
def topk(
    function: Function, input: Distributed, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    dim, partition = checks.checked_dim(dim, input.ndim), input._partition
    if not 0 <= k <= input.shape[dim]:
        raise RuntimeError(f"selected index k out of range: k is {k}, but the dimension has size {input.shape[dim]}")
    pair = type(function(_miniature(input), min(k, 1), dim))
    if dim != input._axis:
        found = function(input._block, k, dim, largest, sorted)
        return pair([from_blocks(part, partition, input._axis) for part in found])
    # The best of all are among each rank's best.
    offered = Partition.of_lengths(partition.comm, (min(k, length) for length in partition.lengths))
    values, places = function(input._block, offered.length, dim, largest)
    is_unstored = torch.zeros_like(places, dtype=torch.bool)
    if isinstance(block := input._block, SparseTensor):
        is_unstored = ~wrap(block._pattern, is_unstored.new_ones(block.nnz)).gather(dim, places)
    offers = values, places + partition.start, is_unstored
    values, places, is_unstored = (concatenated(offered, x.movedim(dim, 0)) for x in offers)
    # Among equals a stored element comes first, and then the lower position.
    order = is_unstored.argsort(dim=0, stable=True)
    chosen = order.gather(0, values.detach().gather(0, order).argsort(dim=0, descending=largest, stable=True)[:k])
    return pair([x.movedim(0, dim).contiguous() for x in (values.gather(0, chosen), places.gather(0, chosen))])


@DCOO_tensor._taken_by
@handles(torch.linalg.vector_norm)
def vector_norm(
    function: Function, input: Distributed, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Any:
    dims = _dims(input, dim)
    function(_miniature(input), ord, dims, dtype=dtype)
    if input._axis not in dims:
        return _split_result(input, function(input._block, ord, dims, keepdim, dtype=dtype))
    input = input if dtype is None else input.to(dtype)
    if ord == 0 and isinstance(input, DNDarray):  # A count, which leaves a dense tensor's gradient unset.
        return total(input._partition.comm, function(widened(input._block), 0, dims, keepdim)).to(input.dtype.to_real())
    return reduce_over_ranks(functools.partial(measure, float(ord)), input, dims, keepdim)[0]


def _line_sums(input: Distributed, dim: int, dtype: Dtype) -> Any:
    return torch.linalg.vector_norm(input, 1, dim, keepdim=True, dtype=dtype)


def _refuse_spectral(ord: Any) -> Exception:
    return unsupported(torch.linalg.matrix_norm, f"with ord={ord!r} on a distributed array")


def _without_function(handler: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    return handler(*args, **kwargs)


for _target, _handler in front_ends(torch.linalg.vector_norm, _line_sums, _refuse_spectral).items():
    DCOO_tensor._taken_by(handles(_target)(functools.partial(_without_function, _handler)))
