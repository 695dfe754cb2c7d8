"""Functions whose first derivative has a kernel of its own. Every other derivative comes from their plain form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._autograd.primitive import is_traced, needs_gradient
from sparsum._kernels.backend import Fused
from sparsum._torch import dual_level_is_open, is_legacy_batch, transforms_active, without_autocast

Plain = Callable[..., Tensor]


class _Fused(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Fused | None, quick: Plain, plain: Plain, *operands: Tensor) -> Tensor:
        result, *kept = kernels.forward(*operands) if kernels else [quick(*operands)]
        ctx.kernels, ctx.plain = kernels, plain
        ctx.save_for_backward(*operands, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted, is_differentiated_again = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        is_plain = transforms_active() or is_traced(gradient) or is_legacy_batch(gradient)
        if ctx.kernels and not (is_differentiated_again or is_plain):
            return None, None, None, *ctx.kernels.backward(wanted, gradient, *ctx.saved_tensors)
        with torch.enable_grad(), without_autocast():
            # Views keep apart operands that are one tensor.
            operands = [x.view_as(x) for x in ctx.saved_tensors[: len(wanted)]]
            inputs = [x for x, want in zip(operands, wanted, strict=True) if want]
            options = {"create_graph": is_differentiated_again, "materialize_grads": True}
            found = iter(torch.autograd.grad(ctx.plain(*operands), inputs, gradient, **options))
        return None, None, None, *(next(found) if want else None for want in wanted)


def fused(kernels: Callable[[], Fused | None], quick: Plain, plain: Plain, *operands: Tensor) -> Tensor:
    """`plain(*operands)`, which keeps none of its steps. `quick` gives its value alone."""
    if transforms_active() or dual_level_is_open() or is_traced(*operands):
        return plain(*operands)
    if not needs_gradient(*operands):
        return quick(*operands)
    return _Fused.apply(kernels(), quick, plain, *operands)  # type: ignore[no-any-return, no-untyped-call]
