"""Edge lists and FROSTT tensors: a row for each entry, with integer ids."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsum._text.lines import Block, Text, excerpt, open_text
from sparsum._text.numbers import Array, Column, fast_columns, is_number, parse_column
from sparsum.io._entries import Cast, Entries
from sparsum.io._layout import Head, check_shape, choose_columns, read_head
from sparsum.io._rows import SPACES, Chunks, Row, numbered_lines, split_lines, without_comments

# Rows held as Python objects at a time.
_BATCH = 1 << 12


class Layout(NamedTuple):
    """All that `read_body` needs to read any run of whole lines from the body."""

    separator: str
    width: int
    ids: tuple[int, ...]
    value: int | None
    base: int  # the id of the first position
    shape: tuple[int, ...] | None
    decimal_comma: bool
    is_graph: bool = False  # and so square, unless the file gives a shape


def read_edge_list(path: Path, cast: Cast = np.asarray) -> Entries:
    return _read(path, edge_list_layout, cast)


def read_frostt(path: Path, cast: Cast = np.asarray) -> Entries:
    return _read(path, frostt_layout, cast)


def _read(path: Path, layout_of: Callable[[Text, Head], Layout], cast: Cast) -> Entries:
    with open_text(path) as text:
        head, chunks = read_head(text, named=False)
        return read_body(text, layout_of(text, head), chunks, cast, later=chunks)


def edge_list_layout(text: Text, head: Head) -> Layout:
    if not head.rows or (head.shape is not None and len(head.shape) != 2):
        return frostt_layout(text, head)._replace(base=0)
    _refuse_names(text, head.rows[:1], range(min(head.width, 2) * (head.header is None)))
    ids, value = choose_columns(text, head, named=False)
    return Layout(head.separator, head.width, ids, value, 0, head.shape, head.decimal_comma, is_graph=True)


def frostt_layout(text: Text, head: Head) -> Layout:
    if head.shape is not None:
        rank = len(head.shape)
    elif head.rows:
        rank = max(head.width - 1, 1)
    else:
        raise text.error("found no entries, and no comment such as '# shape: 5 7'")
    check_shape(text, (1,) * rank)
    first = int(head.header is not None and not head.header[0])  # skips the row numbers of pandas and R
    rank -= first if head.shape is None else 0
    has_value = head.shape is None or head.width != first + rank
    ids = tuple(range(first, first + rank))
    value = first + rank if has_value else None
    return Layout(head.separator, first + rank + has_value, ids, value, 1, head.shape, head.decimal_comma)


def read_body(text: Text, layout: Layout, chunks: Chunks, cast: Cast = np.asarray, *, later: Chunks = ()) -> Entries:
    """`later` is the iterator `chunks` again if they adjoin, which those of a process's share need not."""
    indices, values = [Column(np.int32) for _ in layout.ids], Column(bool)
    sizes = [0] * len(indices)
    for first_line, chunk in chunks:
        for part_indices, part_values in _parse_chunk(text, layout, first_line, chunk, later):
            for axis, index in enumerate(part_indices):
                sizes[axis] = max(sizes[axis], int(index.max()) + 1)
                if sizes[axis] >= 2**31:
                    indices[axis].widen(np.int64)
                indices[axis].extend(index)
            values.extend_widening(cast(part_values))
    shape = layout.shape if layout.shape is not None else (max(sizes),) * 2 if layout.is_graph else tuple(sizes)
    check_shape(text, shape)
    return Entries(tuple(index.finish() for index in indices), finish_values(values), shape)


def finish_values(values: Column) -> Array:
    array = values.finish()
    return array if array.size else np.empty(0)


def _parse_chunk(
    source: Text, layout: Layout, first_line: int, chunk: str, later: Chunks
) -> Iterator[tuple[list[Array], Array]]:
    """Yield zero-based indices and values for whole lines of the body. Values are int64 where written as integers."""
    source.decimal_comma |= layout.decimal_comma
    chunk = without_comments(chunk)
    columns = _plain_columns(source, layout, first_line, chunk)
    if columns and all(_outside(layout, axis, columns[k]) is None for axis, k in enumerate(layout.ids)):
        values = np.ones(len(columns[0])) if layout.value is None else columns[layout.value]
        yield [columns[k] - layout.base for k in layout.ids], values
        return
    # A quoted field may run on into the next chunk, so from the first quote on the file is read row by row.
    rest = ((line, without_comments(more)) for line, more in (later if '"' in chunk else ()))
    lines = numbered_lines(chain([(first_line, chunk)], rest))
    for rows in batches(split_lines(source, lines, layout.separator, layout.width)):
        indices = [_parse_ids(source, layout, axis, rows) for axis in range(len(layout.ids))]
        yield indices, parse_values(source, rows, layout.value)


def _plain_columns(source: Text, layout: Layout, first_line: int, chunk: str) -> list[Array] | None:
    """Parse a chunk of nothing but plain numbers with the vectorised parsers, or return None."""
    if "#" in chunk or "%" in chunk:
        return None
    separator = layout.separator
    n_separators = None
    if separator != SPACES:
        chunk = chunk.replace(separator + " ", separator) if " " in chunk else chunk
        if " " in chunk or (separator != "\t" and "\t" in chunk):
            return None
        n_separators = chunk.count(separator)
        chunk = chunk.replace(separator, SPACES)
    if source.decimal_comma and separator != ",":
        if "." in chunk:
            return None
        chunk = chunk.replace(",", ".")
    block = Block(source, first_line, chunk)
    # With a separator too many there is an empty field, which spaces would hide.
    if not block.n_rows or n_separators not in (None, block.n_rows * (layout.width - 1)):
        return None
    for value_kind in "ir":
        kinds = "".join(
            "i" if k in layout.ids else value_kind if k == layout.value else "r" for k in range(layout.width)
        )
        if block.scan.matches(kinds, plus=True):
            return fast_columns(block, kinds)
    return None


def batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while batch := list(islice(rows, _BATCH)):
        yield batch


def parse_values(source: Text, rows: list[Row], column: int | None) -> Array:
    if column is None:
        return np.ones(len(rows))
    return parse_column(source, [row.line for row in rows], [row.fields[column] for row in rows])


def _parse_ids(source: Text, layout: Layout, axis: int, rows: list[Row]) -> Array:
    fields = [row.fields[layout.ids[axis]] for row in rows]
    try:
        ids = parse_column(source, [row.line for row in rows], fields, "i")
    except ValueError:
        _refuse_names(source, rows, layout.ids)
        raise
    if (bad := _outside(layout, axis, ids)) is not None:
        if layout.shape is None:
            cause = f"index {ids[bad]} is below {layout.base}, the first index in this format"
        else:
            cause = f"index {ids[bad]} is outside {layout.base}..{layout.shape[axis] - 1 + layout.base}"
            cause += f", for the shape is {layout.shape}"
        raise source.error(cause, rows[bad].line)
    return ids - layout.base


def _outside(layout: Layout, axis: int, ids: Array) -> int | None:
    """Return the position of the first id that is out of range."""
    last = 2**63 - 1 if layout.shape is None else layout.shape[axis] - 1 + layout.base
    if ids.min() >= layout.base and int(ids.max()) <= last:
        return None
    return int(np.argmax((ids < layout.base) | (ids > last)))


def _refuse_names(source: Text, rows: list[Row], columns: Iterable[int]) -> None:
    for line, fields in rows:
        for field in (fields[k] for k in columns):
            if field and not is_number(field):
                cause = f"the id {excerpt(field)} is not an integer; for names, use sparsum.io.load_labelled"
                raise source.error(cause, line)
