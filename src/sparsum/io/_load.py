"""From a file's name to its reader, and from its entries to a tensor."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from sparsum._ops.construct import asarray, coo_tensor
from sparsum._tensor import SparseTensor
from sparsum.io._entries import Entries
from sparsum.io._matrix_market import read_matrix_market
from sparsum.io._table import Array
from sparsum.io._text import reader_for

READERS: dict[str, Callable[[Path], Entries]] = {".mtx": read_matrix_market, ".mm": read_matrix_market}

# CSR costs a pointer a row, so a short file could claim gigabytes. Pointers for this many rows (64 MiB)
# are always affordable, and so are a few for each entry that was really read.
_AFFORDABLE_ROWS = 1 << 24
_AFFORDABLE_ROWS_PER_ENTRY = 16


def load(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    size: Sequence[int] | None = None,
    format: str | None = None,
) -> SparseTensor:
    """Read a Matrix Market file (.mtx or .mm, optionally .gz or .bz2).

    Args:
        path: The file. Its suffix picks the reader.
        dtype: By default float64 for reals and patterns, int64 for integers and complex128 for complex.
        size: A shape to use in place of the file's. It must hold every entry.
        format: "coo", "csr" or "csc". By default CSR, but COO for a vector, and for a matrix of more than
            2**24 rows that has over 16 rows for each entry.

    Raises:
        ValueError: The file is malformed. The message gives the file, the line and the cause.
    """
    if format not in (None, "coo", "csr", "csc"):
        raise ValueError(f"format must be 'coo', 'csr' or 'csc', not {format!r}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    path = Path(path)
    entries = reader_for(path, READERS)(path)
    shape = entries.shape if size is None else _checked_size(path, entries, size)
    if dtype is not None:
        _check_cast(path, entries.values, dtype)
    if format is None:
        affordable = max(_AFFORDABLE_ROWS, _AFFORDABLE_ROWS_PER_ENTRY * len(entries.values))
        format = "csr" if len(shape) == 2 and shape[0] <= affordable else "coo"
    tensor = coo_tensor(
        tuple(map(torch.from_numpy, entries.indices)), torch.from_numpy(entries.values), shape, dtype=dtype
    )
    del entries  # lowers the peak during the conversion
    return asarray(tensor, format=format)


def _checked_size(path: Path, entries: Entries, size: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(map(operator.index, size))
    needed = tuple(int(index.max(initial=-1)) + 1 for index in entries.indices)
    if len(shape) != len(needed) or any(map(operator.lt, shape, needed)):
        raise ValueError(f"{path}: size={shape} cannot hold the entries, which need at least {needed}")
    return shape


def _check_cast(path: Path, values: Array, dtype: torch.dtype) -> None:
    """Allow rounding, but not a cast that drops an imaginary part or a fraction, or that wraps around."""
    if dtype.is_complex or dtype == torch.bool:
        return
    if np.iscomplexobj(values):
        raise ValueError(f"{path}: the values are complex, and {dtype} cannot hold them")
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        lost = (values < limits.min) | (values >= limits.max + 1) | (values != values.round())
        if lost.any():
            raise ValueError(f"{path}: {dtype} cannot hold the value {values[lost.argmax()]}")
