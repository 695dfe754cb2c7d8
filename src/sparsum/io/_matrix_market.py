"""The Matrix Market exchange format: matrices and vectors, as coordinates or as arrays."""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsum._text.arrow import ahead
from sparsum._text.lines import Block, Text, content, excerpt, open_text
from sparsum._text.numbers import Array, Column, parse_counts, plain_columns, read_columns
from sparsum.io._entries import WHOLE, Entries
from sparsum.io._format import Contents, Request
from sparsum.io._shares import shared_blocks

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
# Few large files average fewer bytes an entry, and those only cost a copy as their arrays grow.
_SHORT_LINE = 10
SKEW = "skew-symmetric"
SYMMETRIES = ("general", "symmetric", SKEW, "hermitian")


class Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, ...]
    n_rows: int  # rows of text in the body


def read_matrix_market(request: Request) -> Contents:
    readers, is_shared = request.readers, request.readers.share != WHOLE
    with ExitStack() as stack:
        text = readers.step(lambda: stack.enter_context(open_text(request.path)))
        header = readers.step(lambda: read_header(text))
        if request.symmetric is False and header.layout == "coordinate":
            header = header._replace(symmetry="general")
        blocks, starts = shared_blocks(text, readers), {}
        if is_shared and header.layout == "array":  # where a row's place in the file is its position
            own = readers.step(lambda: [(block.first_line, block.n_rows) for block in blocks()])
            counts = dict(sorted(chain(*readers.gather(own))))
            starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        body = Body(header, request, room_for(header, request.path) * (1 + is_shared) // readers.share.total)
        readers.step(lambda: body.read(blocks(), starts))
    n_rows, triangles = zip(*readers.gather((body.n_rows, body.triangles)), strict=True)
    if sum(n_rows) != header.n_rows:
        readers.step(lambda: None if readers.share.number else _find_the_line(request.path, header))
    lines = sorted((line, name) for each in triangles for name, line in each.items())
    if not (later := [line for line, name in lines if name != lines[0][1]]):
        return Contents(body.finish())
    entries, (listed,) = readers.owned(body.finish(), body.listed.finish())
    readers.step(lambda: refuse_pairs(text, entries, listed, header.symmetry, later[0]))
    return Contents(entries)


def _find_the_line(path: Path, header: Header) -> None:
    """Raise, for a file with more or fewer entries than it states."""
    if path.is_file():  # A pipe cannot be read again.
        with open_text(path) as text:
            deque(text.blocks(read_header(text).n_rows, "entries"), 0)
            text.expect_end(header.n_rows, "entries")
    raise ValueError(f"{path}: what was read does not hold the {header.n_rows:,} entries in its header")


def room_for(header: Header, path: Path) -> int:
    """The header's count is believed only as far as the file is long enough to hold it."""
    listed = min(header.n_rows, path.stat().st_size // _SHORT_LINE) if header.layout == "coordinate" else 0
    return listed if header.symmetry == "general" else 2 * listed


def form_fault(is_vector: bool, layout: str, field: str, symmetry: str) -> str | None:
    """Why a banner's words cannot go together."""
    if field == "pattern" and (layout == "array" or symmetry == SKEW):
        return f"a pattern has no values, so it cannot be {'an array' if layout == 'array' else SKEW}"
    return f"a vector cannot be {symmetry}" if is_vector and symmetry != "general" else None


def array_length(shape: tuple[int, ...], symmetry: str) -> int:
    if symmetry == "general":
        return math.prod(shape)
    return shape[0] * (shape[0] + (-1 if symmetry == SKEW else 1)) // 2


def mirror_images(values: Array, symmetry: str) -> Array:
    return -values if symmetry == SKEW else values.conj() if symmetry == "hermitian" else values


def _read_banner(text: Text) -> tuple[str, str, str, str]:
    banner = next(filter(None, map(_BANNER.match, text.header_lines())), None)
    if banner is None:
        raise text.error("found no banner such as '%%MatrixMarket matrix coordinate real general'", 1)
    words = _WORD.findall(banner[1].lower())
    if len(words) == 3 and words[0] == "vector":
        words.append("general")
    if len(words) != 4:
        raise text.error(f"the banner must name an object, a layout, a field and a symmetry: {excerpt(banner[1])}")
    choices = (("matrix", "vector"), ("coordinate", "array"), tuple(_FIELDS), SYMMETRIES)
    for word, allowed in zip(words, choices, strict=True):
        if word not in allowed:
            raise text.error(f"unknown word {excerpt(word)} in the banner; expected one of {', '.join(allowed)}")
    kind, layout, field, symmetry = words
    if fault := form_fault(kind == "vector", layout, field, symmetry):
        raise text.error(fault)
    return kind, layout, field, symmetry


def read_header(text: Text) -> Header:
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
    n_rows = counts[-1] if layout == "coordinate" else array_length(shape, symmetry)
    return Header(layout, field, symmetry, shape, n_rows)


def _values(block: Block, columns: list[Array], header: Header) -> Array:
    if header.field == "pattern":
        return np.ones(len(columns[0]))
    if header.field == "complex":  # re + 1j * im would turn an infinite part into NaN
        return np.column_stack(columns[-2:]).view(np.complex128)[:, 0]
    values = columns[-1]
    if header.symmetry == SKEW and values.dtype == np.int64 and values.min() == -(2**63):
        raise block.error(int(values.argmin()), f"the mirror image of {values.min()} does not fit in int64")
    return values


class Body:
    """The entries so far. Each block is mirrored as it comes, so that no whole array is ever copied."""

    def __init__(self, header: Header, request: Request, room: int) -> None:
        self._header, self._cast, self.n_rows = header, request.cast, 0
        self._index_dtype = np.int32 if max(header.shape) < 2**31 else np.int64
        self._indices = [Column(self._index_dtype, room) for _ in header.shape]
        self._values = Column(self._cast(np.empty(0, _FIELDS[header.field][1])).dtype, room)
        self.triangles: dict[str, int] = {}  # the first line in each, for a symmetric coordinate file
        self.listed = Column(bool)  # of each entry of such a file: is it not a mirror image?

    def read(self, blocks: Iterator[Block], starts: dict[int, int]) -> None:
        """Stops at a row too many. `starts` has the rows above each block, by its first line, unless they adjoin."""
        header = self._header
        kinds = "i" * len(header.shape) * (header.layout == "coordinate") + _FIELDS[header.field][0]
        for block, columns in ahead(partial(plain_columns, kinds=kinds), blocks):
            rows_before = starts.get(block.first_line, self.n_rows)
            n_rows = len(columns[0]) if columns else block.n_rows
            self.n_rows += n_rows
            if rows_before + n_rows > header.n_rows:
                self.n_rows = header.n_rows + 1
                return
            if n_rows and header.layout == "coordinate":
                self._read_coordinates(block, columns or read_columns(block, kinds))
            elif n_rows:
                values = _values(block, columns or read_columns(block, kinds), header)
                kept = np.flatnonzero(values)
                self._add(_array_indices(kept + rows_before, header), values[kept])

    def _read_coordinates(self, block: Block, columns: list[Array]) -> None:
        header, rank = self._header, len(self._header.shape)
        names = ("row", "column") if rank == 2 else ("index",)
        for name, size, index in zip(names, header.shape, columns[:rank], strict=True):
            if index.min() < 1 or int(index.max()) > size:
                row = int(np.argmax((index < 1) | (index > size)))
                raise block.error(row, f"{name} {index[row]} is outside 1..{size}")
        values = _values(block, columns, header)
        self._add([index - 1 for index in columns[:rank]], values)
        if header.symmetry == "general":
            return
        rows, cols = columns[:2]
        if header.symmetry == SKEW and (bad := (rows == cols) & (values != 0)).any():
            row = int(bad.argmax())
            raise block.error(row, f"a {SKEW} matrix has a zero diagonal, but this entry is {values[row]}")
        self.listed.extend(np.repeat([True, False], [len(rows), int((rows != cols).sum())]))
        for name, inside in (("lower", rows > cols), ("upper", rows < cols)):
            if name not in self.triangles and inside.any():
                self.triangles[name] = block.line_of(int(inside.argmax()))

    def _add(self, indices: Sequence[Array], values: Array) -> None:
        indices = [index.astype(self._index_dtype, copy=False) for index in indices]
        self._extend(indices, values)
        if self._header.symmetry != "general":
            rows, cols = indices
            off = rows != cols
            self._extend((cols[off], rows[off]), mirror_images(values[off], self._header.symmetry))

    def _extend(self, indices: Sequence[Array], values: Array) -> None:
        for column, part in zip([*self._indices, self._values], [*indices, self._cast(values)], strict=True):
            column.extend(part)

    def finish(self) -> Entries:
        return Entries(tuple(index.finish() for index in self._indices), self._values.finish(), self._header.shape)


def refuse_pairs(text: Text, entries: Entries, listed: Array, symmetry: str, line: int) -> None:
    """Either triangle may hold an entry of a symmetric file, but one listed in both would be doubled."""
    (rows, cols), _, (size, _) = entries
    below, above = (
        rows[which].astype(np.int64) * size + cols[which] for which in ((rows > cols) & listed, (rows > cols) & ~listed)
    )
    below.sort()
    above.sort()
    pairs = above[below.take(below.searchsorted(above), mode="clip") == above] if below.size else below
    if pairs.size:
        i, j = (k + 1 for k in divmod(int(pairs[0]), size))
        raise text.error(
            f"from here on the file uses both triangles, and it lists both ({i}, {j}) and ({j}, {i}); "
            f"keep one of each pair, or change '{symmetry}' to 'general'",
            line,
        )


def _array_indices(positions: Array, header: Header) -> tuple[Array, ...]:
    """Arrays run down the columns, and the symmetric kinds list only the lower triangle."""
    if len(header.shape) == 1:
        return (positions,)
    size = header.shape[0]
    if header.symmetry == "general":
        cols, rows = np.divmod(positions, max(size, 1))
        return rows, cols
    # The columns reached so far: no more than the rows read, whatever size the header claims.
    longest = size - (header.symmetry == SKEW)
    reached = min(longest, 2 * int(positions.max(initial=0)) // longest + 1)
    ends = np.cumsum(longest - np.arange(reached))
    cols = np.searchsorted(ends, positions, side="right")
    return size - (ends[cols] - positions), cols
