"""The same elements in another shape, once or many times over. torch itself works out the shape, on a stand-in."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common.convert import rearranged
from sparsum._ops.hooks.autograd import view_of_itself
from sparsum._ops.index.getitem import stand_in
from sparsum._pattern import Shape, arrange
from sparsum._pattern.arrange import follow, format_for
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.dispatch import spellings
from sparsum._tensor.fill import as_element, evaluate
from sparsum._tensor.mutation import as_view
from sparsum._torch import built_in_functions

Move = Callable[[SparseTensor, Shape], SparseTensor]


def reshaped(tensor: SparseTensor, shape: Shape) -> SparseTensor:
    if shape == (pattern := tensor._pattern).shape:
        return tensor
    arrange.check_element_count(shape)
    return as_view(rearranged(tensor, *arrange.reshape(pattern, shape, format_for(shape, pattern))))


def expanded(tensor: SparseTensor, shape: Shape) -> SparseTensor:
    if shape == (pattern := tensor._pattern).shape:
        return tensor
    return as_view(rearranged(tensor, *arrange.broadcast(pattern, shape, format_for(shape, pattern)), distinct=False))


def _viewed(function: Callable[..., Tensor], move: Move, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(input, SparseTensor):
        return function(input, *args, **kwargs)
    return move(input, tuple(function(stand_in(input), *args, **kwargs).shape))


for _move, _names in {
    reshaped: "reshape flatten unflatten ravel squeeze unsqueeze",
    expanded: "expand broadcast_to",
}.items():
    for _function in (function for name in _names.split() for function in spellings(name)):
        implements(_function)(functools.partial(_viewed, _function, _move))

implements("view_as")(lambda input, other: view_of_itself(input) if other is input else input.view(other.shape))
implements("reshape_as")(lambda input, other: input.reshape(other.shape))
implements("expand_as")(lambda input, other: input.expand(other.shape))


@implements("view")
def view(input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype, old = args[0] if len(args) == 1 else kwargs.get("dtype"), input._stored.dtype
    if not isinstance(dtype, torch.dtype):
        return _viewed(Tensor.view, reshaped, input, *args, **kwargs)
    if dtype == old:
        return input
    if dtype.itemsize != old.itemsize:
        raise NotImplementedError("view cannot give a SparseTensor a dtype of another width: call to_dense() first")
    fill = evaluate(lambda: as_element(input.fill_value, old).view(dtype))
    return as_view(wrap(input._pattern, values_of(input).clone().view(dtype), fill))


def _at_least(function: Callable[..., Tensor], *tensors: Any) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return _viewed(function, reshaped, tensors[0])
    return tuple(_viewed(function, reshaped, x) for x in (tensors[0] if len(tensors) == 1 else tensors))


for _name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    # Given a list, the Python function passes it on to the built-in one unseen.
    implements(_name, getattr(built_in_functions, _name))(functools.partial(_at_least, getattr(torch, _name)))


@implements("broadcast_tensors")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_tensors(*map(stand_in, tensors))[0].shape
    return tuple(tensor.expand(shape) for tensor in tensors)


def repeated(tensor: SparseTensor, before: Shape, after: Shape, shape: Shape) -> SparseTensor:
    """A copy that is reshaped to `before`, expanded to `after`, and reshaped to `shape`."""
    arrange.check_element_count(after)
    pattern, first = arrange.reshape(tensor._pattern, before, "coo")
    pattern, second = arrange.broadcast(pattern, after, "coo")
    pattern, third = arrange.reshape(pattern, shape, format_for(shape, tensor._pattern))
    return rearranged(tensor, pattern, follow(follow(first, second), third), distinct=False)


def integers(given: Sequence[Any]) -> Shape:
    """Sizes or dimensions as torch takes them: in one sequence, or one by one."""
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given))


@implements("repeat")
def repeat(input: SparseTensor, *sizes: Any, repeats: Any = None) -> SparseTensor:
    counts, shape = integers(sizes or [repeats]), input._pattern.shape
    if len(counts) < len(shape) or min(counts, default=0) < 0:
        raise RuntimeError(f"repeat needs a count of 0 or more for each dimension of {shape}, but got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - len(shape)) + shape, strict=True))
    before, after = tuple(x for _, size in pairs for x in (1, size)), tuple(x for pair in pairs for x in pair)
    return repeated(input, before, after, tuple(count * size for count, size in pairs))


@implements("tile")
def tile(input: SparseTensor, *sizes: Any, dims: Any = None) -> SparseTensor:
    counts = integers(sizes or [dims])
    return repeat(input, (1,) * (len(input._pattern.shape) - len(counts)) + counts)
