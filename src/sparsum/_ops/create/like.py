"""New values on the same pattern: constants, copies, random numbers and dropout."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._autograd.primitive import is_traced, needs_gradient
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.coins import COIN_BITS
from sparsum._ops.common.convert import densified, rearranged, to_dense
from sparsum._ops.create.construct import asarray
from sparsum._ops.elementwise.apply import Function, broadcast_shape, everywhere, is_dense
from sparsum._pattern.arrange import broadcast
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.bridges import carries_transform
from sparsum._tensor.fill import as_element, evaluate, require_zero_fill
from sparsum._tensor.mutation import before_write, in_place, overwrite
from sparsum._torch import transforms_active


def _like(function: Function, is_constant: bool, input: SparseTensor, *args: Any, **options: Any) -> SparseTensor:
    """A constant reaches the fill too. Random and uninitialised values are for the stored entries alone."""
    requires_grad = options.pop("requires_grad", False)
    options.pop("memory_format", None)
    stored = input._stored
    values = function(stored, *args, **options)
    fill = (
        evaluate(lambda: function(as_element(0, values.dtype), *args, **options | {"device": "cpu"}))
        if is_constant
        else None
    )
    result = wrap(input._pattern.to(values.device), values, fill)
    return result.requires_grad_() if requires_grad else result


for _name in ("zeros", "ones", "full", "empty", "rand", "randn", "randint"):
    _function = getattr(torch, f"{_name}_like")
    implements(_function)(functools.partial(_like, _function, _name in ("zeros", "ones", "full")))


def _new(name: str, tensor: SparseTensor, *args: Any, **options: Any) -> Any:
    """The `new_*` methods take only a dtype and a device from the tensor, and give dense results."""
    return getattr(tensor._stored, name)(*args, **options)


for _name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
    implements(getattr(Tensor, _name))(functools.partial(_new, _name))


@implements(torch.fill)
def fill(input: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return torch.fill(densified(input), densified(value))
    return everywhere(lambda x: torch.fill(x, value), input)


@implements("fill_")
def fill_(input: Tensor, value: Any) -> Tensor:
    """A 0-d tensor stands for its number, since a dense result could not be stored."""
    if isinstance(input, SparseTensor) and isinstance(value, Tensor) and value.dim() == 0:
        value = densified(value)
        if needs_gradient(value) or carries_transform(value):
            raise RuntimeError(
                "the fill of a SparseTensor is a constant, so fill_ would drop the value's derivative: "
                "pass value.item(), or fill the stored entries with A.with_values(value.expand(A.nnz))"
            )
        value = value.item()
    return in_place(fill)(input, value)


implements("zero_")(in_place(functools.partial(fill, value=0)))


@implements(Tensor.copy_)
def copy_(target: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, SparseTensor):
        return target.copy_(to_dense(other), non_blocking)
    if not isinstance(other, Tensor):
        return target.fill_(other)
    if is_dense(other) and other.layout == torch.strided:
        raise RuntimeError(
            "a dense tensor cannot be copied into a SparseTensor: copy sparsum.asarray(dense), "
            "or dense.sparse_mask(A) to keep A's pattern"
        )
    source = asarray(other, device=target.device)
    if broadcast_shape([target, source]) != target.shape:
        raise RuntimeError(f"the shape {tuple(source.shape)} does not broadcast to {tuple(target.shape)}")
    pattern, order = broadcast(source._pattern, target._pattern.shape, target.format)
    return overwrite(target, rearranged(source, pattern, order, distinct=False))


def _randomise(name: str, target: SparseTensor, *args: Any, **options: Any) -> SparseTensor:
    if any(isinstance(x, Tensor) for x in (*args, *options.values())):
        raise NotImplementedError(f"{name} on a SparseTensor takes numbers only: use A.values().{name}, or to_dense()")
    values = values_of(before_write(target)).clone()  # type: ignore[arg-type]
    return overwrite(target, wrap(target._pattern, getattr(values, name)(*args, **options), target.fill_value))


for _name in ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"):
    implements(getattr(Tensor, _name))(functools.partial(_randomise, _name))


@implements("bernoulli")
def bernoulli(input: SparseTensor, p: float | None = None, *, generator: torch.Generator | None = None) -> SparseTensor:
    """With `p`, the input lends only its pattern, as to `rand_like`."""
    pattern, values, fill = input._pattern, values_of(input), input.fill_value
    if p is not None:
        return wrap(pattern, torch.bernoulli(values, p, generator=generator))
    is_certain = fill in (0, 1)
    if not is_certain and pattern.nnz < pattern.numel:
        raise ValueError(
            f"bernoulli needs a fill_value of 0 or 1, but this tensor's is {fill}, so each unstored position would "
            "need a draw of its own: call to_dense() first, if the dense tensor fits"
        )
    return wrap(pattern, torch.bernoulli(values, generator=generator), abs(fill) if is_certain else None)


@implements(functional.dropout)
def dropout(input: SparseTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropped entries stay stored, as zeros, so the pattern and its cache carry over."""
    if inplace:
        return in_place(dropout)(input, p, training)
    require_zero_fill("dropout", input)
    values = values_of(input)
    is_plain = values.is_cpu and values.is_floating_point() and not (transforms_active() or is_traced(values))
    if training and 0 < p < 1 and is_plain:
        # On the CPU, torch's own coins take longer than the product that they thin out. Its generator seeds ours.
        seed, count = int(torch.randint(arrays.INT64_MAX, (), device=arrays.CPU)), values.shape[0]
        coins = backend_for(values, count).throw_coins(seed, count, round(p * 2**COIN_BITS))
        return wrap(input._pattern, values * coins.to(values.dtype).div_(1 - p))
    kept = functional.dropout(values, p, training)
    return input if kept is values else wrap(input._pattern, kept)


implements(torch.dropout)(lambda input, p, train: dropout(input, p, train))
implements(torch.dropout_)(lambda input, p, train: dropout(input, p, train, inplace=True))
