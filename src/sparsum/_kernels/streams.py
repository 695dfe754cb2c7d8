"""A GPU reads arrays after the call that named them has returned, and a cache may drop them at any time."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.backend import Analysis
from sparsum._torch import stream_handle

# What CUDA graphs have captured from each owner's cache. A replay reads the same addresses, however much later.
_captured: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def arrays_in(value: Any) -> Iterator[Tensor]:
    """The arrays in nested tuples and lists of arrays and patterns."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from arrays_in(part)
    elif isinstance(value, Analysis):
        yield from arrays_in(value.rows)
    elif hasattr(value, "store"):
        yield from value.store.arrays


def keep_for_gpu(owner: Any, value: Any) -> None:
    """Keep a cached `value` for the current stream's work, or for as long as `owner` if a graph is capturing that."""
    if torch.cuda.is_current_stream_capturing():
        _captured.setdefault(owner, {})[id(value)] = value
        return
    for array in arrays_in(value):
        if array.is_cuda:
            array.record_stream(torch.cuda.current_stream(array.device))


def on_this_stream(fits: Callable[..., bool], device: torch.device) -> Callable[..., bool]:
    """A bound kernel's guard, narrowed on a GPU to the stream for which its arrays were kept."""
    if device.type != "cuda":
        return fits
    index, is_capturing = device.index, torch.cuda.is_current_stream_capturing
    stream = stream_handle(index)
    # The default stream, whose handle is 0, cannot be captured.
    return lambda *operands: fits(*operands) and stream_handle(index) == stream and not (stream and is_capturing())
