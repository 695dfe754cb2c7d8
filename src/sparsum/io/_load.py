"""From a file's name to its reader, and from its entries to a tensor."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from sparsum._ops.common.checks import checked_shape
from sparsum._tensor import SparseTensor
from sparsum._text.lines import reader_for
from sparsum.io._build import build, cast
from sparsum.io._edge_list import read_edge_list, read_frostt
from sparsum.io._entries import Entries
from sparsum.io._matrix_market import read_matrix_market
from sparsum.io._npz import SavedEntries, read_npz

READERS: dict[str, Callable[..., Entries]] = {
    ".mtx": read_matrix_market,
    ".mm": read_matrix_market,
    ".npz": read_npz,
    ".tns": read_frostt,
    ".txt": read_edge_list,
    ".csv": read_edge_list,
    ".tsv": read_edge_list,
}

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
    """Read Matrix Market (.mtx, .mm), SciPy's .npz, FROSTT's .tns or an edge list (.txt, .csv, .tsv).

    Args:
        path: The file. Its suffix picks the reader. Text formats take a further .gz or .bz2.
        dtype: By default float64 for reals and patterns, int64 for integers and complex128 for complex.
            An .npz keeps its dtype, and its format.
        size: A shape to use in place of the file's. It must hold every entry.
        format: "coo", "csr" or "csc". By default CSR, but COO for a vector, and for a matrix of more than
            2**24 rows that has over 16 rows for each entry.

    Raises:
        ValueError: The file is malformed. The message gives the file, the line and the cause.
    """
    check_options(dtype, format)
    path = Path(path)
    reader = reader_for(path, READERS)
    if reader is not read_npz:  # Text is cast a block at a time, so that it is never all held in double precision.
        reader = partial(reader, cast=partial(cast, path, dtype=dtype))
    return to_tensor(path, reader(path), dtype, format, size)


def check_options(dtype: torch.dtype | None, format: str | None) -> None:
    if format not in (None, "coo", "csr", "csc"):
        raise ValueError(f"format must be 'coo', 'csr' or 'csc', not {format!r}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")


def to_tensor(
    path: Path, entries: Entries, dtype: torch.dtype | None, format: str | None, size: Sequence[int] | None = None
) -> SparseTensor:
    shape = entries.shape if size is None else _checked_size(path, entries, size)
    if isinstance(entries, SavedEntries):
        format, dtype = format or entries.format, dtype or entries.dtype
    if format is None:
        affordable = max(_AFFORDABLE_ROWS, _AFFORDABLE_ROWS_PER_ENTRY * len(entries.values))
        format = "csr" if len(shape) == 2 and shape[0] <= affordable else "coo"
    # Rebinding frees the wide values before the tensor is built.
    entries = Entries(entries.indices, cast(path, entries.values, dtype), shape)
    try:
        return build(entries, format, dtype)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _checked_size(path: Path, entries: Entries, size: Sequence[int]) -> tuple[int, ...]:
    shape = checked_shape(size)
    needed = tuple(int(index.max(initial=-1)) + 1 for index in entries.indices)
    if len(shape) != len(needed) or any(map(operator.lt, shape, needed)):
        raise ValueError(f"{path}: size={shape} cannot hold the entries, which need at least {needed}")
    return shape
