"""Allocation and index widths, shared by the back ends."""

import ctypes
import functools
import math
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from sparsum._torch import has_storage

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
HUGE_PAGE = 2 << 20
# From here up, faulting in small pages costs more than the arithmetic that fills them.
HUGE_PAGES_FROM = 4 << 20
CPU = torch.device("cpu")

_POINTERS: dict[torch.dtype, Any] = {
    torch.int32: ctypes.POINTER(ctypes.c_int32),
    torch.int64: ctypes.POINTER(ctypes.c_int64),
}
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def index_dtype_for(*extents: int) -> torch.dtype:
    """The narrowest index type that holds every one of `extents`."""
    return torch.int32 if not extents or max(extents) <= INT32_MAX else torch.int64


@functools.cache
def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def require_memory(
    nbytes: int, device: torch.device, what: str = "the result", remedy: str = "use an operation whose result is sparse"
) -> None:
    """Refuse an allocation that cannot succeed, before the system kills the process for it."""
    if nbytes > _capacity(device):
        raise MemoryError(
            f"{what} needs {nbytes:,} bytes, but {device} has {_capacity(device):,}: "
            f"{remedy}, or work on a part at a time"
        )


def require_dense(shape: tuple[int, ...], itemsize: int, device: torch.device) -> None:
    remedy = "stay on a sparse A's entries by writing t.sparse_mask(A) for each dense t, unexpanded"
    require_memory(math.prod(shape) * itemsize, device, f"a dense result of shape {shape}", remedy)


def empty(dtype: torch.dtype, *shape: int, device: torch.device = CPU) -> Tensor:
    """An uninitialised array, checked against the device's memory and on huge pages where they help."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGES_FROM:
        return torch.empty(*shape or [()], dtype=dtype, device=device)  # Bare numbers are parsed fastest.
    require_memory(nbytes, device, f"an array of shape {shape}")
    array = torch.empty(shape, dtype=dtype, device=device)
    if _MADV_HUGEPAGE is not None and array.is_cpu and has_storage(array) and type(array) is Tensor:
        start = array.data_ptr()
        lead = -start % HUGE_PAGE
        _madvise(start + lead, nbytes - lead, _MADV_HUGEPAGE)
    return array


def zeros(dtype: torch.dtype, *shape: int, device: torch.device = CPU) -> Tensor:
    return empty(dtype, *shape, device=device).zero_()


def copy(array: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy in memory of its own, outside autograd's concern."""
    if array.nbytes < HUGE_PAGES_FROM and dtype in (None, array.dtype):
        return array.clone(memory_format=torch.contiguous_format)
    return empty(dtype or array.dtype, *array.shape, device=array.device).copy_(array)


class _Elements:
    """A Tensor is no sequence to `bisect`."""

    def __init__(self, index: Tensor) -> None:
        self._flat = index.flatten()

    def __getitem__(self, position: int) -> int:
        return int(self._flat[position])


def elements(index: Tensor) -> Any:
    """An index array whose single elements Python reads as fast as it can. It lasts only while `index` does."""
    if index.is_cpu:
        return _POINTERS[index.dtype].from_buffer(ctypes.c_void_p(index.data_ptr()))
    return _Elements(index)


def synchronize(device: torch.device) -> None:
    """Wait for arrays that are about to be cached, since their next reader may be on another stream.

    While a CUDA graph is being captured this raises, as it should: the arrays would be empty until the first replay.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
