"""Results for kernels to fill. No tracer or transform is about when they run, so torch's dispatcher is spared."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.arrays import HUGE_PAGES_FROM
from sparsum._torch import empty_on_cpu, reinterpret

# No dtype is wider than 16 bytes.
_SMALL = HUGE_PAGES_FROM // 16


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    if len(shape) == 1 and shape[0] < _SMALL:
        return empty_on_cpu(shape, (1,), dtype)
    if len(shape) == 2 and shape[0] * shape[1] < _SMALL:
        return empty_on_cpu(shape, (shape[1] or 1, 1), dtype)
    return arrays.empty(dtype, *shape)


def allocator(dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    """`empty` for a vector or a matrix, with its decisions made."""
    if shape[0] * (width := shape[1] if len(shape) == 2 else 1) * dtype.itemsize < HUGE_PAGES_FROM:
        return functools.partial(empty_on_cpu, shape, (width or 1, 1)[-len(shape) :], dtype)
    return functools.partial(arrays.empty, dtype, *shape)


def cut_down(array: Tensor, *shape: int) -> Tensor:
    """The start of a small result that was allocated at its most. It keeps no more memory behind it than it uses."""
    capacity = array.numel()
    start = reinterpret(array, shape, (1,) if len(shape) == 1 else (shape[1] or 1, 1))
    return start.clone() if 2 * start.numel() < capacity else start
