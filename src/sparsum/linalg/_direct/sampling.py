"""x = C z with C C.mH = inv(A). It is linear in z, so its derivatives in z are itself and its adjoint."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._tensor import eager_only
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.cholesky import Cholesky
from sparsum.linalg._direct.determinant import each_sample
from sparsum.linalg._direct.factoring import Factoring


class _NoDerivative(Function):
    """Stands between A and a sample. Autograd comes here only if it is asked for A's derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "correlate has no derivative in A, which would need that of the Cholesky factor itself. Factor A.detach(), "
            "or, where A is B.mH @ B, draw factors.solve(B.mH @ z), which has the same covariance and every derivative"
        )

    jvp = backward


class _Correlate(Function):
    @staticmethod
    def forward(factoring: Factoring, is_adjoint: bool, values: Tensor, z: Tensor) -> Tensor:
        if not z.numel():
            return torch.empty_like(z)
        if not isinstance(factors := factoring.factors(values), Cholesky):
            raise LinAlgError(
                "correlate needs a symmetric or Hermitian, positive definite matrix, and this one was factored by LU: "
                "ss.linalg.cholesky(A) names the row at fault"
            )
        return factors.correlate(z.detach(), is_adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.factoring, ctx.is_adjoint, values, _ = inputs
        ctx.save_for_backward(values)
        ctx.save_for_forward(values)

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values,) = ctx.saved_tensors
        of_z = _Correlate.apply(ctx.factoring, not ctx.is_adjoint, values, gradient)  # type: ignore[no-untyped-call]
        return None, None, torch.zeros_like(values) if ctx.needs_input_grad[2] else None, of_z

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Correlate.apply(ctx.factoring, ctx.is_adjoint, *ctx.saved_tensors, tangents[3])  # type: ignore[no-any-return, no-untyped-call]

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        if dims[2] is not None:
            return torch.stack(each_sample(_Correlate.apply, info.batch_size, dims, *arguments)), 0
        z = arguments[3].movedim(dims[3], 1)
        return _Correlate.apply(*arguments[:3], z.flatten(1)).unflatten(1, z.shape[1:]), 1  # type: ignore[no-untyped-call]


def correlate(factoring: Factoring, values: Tensor, z: Tensor) -> Tensor:
    if z.dim() == 1:
        return correlate(factoring, values, z[:, None])[:, 0]
    return _Correlate.apply(factoring, False, _NoDerivative.apply(values), z)  # type: ignore[no-any-return, no-untyped-call]
