"""The functions that write elements by an index tensor or a mask. Each is an assignment with stricter checks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common.convert import densified, rearranged
from sparsum._ops.common.precision import rounded_once
from sparsum._ops.create.construct import assemble
from sparsum._ops.elementwise.apply import broadcast_shape
from sparsum._ops.index.gather import (
    at_least_vector,
    checked_index,
    elements_key,
    flat_key,
    mask_pattern,
    size_along,
    slices_key,
)
from sparsum._ops.index.getitem import stand_in
from sparsum._ops.index.setitem import WORKING_ARRAYS, as_fill, assigned, check_source, reset, spread_over
from sparsum._ops.index.subscripts import along, densified_all
from sparsum._ops.reduce.extremes import attached, has_derivative
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import reshape
from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.fill import is_same_fill
from sparsum._tensor.mutation import before_write, in_place, overwrite
from sparsum._torch import without_autocast


def _writer(name: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register a function of a sparse `input`, and its in-place form. A dense `input` gets dense arguments."""

    def register(handler: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @implements(name)
        def handle(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if isinstance(input, SparseTensor):
                return handler(input, *args, **kwargs)
            options = {keyword: densified_all(argument) for keyword, argument in kwargs.items()}
            return getattr(torch, name)(input, *densified_all(args), **options)  # type: ignore[no-any-return]

        if hasattr(Tensor, f"{name}_"):
            implements(f"{name}_")(in_place(handle))
        return handler

    return register


def _assigned_any_rank(input: Tensor, key: Any, value: Any, accumulate: bool = False) -> Tensor:
    """For the subscripts that treat a 0-d tensor as a vector."""
    result = assigned(at_least_vector(input), key, value, accumulate)
    assert isinstance(result, SparseTensor)
    return result if input.dim() else rearranged(result, *reshape(result._pattern, (), "coo"))


@_writer("index_put")
def index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    check_source("index_put", input, values)
    return assigned(input, tuple(indices), values, accumulate)


@_writer("index_fill")
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.dim():
        raise RuntimeError(f"index_fill only supports a 0-dimensional value tensor, but got {value.dim()} dimension(s)")
    key = slices_key("index_fill", input, dim, index, IndexError, negative=True)
    return _assigned_any_rank(input, key, densified(value))


def _put_slices(name: str, error: type[Exception], input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    key, dim = slices_key(name, input, dim, index, error), size_along(input, dim)[0]
    check_source(name, input, source)
    given, sizes = list(source.shape or [1]), list(input.shape or [1])
    sizes[dim] = index.numel()
    if given != sizes:
        kind = error if given[dim : dim + 1] != [sizes[dim]] else RuntimeError
        raise kind(f"{name}(): the source needs the shape {sizes}, a slice for each index, but has {given}")
    return _assigned_any_rank(input, key, source, accumulate=name == "index_add")


@_writer("index_copy")
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_slices("index_copy", IndexError, input, dim, index, source)


@implements("index_add")
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    if isinstance(input, SparseTensor):

        def added(input: Tensor, source: Tensor) -> Tensor:
            scaled = source if alpha == 1 else source * as_fill(alpha, source.dtype)
            return _put_slices("index_add", RuntimeError, input, dim, index, scaled)

        with without_autocast():
            return rounded_once(added, input, source)
    if not isinstance(source, SparseTensor):
        return torch.index_add(input, dim, densified(index), source, alpha=alpha)
    # The source may have far more slices than the input, so it is summed while it is sparse.
    nowhere = arrays.empty(torch.int64, input.dim(), 0, device=input.device)
    return input + index_add(assemble(nowhere, input.new_empty(0), input.shape), dim, index, source, alpha=alpha)


implements("index_add_")(in_place(index_add))


def _under_index(name: str, input: Tensor, index: Tensor, src: Tensor) -> Tensor:
    """The part of the source that a scatter reads, which is as large as the index."""
    check_source(name, input, src)
    src, sizes = at_least_vector(src), index.shape or (1,)
    if src.dim() != len(sizes) or any(size > most for size, most in zip(sizes, src.shape, strict=True)):
        raise RuntimeError(f"{name}(): the index {tuple(sizes)} must fit inside the source {tuple(src.shape)}")
    return densified(src[tuple(map(slice, sizes))])  # type: ignore[no-any-return]


@_writer("scatter")
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: Any = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise NotImplementedError(f"torch.scatter cannot {reduce} into a SparseTensor: call to_dense() first")
    key, src = elements_key("scatter", input, dim, index), value if src is None else src
    if index.numel() == 0:
        return input.clone()
    if isinstance(src, Tensor):
        src = _under_index("scatter", input, index, src)
    return _assigned_any_rank(input, key, src, accumulate=reduce == "add")


_writer("scatter_add")(functools.partial(scatter, reduce="add"))


def _extreme_onto(own: Tensor, groups: Groups, src: Tensor, largest: bool, include_self: bool) -> Tensor:
    best = groups.extreme(src, largest)
    if include_self:
        best = (torch.maximum if largest else torch.minimum)(best, own.detach())
    if not (has_derivative(own) or has_derivative(src)):
        return best
    # As in torch, an own element that ties takes a share of the gradient, which is lost if it is not included.
    winners, ties = src == groups.spread(best), own == best
    shares = (groups.sum(winners.long()) + ties).clamp_min(1)
    own_part = torch.where(ties & include_self, own - own.detach().nan_to_num(0, 0, 0), 0) / shares
    return attached(best, groups, src, winners, shares) + own_part


def _reduced_onto(own: Tensor, targets: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    """`scatter_reduce` of vectors, where every element is a target. On a GPU, torch's own adds in any order."""
    wide = accumulator(own)
    own, src = own.to(wide), src.to(wide)
    coords = torch.stack([torch.arange(len(src), device=src.device), targets])
    groups = Groups(Pattern.from_sorted(coords, (len(src), len(own))), (1,), compact=False)
    if reduce.endswith(("max", "min")):
        return _extreme_onto(own, groups, src, reduce.endswith("max"), include_self)
    own = torch.where(own.new_full((), include_self, dtype=torch.bool), own, int(reduce == "prod"))
    if reduce == "prod":
        return own * groups.prod(src)
    sums, counts = own + groups.sum(src), groups.stored + include_self
    return sums if reduce == "sum" else sums // counts if wide == torch.int64 else sums / counts


@implements("scatter_reduce")
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    key = elements_key("scatter_reduce", input, dim, index)
    probe = input.new_ones(1, device="cpu")
    probe.scatter_reduce(0, probe.new_zeros(1, dtype=torch.int64), probe, reduce)
    if index.numel() == 0:
        return input.clone()
    src = _under_index("scatter_reduce", input, index, src)
    coords = torch.stack(torch.broadcast_tensors(*key)).flatten(1)
    offsets = backend_for(coords, src.numel()).linearize(coords, tuple(input.shape) or (1,))
    offsets, targets = offsets.unique(return_inverse=True)
    own = input.take(offsets) if isinstance(input, SparseTensor) else gather(input.flatten(), offsets, distinct=True)
    found = _reduced_onto(own, targets, src.flatten(), reduce, include_self).to(input.dtype)
    if isinstance(input, SparseTensor):
        return put(input, offsets, found)
    return input.flatten().index_copy(0, offsets.long(), found).view(input.shape)


implements("scatter_reduce_")(in_place(scatter_reduce))


@_writer("put")
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    index = checked_index("put", index, input.numel(), IndexError, negative=True)
    check_source("put", input, source)
    if index.numel() != source.numel():
        raise IndexError(f"put(): there are {index.numel()} indices, but the source has {source.numel()} elements")
    return _assigned_any_rank(input, flat_key(input, index.flatten()), densified(source).flatten(), accumulate)


@_writer("masked_scatter")
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    check_source("masked_scatter", input, source)
    shape = broadcast_shape([input, mask])
    if shape != input.shape:
        input = spread_over(input, shape)
    offsets = mask_pattern("masked_scatter", mask, shape).keys()
    if len(offsets) > source.numel():
        raise RuntimeError(f"the mask has {len(offsets)} ones, but the source has only {source.numel()} elements")
    return put(input, offsets, source.take(torch.arange(len(offsets), device=offsets.device)))


def _put_view(input: Tensor, key: Any, src: Tensor) -> Tensor:
    if src.shape != (shape := stand_in(input)[key].shape):
        raise RuntimeError(f"expected src to have the slice's shape {tuple(shape)}, but got {tuple(src.shape)}")
    return assigned(input, key, src)


@_writer("select_scatter")
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _put_view(input, along(size_along(input, dim)[0], index), src)


@_writer("slice_scatter")
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return _put_view(input, along(size_along(input, dim)[0], slice(start, end, step)), src)


@implements(Tensor.fill_diagonal_)
def fill_diagonal_(tensor: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if not isinstance(tensor, SparseTensor):
        return tensor.fill_diagonal_(densified(fill_value), wrap)
    shape = tensor._pattern.shape
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise RuntimeError(f"fill_diagonal_ needs a matrix, or more dimensions of equal length, not the shape {shape}")
    number = as_fill(fill_value.item() if isinstance(fill_value, Tensor) else fill_value, tensor.dtype)
    old: Any = before_write(tensor)
    # In a tall matrix that wraps, the diagonal starts again after a gap of one row.
    period, length = (shape[1] + 1, shape[0]) if wrap and len(shape) == 2 else (shape[0] + 1, min(shape))
    if is_same_fill(number, tensor.fill_value):
        coords = old._pattern.coords().long()
        return overwrite(tensor, reset(old, (coords[1:] == coords[0] % period).all(0), number))
    arrays.require_memory(8 * WORKING_ARRAYS * len(shape) * length, tensor.device, "storing the diagonal")
    rows = torch.arange(length, device=tensor.device)
    rows = rows[rows % period < shape[1]]
    return overwrite(tensor, assigned(old, (rows, *[rows % period] * (len(shape) - 1)), number))  # type: ignore[arg-type]
