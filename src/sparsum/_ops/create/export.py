"""Copies in other libraries' sparse types."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, implements, method, values_at, values_of
from sparsum._tensor.fill import require_zero_fill

# The types that hold, exactly, those that SciPy's sparse arrays lack.
SCIPY_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


@method
def to_scipy(tensor: SparseTensor) -> Any:
    import scipy.sparse

    require_zero_fill("to_scipy", tensor)
    pattern, values = tensor._pattern, tensor._stored
    if not pattern.shape:
        raise ValueError("SciPy has no sparse scalars: use item()")
    data = values.to("cpu", SCIPY_DTYPES.get(values.dtype, values.dtype), copy=True).numpy(force=True)
    index = [array.to("cpu", copy=True).numpy() for array in pattern.arrays]
    parts = (data, tuple(index[0])) if pattern.format == "coo" else (data, index[1], index[0])
    return getattr(scipy.sparse, f"{pattern.format}_array")(parts, shape=pattern.shape)


@implements(Tensor.__array__, Tensor.numpy)
def refuse_numpy(tensor: SparseTensor, *args: Any, **kwargs: Any) -> None:
    """scikit-learn arrives here, and so does a SciPy array on the left of `@`, which never offers us the operation."""
    raise NotImplementedError(
        "torch.Tensor.numpy does not take a SparseTensor: pass A.to_scipy() to scikit-learn or SciPy, or convert a "
        "SciPy operand with sparsum.asarray(S). For NumPy itself call to_dense() first, if the dense tensor fits"
    )


class _Native(Function):
    """torch's own compressed constructors make a dense gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        ctx.set_materialize_grads(False)
        parts = [*(array.to(torch.int64, copy=True) for array in pattern.arrays), values.clone(), pattern.shape]
        options = {"is_coalesced": True} if pattern.format == "coo" else {}
        build = getattr(torch, f"sparse_{pattern.format}_tensor")
        return build(*parts, device=values.device, check_invariants=False, **options)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else values_at(gradient, ctx.pattern), None


@method
def to_native(tensor: SparseTensor) -> Tensor:
    require_zero_fill("to_native", tensor)
    return _Native.apply(values_of(tensor), tensor._pattern)  # type: ignore[no-any-return]
