"""From a file or a table to a tensor, whatever the format."""

import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparsum._ops.common.checks import checked_shape
from sparsum._tensor import SparseTensor
from sparsum.io._build import build
from sparsum.io._entries import Entries
from sparsum.io._format import Contents, Format, Request
from sparsum.io._formats import format_to_read
from sparsum.io._mirror import with_both_directions
from sparsum.io._row_choice import chosen_rows, labels_of_rows, take_rows
from sparsum.io._table.typed import in_memory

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
    ids: Sequence[int | str] | None = None,
    value: int | str | bool | None = None,
    header: bool | None = None,
    symmetric: bool | None = None,
    reduce: str = "sum",
    rows: Any = None,
) -> SparseTensor:
    """Read a matrix, a tensor, or a table with a row for each entry and integers for ids.

    A column is given by its position, from 0, or by its name. An option left at None is what the file plainly says.

    Args:
        path: The file, whose suffix picks the reader, or a 10x folder. Text formats take a further .gz or .bz2.
        dtype: For text, by default float64 for reals and patterns, int64 for integers and complex128 for complex.
            Other files keep their own.
        size: A shape to use in place of the file's. It must hold every entry.
        format: "coo", "csr" or "csc". By default the file's own, or else CSR. It is COO for other ranks, and for a
            matrix of more than 2**24 rows that has over 16 rows for each entry.
        ids: A table's columns of ids, one for each axis.
        value: A table's column of values, or False for ones. Or a networkx attribute, an .h5ad's layer or a .mat's
            variable.
        header: Whether a table's first row is a header, and not an entry.
        symmetric: Whether each entry also stands for its mirror image.
        reduce: How values at one position combine: "sum", "mean", "amax" or "amin".
        rows: The rows to keep: a slice, indices or a mask. From .h5ad and .h5, only those are read.

    Raises:
        ValueError: The file is malformed or ambiguous. The message gives the file, the line and the cause.
    """
    request = Request(Path(path), dtype, size, format, ids, value, header, symmetric, reduce, rows)
    return read(format_to_read(request.path, named=False), request)[0]


def load_labelled(
    path: Any,
    *,
    ids: Sequence[int | str] | None = None,
    value: int | str | bool | None = None,
    shared: Sequence[int] | None = None,
    header: bool | None = None,
    dtype: torch.dtype | None = None,
    format: str | None = None,
    symmetric: bool | None = None,
    reduce: str = "sum",
    rows: Any = None,
) -> tuple[SparseTensor, tuple[list[str], ...]]:
    """Read a table with a row for each entry and names for ids, or a matrix of cells and genes.

    Args:
        path: A text file, .parquet, .h5ad, 10x's .h5 or folder, or a pandas, Polars or Arrow table.
        ids: The columns of names, one for each axis. By default two, or three for (head, relation, tail).
        value: As in `load`.
        shared: The axes that share one list of names, or () for none. By default the first and the last,
            unless the file calls them users and items, or bipartite.
        header: As in `load`.
        dtype: As in `load`.
        format: As in `load`.
        symmetric: As in `load`.
        reduce: As in `load`.
        rows: As in `load`, or the rows' names.

    Returns:
        The tensor, and each axis's names: `labels[axis][index]`. A table's are in order of first appearance.

    Raises:
        ValueError: The file is malformed or ambiguous. The message gives the file, the line and the cause.
    """
    if isinstance(path, str | os.PathLike):
        name = Path(path)
        file_format = format_to_read(name, named=True)
    else:
        name, file_format = Path(type(path).__name__), in_memory(path)
    return read(
        file_format, Request(name, dtype, None, format, ids, value, header, symmetric, reduce, rows, shared, True)
    )


def read(file_format: Format, request: Request) -> tuple[SparseTensor, tuple[list[str], ...]]:
    """This process's block of the tensor, and the labels."""
    for option in ("ids", "value", "header", "shared"):
        if getattr(request, option) is not None and option not in file_format.options:
            raise ValueError(f"{request.path}: {option}= means nothing for {file_format.name}: leave it out")
    readers = request.readers
    takes_rows = file_format.reads_rows and request.size is None and not request.symmetric
    # Each step rebinds `contents.entries`, which frees the arrays before.
    contents = file_format.read(request if takes_rows else replace(request, rows=None))
    if request.size is not None:
        contents.entries = readers.step(lambda: _resized(request, contents.entries))
    if contents.is_undirected if request.symmetric is None else request.symmetric:
        contents.entries = with_both_directions(request, contents)
    if request.rows is not None and not takes_rows:
        rows = readers.step(lambda: chosen_rows(request, contents.entries.shape, contents.labels))
        contents.entries, contents.labels = take_rows(contents.entries, rows), labels_of_rows(contents.labels, rows)
    contents.entries = readers.block(contents.entries)
    return readers.step(lambda: _as_tensor(request, contents)), contents.labels


def _resized(request: Request, entries: Entries) -> Entries:
    shape = checked_shape(request.size or ())
    needed = tuple(int(index.max(initial=-1)) + 1 for index in entries.indices)
    if len(shape) != len(needed) or any(map(operator.lt, shape, needed)):
        raise ValueError(f"{request.path}: size={shape} cannot hold the entries, which need at least {needed}")
    return entries._replace(shape=shape)


def _as_tensor(request: Request, contents: Contents) -> SparseTensor:
    entries = contents.entries = contents.entries._replace(values=request.cast(contents.entries.values))
    affordable = max(_AFFORDABLE_ROWS, _AFFORDABLE_ROWS_PER_ENTRY * len(entries.values))
    usual = "csr" if len(entries.shape) == 2 and entries.shape[0] <= affordable else "coo"
    asked = "coo" if request.any_rank and len(entries.shape) != 2 else request.format
    try:
        return build(entries, asked or contents.format or usual, request.dtype or contents.dtype, request.reduce)
    except ValueError as error:
        raise ValueError(f"{request.path}: {error}") from None
