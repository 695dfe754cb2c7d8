"""What torch.nn asks of a sparse Parameter: its gradient, its initial values, and loading into it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from sparsum._ops.hooks.autograd import on_pattern_of
from sparsum._pattern.combine import is_equal
from sparsum._tensor import SparseTensor, implements, wrap
from sparsum._tensor.aliases import unlink
from sparsum._tensor.mutation import overwrite
from sparsum._torch import fan_of, on_the_wrapper, replace_truncated_normal, truncated_normal


@implements(Tensor.grad.__get__)  # type: ignore[union-attr]
def current_gradient(tensor: SparseTensor) -> Tensor | None:
    """`.grad`, moved to the tensor's pattern if it is dense, or if a write through an alias has changed that."""
    pattern = tensor._pattern
    with on_the_wrapper():
        gradient = tensor.grad
    if gradient is None or pattern.store.traced:
        return gradient
    if isinstance(gradient, SparseTensor) and is_equal(gradient._pattern, pattern):
        return gradient
    if gradient.shape == pattern.shape and gradient.device == pattern.device:
        tensor.grad = gradient = on_pattern_of(tensor, gradient)
    return gradient


@implements("detach_")
def detach_(input: SparseTensor) -> SparseTensor:
    if input.requires_grad:
        with torch.inference_mode(False), on_the_wrapper():
            input.detach_()
    unlink(input)
    return input


@implements(Tensor.module_load)
def module_load(tensor: Tensor, other: Tensor, assign: bool = False) -> Tensor:
    return (other if assign else tensor.copy_(other)).detach()


# These four ask the tensor first. The other initialisers go straight to its methods.
implements(init.uniform_)(torch.no_grad()(lambda tensor, a, b, generator: tensor.uniform_(a, b, generator=generator)))
implements(init.normal_)(
    torch.no_grad()(lambda tensor, mean, std, generator: tensor.normal_(mean, std, generator=generator))
)
implements(init.constant_)(torch.no_grad()(lambda tensor, val: tensor.fill_(val)))


@implements(init.kaiming_uniform_)
def kaiming_uniform_(tensor: SparseTensor, a: float, mode: Any, nonlinearity: Any, generator: Any) -> Tensor:
    if not tensor.numel():
        return tensor
    bound = init.calculate_gain(nonlinearity, a) * math.sqrt(3 / fan_of(tensor, mode))
    return init.uniform_(tensor, -bound, bound, generator)


@functools.wraps(truncated_normal)
def _truncated_normal_on_entries(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(tensor, SparseTensor):
        return truncated_normal(tensor, *args, **kwargs)
    with torch.no_grad():
        values = truncated_normal(torch.empty_like(tensor.values()), *args, **kwargs)
        return overwrite(tensor, wrap(tensor._pattern, values, tensor.fill_value))


# trunc_normal_ offers no hook, and redraws until every element is within bounds: for ever, if the fill is not.
replace_truncated_normal(_truncated_normal_on_entries)
