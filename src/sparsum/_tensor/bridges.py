"""The two bridges, tensor -> values and values -> tensor. Every operation is plain autograd between them."""

import weakref
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function, forward_ad
from torch.autograd.graph import GradientEdge

from sparsum._autograd.moves import gather, sample
from sparsum._autograd.primitive import operator, without_preamble
from sparsum._pattern import Pattern
from sparsum._pattern.combine import locate
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor.fill import zero_of
from sparsum._tensor.tensor import Contents, SparseTensor
from sparsum._torch import any_requires_grad, dual_level_is_open, eager_only, is_wrapped, transforms_active, version_of


class _Values(Function):
    @staticmethod
    def forward(ctx: Any, tensor: SparseTensor) -> Tensor:
        ctx.pattern, tensor._bridge = tensor._pattern, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        return tensor._contents.values.detach()

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor | None) -> SparseTensor | None:
        # The engine would adopt the wrapper as `.grad` without seeing that its values are shared.
        return None if gradient is None else wrap(ctx.pattern, gradient.clone(memory_format=torch.contiguous_format))


class _Tensor(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern, fill: complex) -> SparseTensor:
        ctx.pattern = pattern
        ctx.set_materialize_grads(False)
        return SparseTensor._holding(Contents(pattern, values.detach(), fill))

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        pattern = ctx.pattern
        if (
            isinstance(gradient, SparseTensor)
            and pattern.store.traced
            and not pattern.is_same(own := gradient._pattern)
        ):
            # The gradient of a compiled graph's output: its pattern is known only when the graph runs.
            structures = own.format, own.taken_apart(), pattern.format, pattern.taken_apart()
            return _REALIGN(gradient._contents.values, pattern.shape, *structures), None, None
        return None if gradient is None else values_at(gradient, pattern), None, None


_take_values, _holding = without_preamble(_Values), SparseTensor._holding


def _realign(
    values: Tensor, shape: list[int], format: str, arrays: list[Tensor], new_format: str, new_arrays: list[Tensor]
) -> Tensor:
    own, wanted = Pattern.rejoined(format, shape, *arrays), Pattern.rejoined(new_format, shape, *new_arrays)
    return values_at(wrap(own, values), wanted).clone()


_REALIGN = operator(
    "realign(Tensor values, SymInt[] shape, str format, Tensor[] arrays, str to_format, Tensor[] to_arrays) -> Tensor",
    _realign,
    lambda values, *structures: values.new_empty(structures[-1][-1].shape[-1]),
)


def carries_transform(values: Tensor) -> bool:
    """Whether torch.func or forward-mode AD rides on these values. Detaching them would drop it."""
    if is_wrapped(values):
        return True
    return dual_level_is_open() and forward_ad.unpack_dual(values).tangent is not None


def wrap(pattern: Pattern, values: Tensor, fill: complex | None = None) -> SparseTensor:
    """The tensor with these values, which it shares. `fill` is exact in their dtype, and zero by default."""
    if fill is None:
        fill = zero_of(values.dtype)
    if transforms_active() or dual_level_is_open():
        if carries_transform(values):
            return outside_transforms(lambda: _holding(Contents(pattern, values, fill)))
        return outside_transforms(lambda: _wrap(pattern, values, fill))
    return _wrap(pattern, values, fill) if values.requires_grad else _holding(Contents(pattern, values, fill))


def _wrap(pattern: Pattern, values: Tensor, fill: complex) -> SparseTensor:
    if not (values.requires_grad and is_grad_enabled()):
        return _holding(Contents(pattern, values.detach() if values.requires_grad else values, fill))
    tensor: SparseTensor = _Tensor.apply(values, pattern, fill)
    # A leaf's values may be stepped by an optimiser: the history above them is the identity, and stays true.
    tensor._recorded = tensor._contents.values, None if values.is_leaf else version_of(values)
    return tensor


def values_of(tensor: SparseTensor) -> Tensor:
    """The stored values, connected to autograd. They may be the tensor's own object: never write to them."""
    values = tensor._contents.values
    if not (any_requires_grad(tensor) and is_grad_enabled()):
        if tensor._origin is not None and is_grad_enabled() and tensor._origin._recorded is not None:
            return values_of(tensor._origin)  # A later write gave the shared values a history.
        if tensor._is_detached and values.requires_grad and not carries_transform(values):
            return values.detach()
        return values
    if tensor._recorded is not None:
        recorded, version = tensor._recorded
        if recorded is not values or version not in (None, version_of(values)):
            raise RuntimeError(
                "this SparseTensor was modified by an inplace operation on an alias (values(), detach(), .data or a "
                "transpose), so its gradient would be wrong: write to the tensor itself, or clone() the alias first"
            )
    if transforms_active():
        return outside_transforms(lambda: _Values.apply(tensor))  # type: ignore[no-any-return]
    return _take_values(tensor)  # type: ignore[no-any-return]


def unpacked(tensor: SparseTensor) -> tuple[Pattern, Tensor, complex]:
    """Its pattern, `values_of` it and its fill, at the cost of one of them."""
    contents = tensor._contents
    if tensor._origin is None and not (tensor._flipped or tensor._is_detached or any_requires_grad(tensor)):
        return contents.pattern, contents.values, contents.fill
    return tensor._pattern, values_of(tensor), contents.fill


def gradient_edge(tensor: SparseTensor) -> GradientEdge:
    """Where autograd gathers the gradient of a tensor that requires one."""
    node = tensor._bridge() if tensor._bridge and tensor._recorded is None else None
    if node is None or not node.next_functions:
        with torch.enable_grad():
            values = values_of(tensor)  # In torch 2.11, a Function's node dies with its output.
        node = values.grad_fn
    return GradientEdge(*node.next_functions[0])  # type: ignore[union-attr]


def values_at(tensor: Tensor, pattern: Pattern) -> Tensor:
    """The elements at a pattern's entries of any tensor, sparse or dense, that broadcasts to its shape."""
    if isinstance(tensor, SparseTensor):
        own = tensor._pattern
        return gather(
            values_of(tensor), locate(pattern, own), distinct=own.shape == pattern.shape, fill=tensor.fill_value
        )
    if tensor.layout != torch.strided:
        return values_at(SparseTensor(tensor), pattern)
    return sample(tensor, pattern)
