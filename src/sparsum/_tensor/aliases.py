"""Tensors that share their contents. Nothing outside this package reads or sets who shares with whom."""

import torch
from torch import Tensor

from sparsum._autograd.primitive import is_differentiated
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor.bridges import carries_transform, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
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
    tensor._recorded = tensor._origin = tensor._bridge = None


def transposed(tensor: SparseTensor) -> SparseTensor:
    """The transpose of a CSR or CSC matrix."""
    if not is_differentiated(tensor, tensor._contents.values) and tensor._origin is None:
        return linked(from_parts(tensor._contents, not tensor._flipped), tensor)
    alias = wrap(tensor._pattern.T, values_of(tensor), tensor._contents.fill)
    alias._contents, alias._flipped = tensor._contents, not tensor._flipped
    return linked(alias, tensor)


def own_object(values: Tensor) -> Tensor:
    """The same memory under another object, so that the user's `resize_` or `set_` cannot reach the kernels."""
    return values.view_as(values) if values.requires_grad or carries_transform(values) else values.detach()


def exposed(tensor: SparseTensor, values: Tensor) -> Tensor:
    """The values of a copy refuse writes as the copy does. A compiled graph's are checked when it writes back."""
    contents = tensor._contents
    return values if contents.writable or contents.pattern.store.traced else as_dense_view(values)


def shared_values(tensor: SparseTensor) -> Tensor:
    """The values for a user. As with a dense view, writing a function of `k` to them gives `k` its gradient."""
    contents, values = tensor._contents, values_of(tensor)
    if values is contents.values:
        is_cut_off = tensor._is_detached or contents.pattern.store.traced or not torch.is_grad_enabled()
        values = own_object(values) if is_cut_off else values[...]
    return values if contents.writable else exposed(tensor, values)


def is_transposed(tensor: SparseTensor) -> bool:
    return tensor._flipped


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
