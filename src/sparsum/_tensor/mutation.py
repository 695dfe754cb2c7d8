"""Writing to a tensor. A result is computed in full and then stored, so a failed write changes nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import is_differentiated, needs_gradient
from sparsum._pattern.arrange import convert
from sparsum._pattern.combine import is_equal
from sparsum._tensor.bridges import carries_transform, values_of, wrap
from sparsum._tensor.dispatch import FUNCTIONS
from sparsum._tensor.fill import cast_fill, is_same_fill
from sparsum._tensor.tensor import WRITE_OUT, SparseTensor
from sparsum._torch import version_of


def as_view(tensor: SparseTensor) -> SparseTensor:
    """Mark a fresh result as one that dense torch would have returned as a view, so that writing to it raises."""
    tensor._contents.writable = False
    return tensor


def check_writable(target: SparseTensor, *inputs: Any) -> None:
    if target._contents.pattern.store.traced:
        raise NotImplementedError("a write to a SparseTensor cannot be compiled")
    if not target._contents.writable:
        raise RuntimeError(
            "this SparseTensor is a copy where dense torch gives a view, so the write would not reach the original: "
            "assign to the original in one step (A[i, j] = v), or clone() this tensor first"
        )
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed: clone() it first")
    if needs_gradient(target, *inputs):
        if target.is_leaf and target.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        if target._origin is not None:
            raise RuntimeError(
                "autograd cannot record an in-place operation on a transpose that shares its values: "
                "write to the original, or clone() the transpose first"
            )


def note_write(target: SparseTensor) -> None:
    """Tell autograd of a write to the tensor itself, which, unlike one through an alias, leaves its history valid."""
    torch.autograd.graph.increment_version(target)
    if target._recorded is not None:
        target._recorded = target._contents.values, version_of(target._contents.values)


def _store(target: SparseTensor, result: SparseTensor) -> None:
    contents, values = target._contents, result._contents.values
    pattern = result._pattern.T if target._flipped else result._pattern
    if not is_same_fill(contents.fill, result._contents.fill):
        contents.check_pattern_can_change()
    if is_equal(contents.pattern, pattern):
        is_unrecorded = target._is_detached and not carries_transform(contents.values)
        (contents.values.detach() if is_unrecorded else contents.values).copy_(values)
    else:
        contents.check_pattern_can_change()
        with torch.inference_mode(contents.values.is_inference()):
            contents.pattern, contents.values = pattern, values.clone()
    contents.fill = result._contents.fill
    if (detached := contents.detached) is not None:
        detached.pattern, detached.values, detached.fill = contents.pattern, contents.values.detach(), contents.fill
    note_write(target)


class _Overwrite(Function):
    @staticmethod
    def forward(ctx: Any, target: SparseTensor, result: SparseTensor) -> SparseTensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(target)
        _store(target, result)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


def _changes_values_only(target: SparseTensor, result: SparseTensor) -> bool:
    same = target._pattern.is_same(result._pattern) and str(target.fill_value) == str(result.fill_value)
    return same and target._contents.writable and not needs_gradient(target, result)


def overwrite(target: SparseTensor, result: SparseTensor) -> SparseTensor:
    """Give `target` and its aliases the elements of `result`, which has its shape. Format and dtype stay."""
    if target._pattern.store.traced and _changes_values_only(target, result):
        # The compiler ends a graph with this copy if the graph wrote to `values()`, too late for a graph break.
        target._contents.values.copy_(result._contents.values)
        return target
    check_writable(target, result)
    own = target._contents.values
    if result.format != target.format or result.dtype != own.dtype or result.device != own.device:
        pattern, source = convert(result._pattern, target.format)
        values = gather(values_of(result), source, distinct=True).to(own.device, own.dtype)
        result = wrap(pattern.to(own.device), values, cast_fill(result.fill_value, result.dtype, own.dtype))
    if target._contents.shared and not (
        is_equal(target._pattern, result._pattern) and is_same_fill(target.fill_value, result.fill_value)
    ):
        raise RuntimeError(
            "a new pattern or fill would not reach the processes that share this SparseTensor: "
            "write before share_memory_(), write to its values(), or clone() it"
        )
    if needs_gradient(target, result):
        _Overwrite.apply(target, result)
        target._recorded = target._contents.values, version_of(target._contents.values)
    else:
        _store(target, result)
    return target


def write(target: Tensor, result: Tensor) -> Tensor:
    """Store an operation's result under torch's rules for in-place operations."""
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
        )
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if not isinstance(target, SparseTensor):
        return target.copy_(result.to_dense() if isinstance(result, SparseTensor) else result)
    if not isinstance(result, SparseTensor):
        raise RuntimeError(
            "the result is dense, so it cannot be written to a SparseTensor: use the out-of-place operation, "
            "or keep the dense operand's stored positions with dense.sparse_mask(A)"
        )
    return overwrite(target, result)


def before_write(target: Tensor, *inputs: Any) -> Tensor:
    """`target` as an operand of the operation that will overwrite it: a copy, if a derivative may need it later."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if isinstance(target, SparseTensor):
        check_writable(target, *tensors)
    return target.clone() if is_differentiated(target, *tensors) else target


def in_place(handler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The in-place form of an operation."""

    def handle(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = before_write(target, *args, *kwargs.values())
        return write(target, handler(old, *(old if x is target else x for x in args), **kwargs))

    return handle


def _write_out(out: Any, result: Any) -> Any:
    if not isinstance(out, Tensor):
        return type(result)([_write_out(*pair) for pair in zip(out, result, strict=True)])
    if needs_gradient(out, result):
        raise RuntimeError("functions with out=... arguments don't support automatic differentiation")
    if out.numel() == 0 and not isinstance(out, SparseTensor):
        return write(out.resize_(result.shape), result)
    return write(out, result)


FUNCTIONS[WRITE_OUT] = _write_out
