"""Tables whose ids are names: graphs, user-item tables and triples."""

import operator
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from sparsum._tensor import SparseTensor
from sparsum._text.lines import Text, excerpt, open_text
from sparsum._text.numbers import Column
from sparsum.io._build import cast
from sparsum.io._columns import is_word, role
from sparsum.io._edge_list import batches, finish_values, parse_values
from sparsum.io._entries import Entries
from sparsum.io._layout import Head, check_shape, choose_columns, read_head
from sparsum.io._load import check_options, to_tensor
from sparsum.io._rows import Row, numbered_lines, split_lines


def load_labelled(
    path: str | os.PathLike[str],
    *,
    ids: Sequence[int | str] | None = None,
    value: int | str | bool | None = None,
    shared: Sequence[int] | None = None,
    header: bool | None = None,
    dtype: torch.dtype | None = None,
    format: str | None = None,
) -> tuple[SparseTensor, tuple[list[str], ...]]:
    """Read a table with a row for each entry and names for ids, optionally .gz or .bz2.

    A column is given by its position, from 0, or by its name in the header. An option left at None is
    worked out from the first rows.

    Args:
        path: The file. Tabs, semicolons, commas or spaces separate its fields.
        ids: The columns of names, one for each axis. By default two, or three for (head, relation, tail).
        value: The column of values, or False for ones.
        shared: The axes that share one list of names, or () for none. By default the first and the last,
            unless the header calls them users and items.
        header: Whether the first row names the columns.
        dtype: By default int64 if every value is written as an integer, and otherwise float64.
        format: "coo", "csr" or "csc". By default CSR for a matrix, and COO for other ranks.

    Returns:
        The tensor, and for each axis its names in order of first appearance: `labels[axis][index]`.

    Raises:
        ValueError: The file is malformed or ambiguous. The message gives the file, the line and the cause.
    """
    check_options(dtype, format)
    if ids is not None and (isinstance(ids, str | int) or not len(ids)):
        raise TypeError(f"ids must be a sequence of columns, such as (0, 1), not {ids!r}")
    if value is True:
        raise TypeError("value must be a column's position or name, or False for ones, not True")
    if isinstance(shared, str | int):
        raise TypeError(f"shared must be a sequence of axes, such as (0, 1), or () for none, not {shared!r}")
    if header is not None and not isinstance(header, bool):
        raise TypeError(f"header must be True, False or None, not {header!r}")
    if header is None and any(isinstance(column, str) for column in (*(() if ids is None else ids), value)):
        header = True
    path = Path(path)
    labels: list[list[str]] = []
    # The entries go straight in, so that they can be freed before the tensor changes format.
    return to_tensor(path, _read(path, ids, value, shared, header, dtype, labels), dtype, format), tuple(labels)


def _read(
    path: Path,
    ids: Sequence[int | str] | None,
    value: int | str | None,
    shared: Sequence[int] | None,
    header: bool | None,
    dtype: torch.dtype | None,
    labels: list[list[str]],
) -> Entries:
    """Return the entries, and add each axis's names to `labels`."""
    with open_text(path) as text:
        head, chunks = read_head(text, named=True, header=header)
        if not head.width:
            raise text.error("found no entries")
        id_columns, value_column = choose_columns(
            text,
            head,
            named=True,
            ids=None if ids is None else [_position(path, head, column) for column in ids],
            value=value if value is None or value is False else _position(path, head, value),
        )
        if len({*id_columns, value_column}) <= len(id_columns):
            raise ValueError(f"{path}: ids={ids} and value={value!r} use a column twice")
        common: dict[str, int] = {}
        shared_axes = _shared_axes(head, id_columns, shared)
        tables = [common if axis in shared_axes else {} for axis in range(len(id_columns))]
        indices, values = [Column(np.int32) for _ in tables], Column(bool)
        text.decimal_comma = head.decimal_comma
        for rows in batches(split_lines(text, numbered_lines(chunks), head.separator, head.width)):
            _check_names(text, rows, id_columns)
            axes = list(zip(id_columns, tables, strict=True))
            codes = [table.setdefault(fields[k], len(table)) for _, fields in rows for k, table in axes]
            for axis, index in enumerate(indices):
                if len(tables[axis]) >= 2**31:
                    index.widen(np.int64)
                index.extend(np.array(codes[axis :: len(axes)]))
            values.extend_widening(cast(path, parse_values(text, rows, value_column), dtype))
        shape = tuple(map(len, tables))
        check_shape(text, shape)
    common_names = list(common)
    labels += [common_names if table is common else list(table) for table in tables]
    entries = Entries(tuple(index.finish() for index in indices), finish_values(values), shape)
    if header is None and head.header is None and _starts_like_a_header(head, entries, shared_axes):
        first = head.rows[0]
        cause = f"{first.excerpt(head.separator)} is read as an entry, but its names never come again"
        remedy = "pass header=True if it is a header, and header=False if not"
        warnings.warn(str(text.error(f"{cause}; {remedy}", first.line)), stacklevel=3)
    return entries


def _starts_like_a_header(head: Head, entries: Entries, shared_axes: set[int]) -> bool:
    """Above nothing but names, a header of unusual words shows only in that no other row uses them."""
    if len(head.rows) < 2 or not all(map(is_word, head.rows[0].fields[: head.width])):
        return False
    # Names are numbered as they appear, so the first row has the lowest numbers of each list.
    last_shared = max((entries.indices[axis][0] for axis in shared_axes), default=0)
    return all(
        index[1:].min() > (last_shared if axis in shared_axes else 0) for axis, index in enumerate(entries.indices)
    )


def _position(path: Path, head: Head, column: int | str) -> int:
    if isinstance(column, str):
        if head.header is None or head.header.count(column) != 1:
            found = ", ".join(map(excerpt, head.header[:20])) if head.header else "no names"
            raise ValueError(f"{path}: expected one column named {column!r}, but the header has {found}")
        return head.header.index(column)
    if not -head.width <= operator.index(column) < head.width:
        raise ValueError(f"{path}: there is no column {column}; the file has columns 0..{head.width - 1}")
    return operator.index(column) % head.width


def _shared_axes(head: Head, ids: tuple[int, ...], shared: Sequence[int] | None) -> set[int]:
    rank = len(ids)
    if shared is None:
        ends = {role(head.header[k]) for k in (ids[0], ids[-1])} if head.header else set()
        return set() if len(ends) == 2 and ends & {"user", "item"} else {0, rank - 1}
    if not all(-rank <= operator.index(axis) < rank for axis in shared):
        raise ValueError(f"shared={shared!r} names an axis outside 0..{rank - 1}")
    return {operator.index(axis) % rank for axis in shared}


def _check_names(text: Text, rows: list[Row], columns: tuple[int, ...]) -> None:
    for line, fields in rows:
        for k in columns:
            if not fields[k]:
                raise text.error(f"the name in column {k} (from 0) is empty", line)
            # Decoding turns every bad byte into this character, which would merge different names.
            if "\N{REPLACEMENT CHARACTER}" in fields[k]:
                raise text.error(f"the name {excerpt(fields[k])} is not valid UTF-8; save the file as UTF-8", line)
