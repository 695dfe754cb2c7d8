"""Finding single positions, at a cost in proportion to their number and not to the entries."""

import bisect
import ctypes
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import backend_for
from sparsum._pattern.pattern import Pattern, Shape, is_mostly_empty

_POINTERS: dict[torch.dtype, Any] = {
    torch.int32: ctypes.POINTER(ctypes.c_int32),
    torch.int64: ctypes.POINTER(ctypes.c_int64),
}


def readable(array: Tensor) -> Any:
    """An index array whose single elements Python reads as fast as it can. It lasts only while `array` does."""
    if array.is_cpu:
        return _POINTERS[array.dtype].from_buffer(ctypes.c_void_p(array.data_ptr()))
    return array.flatten()


def find_entry(pattern: Pattern, position: tuple[int, ...]) -> int | None:
    """The entry at a position that is in range, by bisection."""
    if pattern.format == "coo":
        coords, low, high = readable(pattern.arrays[0]), 0, pattern.nnz
        for dim, index in enumerate(position):
            row = dim * pattern.nnz
            low = bisect.bisect_left(coords, index, row + low, row + high) - row
            high = bisect.bisect_right(coords, index, row + low, row + high) - row
        return low if low < high else None
    (ptr, idx), (line, index) = map(readable, pattern.arrays), position[:: -1 if pattern.format == "csc" else 1]
    entry = bisect.bisect_left(idx, index, int(ptr[line]), stop := int(ptr[line + 1]))
    return entry if entry < stop and idx[entry] == index else None


def has_lines(pattern: Pattern) -> bool:
    """Whether it is a matrix that has pointers to its major lines, or can afford them."""
    if pattern.format != "coo":
        return True
    return len(pattern.shape) == 2 and not is_mostly_empty(pattern.shape[0], pattern.nnz)


def find_entries(pattern: Pattern, rows: Tensor, columns: Tensor) -> Tensor:
    """The entry, or -1, at each position that two int64 vectors name in a matrix that has lines."""
    ptr, idx, _ = pattern.compressed(pattern.major)
    lines, indices = (columns, rows) if pattern.major else (rows, columns)
    return backend_for(ptr, rows.shape[0]).find_entries(ptr, idx, lines, indices)


def diagonal_length(shape: Shape, offset: int) -> int:
    """Negative where the diagonal lies outside the matrix."""
    return min(shape[0] + min(offset, 0), shape[1] - max(offset, 0))


def find_diagonal(pattern: Pattern, offset: int, length: int) -> Tensor:
    """The entry, or -1, at each position on a diagonal of a matrix that has lines."""
    ptr, idx, _ = pattern.compressed(pattern.major)
    return backend_for(ptr, length).find_diagonal(ptr, idx, -offset if pattern.major else offset, length)
