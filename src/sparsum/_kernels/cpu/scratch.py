"""Temporary arrays that reuse their memory: fresh pages can cost more than the kernel that fills them."""

import threading

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty

# The most that a thread keeps between calls. Larger requests get fresh memory.
MOST_KEPT_BYTES = 64 << 20
CACHE_LINE = 64

_local = threading.local()


def scratch(size: int, *dtypes: torch.dtype) -> list[Tensor]:
    """A vector of at least `size` elements in each dtype, valid until this thread asks again."""
    spans = [-(-size * dtype.itemsize // CACHE_LINE) * CACHE_LINE for dtype in dtypes]
    if sum(spans) > MOST_KEPT_BYTES:
        return [empty(dtype, size) for dtype in dtypes]
    if not hasattr(_local, "memory"):
        _local.memory = empty(torch.uint8, MOST_KEPT_BYTES)  # Pages cost nothing until they are touched.
        _local.typed = {}
    if len(dtypes) == 1:  # The whole block, whose view is kept: slicing would cost more than a tiny kernel.
        return _local.typed.get(dtypes) or _local.typed.setdefault(dtypes, [_local.memory.view(*dtypes)])  # type: ignore[no-any-return]
    parts = _local.memory[: sum(spans)].split_with_sizes(spans)
    return [part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)]
