"""DistributedDataParallel sees only a layer's values. These checks catch what it would otherwise get wrong silently."""

import zlib

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sparsum._pattern import Pattern


def fingerprint(pattern: Pattern) -> Tensor:
    """The bits of a checksum of the entries' positions, in stored order."""
    keys = pattern.keys().to("cpu", torch.int64, copy=True) if pattern.device.type != "meta" else None
    checksum = 0 if keys is None else zlib.crc32(keys.numpy().data)
    return torch.tensor([bit == "1" for bit in f"{checksum:032b}"], device=pattern.device)


def check_same_pattern(own: Tensor, broadcast: Tensor) -> None:
    """Compare with the first rank's fingerprint, without waiting for the device or breaking a compiled graph."""
    torch._assert_async(
        ((broadcast > 0.5) == own).all(),
        "this SparseLinear has another pattern than on rank 0: give every rank the same pattern, from one seed",
    )


def check_buckets() -> bool:
    """Whether a DDP wrapper is running, having checked that its buckets still fit the parameters."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    for bucket in wrapper.reducer._get_zeros_like_grad_buckets() if wrapper else ():
        try:
            bucket.gradients()  # Views of the old lengths, in the new shapes.
        except RuntimeError:
            raise RuntimeError(
                "a SparseLinear's entry count changed after DistributedDataParallel wrapped it: wrap the model again"
            ) from None
    return wrapper is not None
