"""Tensors that share their contents. Nothing outside this package reads or sets who shares with whom."""

import torch
from torch import Tensor

from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor.bridges import carries_transform, values_of, wrap
from sparsum._tensor.tensor import Contents, SparseTensor
from sparsum._torch import any_requires_grad, on_the_wrapper


def parts_of(tensor: SparseTensor) -> tuple[Contents, bool]:
    """What it shares with its aliases, and whether it sees that transposed."""
    return tensor._contents, tensor._flipped


from_parts = SparseTensor._holding


def alias_of(tensor: SparseTensor) -> SparseTensor:
    """Another object for the same contents, with no history."""
    alias = from_parts(tensor._contents, tensor._flipped)
    alias._is_detached = True
    return alias


def detached(tensor: SparseTensor) -> SparseTensor:
    if carries_transform(tensor._contents.values):
        contents = tensor._contents.without_transform()
        return outside_transforms(lambda: from_parts(contents, tensor._flipped))
    return alias_of(tensor)


def linked(alias: SparseTensor, tensor: SparseTensor) -> SparseTensor:
    """`alias`, whose history now leads to `tensor`, and goes stale when that one's does."""
    alias._is_detached = tensor._is_detached
    alias._origin = tensor if tensor._origin is None else tensor._origin
    if any_requires_grad(alias):
        alias._recorded = tensor._recorded or (tensor._contents.values, None)
    return alias


def unlink(tensor: SparseTensor) -> None:
    tensor._recorded = tensor._origin = None


def transposed(tensor: SparseTensor) -> SparseTensor:
    """The transpose of a CSR or CSC matrix."""
    alias = wrap(tensor._pattern.T, values_of(tensor), tensor._contents.fill)
    alias._contents, alias._flipped = tensor._contents, not tensor._flipped
    return linked(alias, tensor)


def own_object(values: Tensor) -> Tensor:
    """The same memory under another object, so that the user's `resize_` or `set_` cannot reach the kernels."""
    return values.view_as(values) if values.requires_grad or carries_transform(values) else values.detach()


def shared_values(tensor: SparseTensor) -> Tensor:
    """The values for a user. As with a dense view, writing a function of `k` to them gives `k` its gradient."""
    values = values_of(tensor)
    if values is not tensor._contents.values:
        return values
    if tensor._is_detached or tensor._contents.pattern.store.traced or not torch.is_grad_enabled():
        return own_object(values)
    return values.view_as(values)


def is_transposed(tensor: SparseTensor) -> bool:
    return tensor._flipped


def is_writable(tensor: SparseTensor) -> bool:
    return tensor._contents.writable


def become_alias(tensor: SparseTensor, of: SparseTensor) -> None:
    tensor._contents.check_pattern_can_change()
    with on_the_wrapper():
        tensor.data = of
    tensor._contents, tensor._flipped = of._contents, of._flipped
    unlink(tensor)


def lend(tensor: SparseTensor) -> None:
    """Its values belong to a layer, which a new pattern or fill would not reach."""
    tensor._contents.lent = True


def share_with_processes(tensor: SparseTensor) -> None:
    """Only the values are shared. A pattern never changes, so each process keeps a copy."""
    values = tensor._contents.values.share_memory_()
    tensor._contents.shared = values.is_cpu  # On other devices, as in torch, this does nothing.
