"""Calling a function so that its derivatives, of any order, compute it again and keep only its operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._torch import dual_level_is_open, transforms_active

Several = tuple[Tensor, ...]


class _Recomputed(Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Several], *operands: Tensor) -> Several:
        ctx.function = function
        ctx.save_for_backward(*operands)
        return tuple(x.detach() for x in function(*(x.detach() for x in operands)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        function, operands = ctx.function, ctx.saved_tensors
        count = len(operands)

        def pulled_back(*given: Tensor) -> Several:
            is_differentiated_again = torch.is_grad_enabled()
            with torch.enable_grad():
                inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in given[:count]]
                pairs = [pair for pair in zip(function(*inputs), given[count:], strict=True) if pair[0].requires_grad]
                if not pairs:
                    return tuple(map(torch.zeros_like, inputs))
                results, weights = zip(*pairs, strict=True)
                return torch.autograd.grad(
                    results, inputs, weights, create_graph=is_differentiated_again, materialize_grads=True
                )

        return None, *recomputed(pulled_back, *operands, *gradients)


def recomputed(function: Callable[..., Several], *operands: Tensor) -> Several:
    """`function(*operands)`. torch's own checkpoint would keep all that a first backward pass hands to a second."""
    if transforms_active() or dual_level_is_open():
        return function(*operands)
    return _Recomputed.apply(function, *operands)  # type: ignore[no-any-return, no-untyped-call]
