"""The derivatives of x = inv(A) b, for every solver.

Backward:  y = inv(A^H) g,  grad b = y,  grad A = -y x^H on the pattern.     Forward:  dx = inv(A) (db - dA x).

Both are solves in turn, so any order follows, and only x and the values are kept.

A function has no values to hand to autograd. There the same rule is written  x + inv(A) change(b - A x),  with x and
inv(A) held constant, so autograd carries y through one product to all that the function closes over.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._tensor import eager_only
from sparsum._torch import dual_level_is_open, transforms_active, without_autocast
from sparsum.linalg._checks import not_finite
from sparsum.linalg._layout import Layout

# (flip, b, is_derivative) -> x, on finite matrices of columns and outside autograd.
Solver = Callable[[int, Tensor, bool], Tensor]


class System:
    """One matrix. The first solve prepares it, below any torch.func transform, and later ones reuse that work."""

    def __init__(self, layout: Layout, prepare: Callable[[Tensor], Solver]) -> None:
        self.layout, self.prepare = layout, prepare
        self._solver: Solver | None = None

    def solve(self, flip: int, values: Tensor, b: Tensor, is_derivative: bool = False) -> Tensor:
        """Differentiable. `values` must hold the same numbers on every call."""
        if b.dim() == 1:
            return self.solve(flip, values, b[:, None], is_derivative)[:, 0]
        return _Solve.apply(self, flip, is_derivative, values, b)  # type: ignore[no-any-return, no-untyped-call]

    def run(self, flip: int, is_derivative: bool, values: Tensor, b: Tensor) -> Tensor:
        if self._solver is None:
            if not math.isfinite(self.layout.largest(values)):
                raise not_finite("A")
            self._solver = self.prepare(values.detach())
        if math.isfinite(self.layout.largest(b)):
            with without_autocast():
                return self._solver(flip, b.detach(), is_derivative)
        if not is_derivative:
            raise not_finite("the right-hand side")
        return torch.full_like(b, math.nan)  # GradScaler overflows on purpose, and looks for this.


class _Solve(Function):
    @staticmethod
    def forward(system: System, flip: int, is_derivative: bool, values: Tensor, b: Tensor) -> Tensor:
        return system.run(flip, is_derivative, values, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.system, ctx.flip, _, values, _ = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values, output if ctx.needs_input_grad[3] else None)
        ctx.save_for_forward(values, output)

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        (values, x), layout, of_values = ctx.saved_tensors, ctx.system.layout, None
        y = ctx.system.solve(1 - ctx.flip, values, gradient.conj(), True).conj()
        if ctx.needs_input_grad[3]:
            of_values = layout.sddmm(layout.where, (), *((x.conj(), -y) if ctx.flip else (-y, x.conj())))
        return None, None, None, of_values, y

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (values, x), layout, (of_values, change) = ctx.saved_tensors, ctx.system.layout, tangents[3:]
        if of_values is not None:
            moved = layout.spmm(layout.where, (ctx.flip,), of_values, x)
            change = -moved if change is None else change - moved
        return ctx.system.solve(ctx.flip, values, change, True)  # type: ignore[no-any-return]

    @staticmethod
    def vmap(
        info: Any, dims: Sequence[Any], system: System, flip: int, is_derivative: bool, values: Tensor, b: Tensor
    ) -> tuple[Tensor, int]:
        b = b.expand(info.batch_size, -1, -1) if dims[4] is None else b.movedim(dims[4], 0)
        if dims[3] is None:
            x = system.solve(flip, values, b.transpose(0, 1).flatten(1), is_derivative)
            return x.unflatten(1, (len(b), b.shape[2])), 1
        samples = zip(values.unbind(dims[3]), b, strict=True)
        return torch.stack([System(system.layout, system.prepare).solve(flip, *x, is_derivative) for x in samples]), 0


def constant_map(apply: Callable[[int, Tensor], Tensor], flip: int, x: Tensor) -> Tensor:
    """`apply(0, x)` is linear in x and `apply(1, x)` is its transpose. Differentiable in x alone, to any order."""
    return _ConstantMap.apply(apply, flip, x)  # type: ignore[no-any-return, no-untyped-call]


class _ConstantMap(Function):
    @staticmethod
    def forward(ctx: Any, apply: Callable[[int, Tensor], Tensor], flip: int, x: Tensor) -> Tensor:
        ctx.linear, ctx.flip = apply, flip
        with without_autocast():
            return apply(flip, x.detach())

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, constant_map(ctx.linear, 1 - ctx.flip, gradient.conj()).conj()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return constant_map(ctx.linear, ctx.flip, tangents[2])


def change(tensor: Tensor) -> Tensor:
    """Zeros, with the tensor's derivatives. Solving for them takes no iteration."""
    return tensor - tensor.detach()


def may_vary(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or dual_level_is_open()


def refuse_transforms(what: str) -> None:
    if transforms_active():
        raise NotImplementedError(f"{what} cannot run under torch.func: use torch.autograd, or its forward_ad")


def first_order_only(what: str, x: Tensor) -> Tensor:
    """x, whose second derivatives raise, as they would lack the terms in which x or inv(A) moves."""
    return _FirstOrder.apply(what, x)  # type: ignore[no-any-return, no-untyped-call]


class _FirstOrder(Function):
    @staticmethod
    def forward(ctx: Any, what: str, x: Tensor) -> Tensor:
        ctx.what = what
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Refusal.apply(ctx.what, gradient, *ctx.saved_tensors)  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Refusal.apply(ctx.what, tangents[1], *ctx.saved_tensors)  # type: ignore[no-any-return, no-untyped-call]


class _Refusal(Function):
    """Passes a first derivative on, tied to x so that any second one comes by here."""

    @staticmethod
    def forward(ctx: Any, what: str, derivative: Tensor, x: Tensor) -> Tensor:
        ctx.what = what
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.what} has only first derivatives in A: for more, use cg, minres, bicgstab or gmres on a matrix"
        )

    jvp = backward
