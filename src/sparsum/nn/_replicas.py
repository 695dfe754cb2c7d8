"""DistributedDataParallel sees only a layer's values. These checks catch what it would otherwise get wrong silently."""

import weakref
import zlib

import torch
from torch import Tensor
from torch.nn import Module

from sparsum._pattern import Pattern
from sparsum._torch import active_ddp, assert_on_device, ddp_buckets

# The wrapper under which each layer last got the first rank's fingerprint by a broadcast of its own.
_broadcast_under: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()


def checksum(pattern: Pattern) -> int:
    """The entry count, above 32 bits that follow from the entries' positions in stored order."""
    keys = pattern.keys().to("cpu", torch.int64, copy=True) if pattern.device.type != "meta" else None
    return pattern.nnz << 32 | (0 if keys is None else zlib.crc32(keys.numpy().data))


def fingerprint(checksum: int, device: torch.device) -> Tensor:
    return torch.tensor([bool(checksum >> bit & 1) for bit in range(32)], device=device)


def broadcast_if_ddp_does_not(layer: Module, fingerprint: Tensor) -> None:
    """With broadcast_buffers=False, fetch the first rank's fingerprint once for each wrapper and each new weight."""
    wrapper = active_ddp()
    if wrapper is None or wrapper.broadcast_buffers:
        return
    # Without gradients, one rank may be evaluating alone.
    if not torch.is_grad_enabled() or _broadcast_under.get(layer) == weakref.ref(wrapper):
        return
    if wrapper.find_unused_parameters:
        raise RuntimeError(
            "a SparseLinear that some ranks may skip can compare its pattern only through a buffer: "
            "with find_unused_parameters=True, let DistributedDataParallel broadcast buffers"
        )
    torch.distributed.broadcast(fingerprint, group=wrapper.process_group, group_src=0)
    _broadcast_under[layer] = weakref.ref(wrapper)


def forget_broadcast(layer: Module) -> None:
    _broadcast_under.pop(layer, None)


def check_same_pattern(own: Tensor, broadcast: Tensor) -> None:
    """Compare with the first rank's fingerprint, without waiting for the device or breaking a compiled graph."""
    assert_on_device(
        ((broadcast > 0.5) == own).all(),
        "this SparseLinear has another pattern than on rank 0, or than the layer that it averages: give every rank "
        "the same pattern, from one seed, and make a new AveragedModel after a pattern changes",
    )


def check_buckets() -> bool:
    """Whether a DDP wrapper is running, having checked that its buckets still fit the parameters."""
    wrapper = active_ddp()
    for bucket in ddp_buckets(wrapper.reducer) if wrapper else ():
        try:
            bucket.gradients()  # Views of the old lengths, in the new shapes.
        except RuntimeError:
            raise RuntimeError(
                "a SparseLinear's entry count changed after DistributedDataParallel wrapped it: wrap the model again"
            ) from None
    return wrapper is not None
