"""What DataLoader and other processes need: batches, shared memory, pinned memory and streams."""

from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.streams import arrays_in
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.aliases import share_with_processes
from sparsum._torch import collators


def collate(batch: list[Tensor], *, collate_fn_map: Any = None) -> Tensor:
    """In a worker, torch's own would allocate the whole dense batch in shared memory."""
    return torch.stack(batch)


collators[SparseTensor] = collate


@implements(Tensor.share_memory_)
def share_memory_(tensor: SparseTensor) -> SparseTensor:
    share_with_processes(tensor)
    return tensor


@implements(Tensor.pin_memory)
def pin_memory(tensor: SparseTensor) -> SparseTensor:
    if tensor.is_pinned():
        return tensor
    pattern = tensor._pattern
    pinned = Pattern(pattern.format, pattern.shape, *(array.pin_memory() for array in pattern.arrays))
    return wrap(pinned, values_of(tensor).pin_memory(), tensor.fill_value)


@implements(Tensor.record_stream)
def record_stream(tensor: SparseTensor, s: Any) -> None:
    pattern = tensor._pattern
    for array in arrays_in([tensor._stored, pattern, *pattern.store.cache.values()]):
        if array.device == pattern.device:
            array.record_stream(s)


implements(Tensor.is_shared)(lambda tensor: tensor._stored.is_shared())
implements(Tensor.is_pinned)(lambda tensor: tensor._stored.is_pinned())
