"""What the preconditioners that `amg` and `ilu` return have in common."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._autograd.primitive import is_differentiated
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor import SparseTensor, eager_only, values_of
from sparsum._torch import is_wrapped, without_autocast
from sparsum.linalg import _checks as checks

Built = TypeVar("Built")


def set_up(name: str, matrix: SparseTensor, build: Callable[[], Built]) -> Built:
    """Run `build` on plain numbers. A solution does not depend on its preconditioner, so no derivative is lost."""
    if is_wrapped(outside_transforms(lambda: values_of(matrix))):
        raise NotImplementedError(f'{name} cannot read a matrix that torch.func is transforming: pass M="{name}"')
    with torch.no_grad(), without_autocast():
        return outside_transforms(build)


class ApproximateInverse(abc.ABC):
    """A fixed linear map near inv(A). `M(b)` and `M @ b` apply it, and are differentiable in b."""

    def __init__(self, matrix: SparseTensor) -> None:
        self.shape, self.dtype, self.device = tuple(matrix.shape), matrix.dtype, matrix.device

    @abc.abstractmethod
    def _apply(self, b: Tensor, is_adjoint: bool = False) -> Tensor:
        """M b or M^H b in new memory, for b of shape (n,) or (n, k). It is unchecked, and outside autograd."""

    @eager_only
    def __call__(self, b: Tensor) -> Tensor:
        """An approximation to `inv(A) @ b`, as `M @ b` is.

        Args:
            b: Of shape (n,) or (n, k), with A's dtype and device.
        """
        b = checks.dense_operand("a preconditioner", b)
        checks.check_right_side(self, b)
        return applied(self, False, b)

    __matmul__ = __call__


def applied(inverse: ApproximateInverse, is_adjoint: bool, b: Tensor) -> Tensor:
    run: Callable[..., Tensor] = _Apply.apply if is_differentiated(b) else _Apply.forward
    return run(inverse, is_adjoint, b)


class _Apply(Function):
    @staticmethod
    def forward(inverse: ApproximateInverse, is_adjoint: bool, b: Tensor) -> Tensor:
        with without_autocast():
            return inverse._apply(b.detach(), is_adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.inverse, ctx.is_adjoint, _ = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, applied(ctx.inverse, not ctx.is_adjoint, gradient)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return applied(ctx.inverse, ctx.is_adjoint, tangents[2])

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], inverse: Any, is_adjoint: bool, b: Tensor) -> tuple[Tensor, int]:
        columns = b.movedim(dims[2], 1)
        return applied(inverse, is_adjoint, columns.flatten(1)).reshape(columns.shape), 1
