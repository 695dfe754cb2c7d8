"""Temporary arrays that reuse their memory: fresh pages can cost more than the kernel that fills them."""

import ctypes
import threading
from array import array
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty

# The most that a thread keeps between calls. Requests beyond it get fresh memory.
MOST_KEPT_BYTES = 64 << 20
CACHE_LINE = 64

_local = threading.local()


class Span(tuple[int, torch.dtype, Any]):
    """An array that only kernels see: its address, its dtype, and what keeps its memory. It is cheap to make."""

    __slots__ = ()
    address = property(itemgetter(0))
    dtype = property(itemgetter(1))

    def as_tensor(self, size: int) -> Tensor:
        address, dtype, owner = self
        start = address - owner.data_ptr()
        return owner[start : start + size * dtype.itemsize].view(dtype)  # type: ignore[no-any-return]


class Words:
    """A few int64 numbers for a kernel to read or write."""

    __slots__ = ("numbers",)
    dtype = torch.int64

    def __init__(self, numbers: Iterable[int]) -> None:
        self.numbers = array("q", numbers)

    def data_ptr(self) -> int:
        return self.numbers.buffer_info()[0]


class Scratch:
    """Hands out arrays, which are valid until this thread makes another Scratch."""

    __slots__ = ("_end", "_memory", "_next")

    def __init__(self) -> None:
        if not hasattr(_local, "memory"):
            with torch.inference_mode(False):
                _local.memory = empty(torch.uint8, MOST_KEPT_BYTES)  # Pages cost nothing until they are touched.
        self._memory = _local.memory
        self._next = self._memory.data_ptr()
        self._end = self._next + MOST_KEPT_BYTES

    def empty(self, dtype: torch.dtype, size: int) -> Span:
        address, nbytes = self._next, size * dtype.itemsize
        if address + nbytes > self._end:
            fresh = empty(torch.uint8, nbytes)
            return Span((fresh.data_ptr(), dtype, fresh))
        self._next += nbytes + -nbytes % CACHE_LINE
        return Span((address, dtype, self._memory))

    def zeros(self, dtype: torch.dtype, size: int) -> Span:
        span = self.empty(dtype, size)
        ctypes.memset(span.address, 0, size * dtype.itemsize)
        return span
