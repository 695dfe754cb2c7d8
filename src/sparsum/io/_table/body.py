"""The lines below a table's head, as batches of columns: by Arrow where they are tidy, and otherwise row by row."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from sparsum._text.arrow import ahead, arrow_columns, as_numbers, single_spaced
from sparsum._text.lines import Block, Text, decoded, excerpt
from sparsum._text.numbers import Array, is_number, parse_column
from sparsum.io._format import Request
from sparsum.io._table import dialects
from sparsum.io._table.collect import Batch, Layout
from sparsum.io._table.columns import TRUTHS
from sparsum.io._table.head import Head
from sparsum.io._table.rows import SPACES, Row, has_comment, split_lines, without_comments

# Rows held as Python objects at a time.
_BATCH = 1 << 12
_REPLACED = "\N{REPLACEMENT CHARACTER}"


class Body:
    def __init__(self, text: Text, request: Request, head: Head, layout: Layout, width: int) -> None:
        self._text, self._request, self._head, self._layout, self._width = text, request, head, layout, width
        self._has_attributes = head.has_attributes and layout.value == width - 1
        kinds, value = head.sample.kinds, layout.value
        self._value_kind = kinds[value] if value is not None and value < len(kinds) else "integer"
        self.has_end_mark = False
        text.decimal_comma = head.decimal_comma

    def batches(self, blocks: Iterable[Block]) -> Iterator[Batch]:
        parsed = ahead(self._tidy_batch, map(self._watched, blocks))
        for block, batch in parsed:
            # A decimal comma in an earlier block puts the points of this one in doubt.
            if batch and (self._text.decimal_comma == self._head.decimal_comma or b"." not in block.data):
                yield batch
                continue
            rows = self._rows(block, (later for later, _ in parsed))
            while some := list(islice(rows, _BATCH)):
                yield self._parse(some)

    def _watched(self, block: Block) -> Block:
        self.has_end_mark |= dialects.has_end_mark(block.data)
        return block

    def _plain(self, block: Block) -> str:
        text = self._head.respelled(decoded(block.data))
        return text if self._request.named else without_comments(text)

    def _tidy_batch(self, block: Block) -> Batch | None:
        """None if the block must be read row by row."""
        data = self._tidy_bytes(block)
        if not data or (found := self._ids_and_values(data)) is None:
            return None
        ids, values = found
        if self._request.named:
            from pyarrow import compute

            ids = [compute.utf8_trim_whitespace(names) for names in ids]
            if not all(compute.min(compute.binary_length(names)).as_py() for names in ids):
                return None
        else:
            ids = [*map(as_numbers, ids)]

        def error(row: int, cause: str) -> ValueError:
            return self._text.error(cause, next(islice(self._rows(block, iter(())), row, None)).line)

        return Batch(ids, values, error)

    def _tidy_bytes(self, block: Block) -> bytes | None:
        """The block as ordinary delimited text with no comments."""
        data = block.data
        if self._head.respellings or b"#" in data or b"%" in data:
            if has_comment(text := self._plain(block)):
                return None
            data = text.encode()
        if not data.isascii() and _REPLACED.encode() in data:
            return None
        if self._head.separator != SPACES:
            return data
        if b'"' in data:  # The spaces between quotes must stay.
            return None if b"\t" in data else data
        return single_spaced(data) if self._request.named or b"\t" in data else data

    def _ids_and_values(self, data: bytes) -> tuple[list[Any], Array] | None:
        layout, is_real = self._layout, self._value_kind == "real"
        columns = self._columns(data, "r" if is_real else "i")
        if columns is None and layout.value is not None and not is_real:
            columns = self._columns(data, "r")
            # Whole numbers may be integers that Arrow does not take, and that a double would round.
            if columns and ((reals := as_numbers(columns[layout.value])) == reals.round()).all():
                return None
        if columns is None:
            return None
        ids = [columns[k] for k in layout.ids]
        return ids, np.ones(len(ids[0])) if layout.value is None else as_numbers(columns[layout.value])

    def _columns(self, data: bytes, value_kind: str) -> dict[int, Any] | None:
        """Arrow's columns by position, where the value has the kind "i" or "r"."""
        separator, named, is_quoted = self._head.separator, self._request.named, b'"' in data
        # Between spaces, an empty field that nobody reads would hide a missing one.
        unread = "r" if separator == SPACES and not named else "-"
        used = {self._layout.value: value_kind} | dict.fromkeys(self._layout.ids, "s" if named else "i")
        kinds = "".join(used.get(k, unread) for k in range(self._width))
        if separator != SPACES and not is_quoted:  # A spreadsheet may end every row with empty fields.
            kinds = kinds.ljust(data.count(separator.encode(), 0, data.find(b"\n")) + 1, "0")
        mark = "," if self._head.decimal_comma else "."
        columns = arrow_columns(data, kinds, separator, mark)
        if columns is None and separator == SPACES and not is_quoted:
            return arrow_columns(single_spaced(data), kinds, separator, mark)
        return columns

    def _rows(self, block: Block, later: Iterator[Block]) -> Iterator[Row]:
        """A quoted field may run on into the `later` blocks, which are then read row by row too."""
        lines = deque(enumerate(io.StringIO(self._plain(block)), block.first_line))

        def more(block: Block = block) -> Iterator[str]:
            while True:
                if not lines:
                    end = block.first_line + block.n_lines
                    # Those of one process's share need not adjoin.
                    if (block := next(later, block)).first_line != end:
                        return
                    lines.extend(enumerate(io.StringIO(self._plain(block)), end))
                yield lines.popleft()[1]

        first_lines = iter(lambda: lines.popleft() if lines else None, None)
        return split_lines(self._text, first_lines, more(), self._head.separator, self._width)

    def _parse(self, rows: list[Row]) -> Batch:
        lines = [row.line for row in rows]
        parse = self._names if self._request.named else self._integers
        ids = [parse(lines, [row.fields[k] for row in rows]) for k in self._layout.ids]
        column = self._layout.value
        values = np.ones(len(rows)) if column is None else self._values(lines, [row.fields[column] for row in rows])
        return Batch(ids, values, lambda row, cause: self._text.error(cause, lines[row]))

    def _names(self, lines: list[int], fields: list[str]) -> object:
        import pyarrow as pa

        for line, field in zip(lines, fields, strict=True):
            if not field:
                raise self._text.error("a name is empty", line)
            # Decoding turns every bad byte into this character, which would merge different names.
            if _REPLACED in field:
                raise self._text.error(f"the name {excerpt(field)} is not valid UTF-8; save the file as UTF-8", line)
        return pa.array(fields, pa.large_string())

    def _integers(self, lines: list[int], fields: list[str]) -> object:
        try:
            return parse_column(self._text, lines, fields, "i")
        except ValueError:
            for line, field in zip(lines, fields, strict=True):
                if field and not is_number(field):
                    cause = f"the id {excerpt(field)} is not an integer; for names, use sparsum.io.load_labelled"
                    raise self._text.error(cause, line) from None
            raise

    def _values(self, lines: list[int], fields: list[str]) -> Array:
        if self._has_attributes:
            name = self._request.value if isinstance(self._request.value, str) else None
            for k, field in enumerate(fields):
                try:
                    fields[k] = dialects.attribute(field, name)
                except ValueError as error:
                    raise self._text.error(f"{error}; value=False gives ones", lines[k]) from None
        if self._has_attributes or self._value_kind == "truth":
            fields = [TRUTHS.get(field.lower(), field) for field in fields]
        is_real = self._value_kind == "real" and not self._has_attributes
        try:
            return parse_column(self._text, lines, fields, "r" if is_real else None)
        except ValueError as error:
            if self._request.value is not None:
                raise
            raise ValueError(f"{error}. If column {self._layout.value} is not the value, pass value=False") from None
