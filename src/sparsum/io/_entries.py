"""What every reader returns, and every writer of text takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsum._ops.create.export import SCIPY_DTYPES
from sparsum._tensor import SparseTensor
from sparsum._text.numbers import Array

# Entries handled at a time where each needs temporary memory: a few megabytes of text.
CHUNK = 1 << 17


# Files hold these in single precision, beside the dtype's name.
HALF_DTYPES = {str(dtype): dtype for dtype in SCIPY_DTYPES}


class Entries(NamedTuple):
    """Zero-based entries inside `shape`, in any order. Duplicates stand for their sum."""

    indices: tuple[Array, ...]
    values: Array
    shape: tuple[int, ...]

    def take(self, which: Array | slice) -> "Entries":
        return Entries(tuple(index[which] for index in self.indices), self.values[which], self.shape)

    def chunks(self) -> Iterator["Entries"]:
        return (self.take(slice(start, start + CHUNK)) for start in range(0, len(self.values), CHUNK))


class Share(NamedTuple):
    """Part `number` of `total`, where several processes read one file."""

    number: int = 0
    total: int = 1

    def of(self, length: int) -> range:
        return range(length * self.number // self.total, length * (self.number + 1) // self.total)


WHOLE = Share()


def expand(ptr: Array) -> Array:
    """The row of each entry, from row pointers."""
    return np.repeat(np.arange(len(ptr) - 1, dtype=ptr.dtype if len(ptr) < 2**31 else np.int64), np.diff(ptr))


def stored_arrays(tensor: SparseTensor) -> tuple[list[Array], Array]:
    """The index arrays and the values, not to be written to. Half floats come as single ones."""
    values = tensor._stored.detach()
    values = values.to("cpu", SCIPY_DTYPES.get(values.dtype, values.dtype))
    # Unlike numpy(), DLPack leaves the tensor's storage resizable.
    shared = np.from_dlpack(values.resolve_conj().resolve_neg())
    return [np.from_dlpack(array.cpu()) for array in tensor._pattern.arrays], shared


def entries_of(tensor: SparseTensor) -> Entries:
    """A tensor's entries in stored order. They may share its memory."""
    index, values = stored_arrays(tensor)
    indices = tuple(index[0]) if tensor.format == "coo" else (expand(index[0]), index[1])
    return Entries(indices[::-1] if tensor.format == "csc" else indices, values, tensor._pattern.shape)


def widened(values: Array) -> Array:
    """Values as text holds them: int64, float64 or complex128. A float32's short spelling is another float64."""
    if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
        raise ValueError(f"integers in text must fit in int64, and {values.max()} does not: save as .npz")
    return values.astype({"f": np.float64, "c": np.complex128}.get(values.dtype.kind, np.int64), copy=False)
