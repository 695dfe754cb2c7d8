"""The Matrix Market exchange format: matrices and vectors, as coordinates or as arrays."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsum.io._entries import Entries
from sparsum.io._table import Array, Column, parse_counts, read_columns
from sparsum.io._text import Block, Text, content, excerpt, open_text

_BANNER = re.compile(r'[\s"]*+%++\s*+matrix ?market[\s,;"]++((?:matrix|vector)\b.*)', re.IGNORECASE)
_WORD = re.compile(r'[^\s,;"]+')
# The kinds of the value columns, and the dtype they make. SciPy writes "unsigned-integer".
_FIELDS: dict[str, tuple[str, type[np.generic]]] = {
    "real": ("r", np.float64),
    "double": ("r", np.float64),
    "integer": ("i", np.int64),
    "unsigned-integer": ("i", np.int64),
    "complex": ("rr", np.complex128),
    "pattern": ("", np.float64),
}
_SKEW = "skew-symmetric"
_SYMMETRIES = ("general", "symmetric", _SKEW, "hermitian")


class _Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, ...]
    n_rows: int  # rows of text in the body


def read_matrix_market(path: Path) -> Entries:
    with open_text(path) as text:
        header = _read_header(text)
        entries = (_read_coordinates if header.layout == "coordinate" else _read_array)(text, header)
        text.expect_end(header.n_rows, "entries")
    return entries if header.symmetry == "general" else _mirror(entries, header.symmetry)


def _read_banner(text: Text) -> tuple[str, str, str, str]:
    banner = next(filter(None, map(_BANNER.match, text.header_lines())), None)
    if banner is None:
        raise text.error("found no banner such as '%%MatrixMarket matrix coordinate real general'", 1)
    words = _WORD.findall(banner[1].lower())
    if len(words) == 3 and words[0] == "vector":
        words.append("general")
    if len(words) != 4:
        raise text.error(f"the banner must name an object, a layout, a field and a symmetry: {excerpt(banner[1])}")
    choices = (("matrix", "vector"), ("coordinate", "array"), tuple(_FIELDS), _SYMMETRIES)
    for word, allowed in zip(words, choices, strict=True):
        if word not in allowed:
            raise text.error(f"unknown word {excerpt(word)} in the banner; expected one of {', '.join(allowed)}")
    kind, layout, field, symmetry = words
    if field == "pattern" and (layout == "array" or symmetry == _SKEW):
        raise text.error(f"a pattern has no values, so it cannot be {'an array' if layout == 'array' else _SKEW}")
    if kind == "vector" and symmetry != "general":
        raise text.error(f"a vector cannot be {symmetry}")
    return kind, layout, field, symmetry


def _read_header(text: Text) -> _Header:
    kind, layout, field, symmetry = _read_banner(text)
    row = next(filter(None, map(content, text.header_lines())), None)
    if row is None:
        raise text.error("the file ends before the line that gives the size")
    axes = ["rows", "columns"] if kind == "matrix" else ["elements"]
    names = [*axes, "entries"] if layout == "coordinate" else axes
    counts = parse_counts(text, row, (len(names),), ", ".join(names))
    shape = tuple(counts[: len(axes)])
    if math.prod(shape) >= 2**63:
        raise text.error(f"the size {shape} has more elements than fit in int64")
    if symmetry != "general" and shape[0] != shape[1]:
        raise text.error(f"a {symmetry} matrix must be square, but the size is {shape}")
    if layout == "coordinate":
        n_rows = counts[-1]
    elif symmetry == "general":
        n_rows = math.prod(shape)
    else:
        n_rows = shape[0] * (shape[0] + (-1 if symmetry == _SKEW else 1)) // 2
    return _Header(layout, field, symmetry, shape, n_rows)


def _values(block: Block, columns: list[Array], header: _Header) -> Array:
    if header.field == "pattern":
        return np.ones(block.n_rows)
    if header.field == "complex":  # re + 1j * im would turn an infinite part into NaN
        return np.column_stack(columns).view(np.complex128)[:, 0]
    (values,) = columns
    if header.symmetry == _SKEW and values.dtype == np.int64 and values.min() == -(2**63):
        raise block.error(int(values.argmin()), f"the mirror image of {values.min()} does not fit in int64")
    return values


def _read_coordinates(text: Text, header: _Header) -> Entries:
    rank = len(header.shape)
    kinds, dtype = _FIELDS[header.field]
    indices = [Column(np.int32 if max(header.shape) < 2**31 else np.int64) for _ in header.shape]
    values = Column(dtype)
    triangles = _Triangles()
    for block in text.blocks(header.n_rows, "entries"):
        columns = read_columns(block, "i" * rank + kinds)
        names = ("row", "column") if rank == 2 else ("index",)
        for name, size, index, stored in zip(names, header.shape, columns[:rank], indices, strict=True):
            if index.min() < 1 or int(index.max()) > size:
                row = int(np.argmax((index < 1) | (index > size)))
                raise block.error(row, f"{name} {index[row]} is outside 1..{size}")
            stored.extend(index - 1)
        block_values = _values(block, columns[rank:], header)
        values.extend(block_values)
        if header.symmetry == _SKEW and (bad := (columns[0] == columns[1]) & (block_values != 0)).any():
            row = int(bad.argmax())
            raise block.error(row, f"a {_SKEW} matrix has a zero diagonal, but this entry is {block_values[row]}")
        if header.symmetry != "general":
            triangles.note(block, columns[0], columns[1])
    entries = Entries(tuple(index.finish() for index in indices), values.finish(), header.shape)
    triangles.refuse_pairs(text, entries, header.symmetry)
    return entries


class _Triangles:
    """Either triangle may hold an entry of a symmetric file, but one listed in both would be doubled."""

    def __init__(self) -> None:
        self._first_lines: dict[str, int] = {}

    def note(self, block: Block, rows: Array, cols: Array) -> None:
        for name, inside in (("lower", rows > cols), ("upper", rows < cols)):
            if name not in self._first_lines and inside.any():
                self._first_lines[name] = block.line_of(int(inside.argmax()))

    def refuse_pairs(self, text: Text, entries: Entries, symmetry: str) -> None:
        if len(self._first_lines) < 2:
            return
        rows, cols = entries.indices
        size = entries.shape[0]
        keys = np.maximum(rows, cols).astype(np.int64) * size + np.minimum(rows, cols)
        pairs = np.intersect1d(keys[rows > cols], keys[rows < cols])
        if pairs.size:
            i, j = (k + 1 for k in divmod(int(pairs[0]), size))
            raise text.error(
                f"from here on the file uses both triangles, and it lists both ({i}, {j}) and ({j}, {i}); "
                f"keep one of each pair, or change '{symmetry}' to 'general'",
                max(self._first_lines.values()),
            )


def _read_array(text: Text, header: _Header) -> Entries:
    kinds, dtype = _FIELDS[header.field]
    positions, values = Column(np.int64), Column(dtype)
    start = 0
    for block in text.blocks(header.n_rows, "entries"):
        block_values = _values(block, read_columns(block, kinds), header)
        kept = np.flatnonzero(block_values)
        positions.extend(kept + start)
        values.extend(block_values[kept])
        start += block.n_rows
    return Entries(_array_indices(positions.finish(), header), values.finish(), header.shape)


def _array_indices(positions: Array, header: _Header) -> tuple[Array, ...]:
    """Arrays run down the columns, and the symmetric kinds list only the lower triangle."""
    if len(header.shape) == 1:
        return (positions,)
    size = header.shape[0]
    if header.symmetry == "general":
        cols, rows = np.divmod(positions, max(size, 1))
        return rows, cols
    ends = np.cumsum(np.arange(size - (header.symmetry == _SKEW), 0, -1))
    cols = np.searchsorted(ends, positions, side="right")
    return size - (ends[cols] - positions), cols


def _mirror(entries: Entries, symmetry: str) -> Entries:
    (rows, cols), values, shape = entries
    off_diagonal = rows != cols
    images = values[off_diagonal]
    if symmetry == _SKEW:
        images = -images
    elif symmetry == "hermitian":
        images = images.conj()
    indices = np.concatenate([rows, cols[off_diagonal]]), np.concatenate([cols, rows[off_diagonal]])
    return Entries(indices, np.concatenate([values, images]), shape)
