"""Blocks of text to columns of numbers.

`kinds` has a letter for each column: "i" for int64 and "r" for float64. Arrow parses tidy blocks. The others go row
by row through the functions here, which alone know the unusual spellings and report errors.
"""

import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsum._text.arrow import arrow_columns, as_numbers, single_spaced
from sparsum._text.lines import Block, Text, excerpt

Array = NDArray[Any]

_DTYPES = {"i": np.int64, "r": np.float64}
_NUMBER = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf|infinity|nan(?:\([\w.]*+\))?)", re.ASCII)
_RESPELL = str.maketrans(",d\N{MINUS SIGN}", ".e-")
_SEPARATOR = re.compile(r",?[\s;]++")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_POINT_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_INTEGER = re.compile(r"[+\N{MINUS SIGN}-]?[0-9]++")
_PLAIN = re.compile(r"[-+.eE0-9]*+")


class Column:
    """An array that grows as it is read. Room that is not yet written costs no memory.

    NumPy puts large arrays on huge pages, which fill several times faster than a bytearray.
    """

    def __init__(self, dtype: DTypeLike, expected: int = 0) -> None:
        self._room, self._length = np.empty(expected, dtype), 0

    def _move(self, capacity: int, dtype: DTypeLike) -> None:
        held, self._room = self.finish(), np.empty(capacity, dtype)
        self._room[: self._length] = held

    def extend(self, values: Array) -> None:
        end = self._length + values.size
        if end > len(self._room):
            self._move(end + end // 2 if self._length else end, self._room.dtype)
        self._room[self._length : end] = values.reshape(-1)
        self._length = end

    def widen(self, dtype: DTypeLike) -> None:
        """Make room for values of `dtype` too."""
        wider = np.promote_types(self._room.dtype, dtype)
        if wider != self._room.dtype:
            self._move(len(self._room), wider)

    def extend_widening(self, values: Array) -> None:
        self.widen(values.dtype)
        self.extend(values)

    def finish(self) -> Array:
        return self._room[: self._length]


def read_columns(block: Block, kinds: str, *, extra: bool = False) -> list[Array]:
    """Parse every row of `block`. With `extra`, further numbers may follow on a row, and are dropped."""
    if columns := plain_columns(block, kinds, extra=extra):
        return columns
    pieces = [plain_columns(piece, kinds, extra=extra) or _any_columns(piece, kinds, extra) for piece in block.pieces()]
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def plain_columns(block: Block, kinds: str, *, extra: bool = False) -> list[Array] | None:
    """Parse a block of plainly written rows, or return None if any row is not."""

    def parsed(data: bytes) -> dict[int, Any] | None:
        width = data.count(b" ", 0, data.find(b"\n")) + 1
        return arrow_columns(data, kinds.ljust(width, "r") if extra else kinds)

    columns = parsed(block.data) or parsed(single_spaced(block.text.encode()))
    return [as_numbers(columns[k]) for k in range(len(kinds))] if columns else None


def _any_columns(block: Block, kinds: str, extra: bool) -> list[Array]:
    rows = []
    for line, fields in split_rows(block, len(kinds)):
        if len(fields) < len(kinds) or (len(fields) > len(kinds) and not extra):
            expected = f"{'at least ' if extra else ''}{len(kinds)} number{'s' if len(kinds) > 1 else ''}"
            raise block.source.error(f"expected {expected}, found {len(fields)}: {excerpt(' '.join(fields))}", line)
        rows.append(parse_fields(block.source, line, fields, kinds))
    return [np.array(column, _DTYPES[kind]) for kind, column in zip(kinds, zip(*rows, strict=True), strict=True)]


def split_fields(row: str, at_least: int) -> list[str]:
    """Split at spaces, tabs and semicolons, or at commas where a row of several numbers has nothing else."""
    fields = _SEPARATOR.split(row.replace('"', "").strip())
    while fields and not fields[-1].strip(","):
        fields.pop()
    if fields:
        fields[-1] = fields[-1].rstrip(",")
    return fields[0].split(",") if len(fields) == 1 < at_least else fields


def split_rows(block: Block, at_least: int) -> list[tuple[int, list[str]]]:
    """Return each row's line number and fields, and note whether any field proves a decimal comma."""
    rows = [(line, split_fields(row, at_least)) for line, row in block.rows()]
    if not block.source.decimal_comma and "," in block.text:
        block.source.decimal_comma = any(
            "," in field and not _THOUSANDS.fullmatch(field) for _, fields in rows for field in fields
        )
    return rows


def parse_fields(source: Text, line: int, fields: list[str], kinds: str) -> list[Any]:
    """Parse one field for each of `kinds`. Further fields must be numbers, and are dropped."""
    try:
        numbers = [
            _parse(field, kind, source.decimal_comma)
            for field, kind in zip(fields, kinds.ljust(len(fields), "r"), strict=True)
        ]
    except ValueError as error:
        raise source.error(str(error), line) from None
    return numbers[: len(kinds)]


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field.lower().translate(_RESPELL)) is not None


def is_integer(field: str) -> bool:
    return _INTEGER.fullmatch(field) is not None


def proves_decimal_comma(field: str) -> bool:
    return "," in field and is_number(field) and not _THOUSANDS.fullmatch(field)


def parse_column(source: Text, lines: list[int], fields: list[str], kind: str | None = None) -> Array:
    """Parse fields that are already split. With no `kind`, they are integers if all are written as such."""
    kind = kind or ("i" if all(map(is_integer, fields)) else "r")
    joined = "".join(fields)
    if _PLAIN.fullmatch(joined) and not (source.decimal_comma and "." in joined):
        with suppress(OverflowError, ValueError):
            return np.array(list(map(int if kind == "i" else float, fields)), _DTYPES[kind])
    source.decimal_comma = source.decimal_comma or any(map(proves_decimal_comma, fields))
    numbers = []
    for line, field in zip(lines, fields, strict=True):
        if not field:
            raise source.error("a number is missing: its field is empty", line)
        if (source.decimal_comma or kind == "i") and _POINT_THOUSANDS.fullmatch(field):
            raise source.error(f"the point in {excerpt(field)} may mark decimals or thousands; respell it", line)
        numbers += parse_fields(source, line, [field], kind)
    return np.array(numbers, _DTYPES[kind])


def _parse(field: str, kind: str, decimal_comma: bool) -> int | float:
    if kind == "i" and len(field) <= 18 and field.isascii() and field.isdigit():
        return int(field)
    if _THOUSANDS.fullmatch(field) and (kind == "i" or not decimal_comma):
        raise ValueError(f"the comma in {excerpt(field)} may mark decimals or thousands; use a point, or remove it")
    spelled = field.lower().translate(_RESPELL)
    if not _NUMBER.fullmatch(spelled):
        raise ValueError(f"{excerpt(field)} is not a number")
    if kind == "r":
        return float(spelled.partition("(")[0])  # Microsoft's C library writes -nan(ind).
    # R and MATLAB write whole numbers as 1e+05 or 3.0, and a float would round the large ones.
    try:
        exact = Decimal(spelled)
    except InvalidOperation:
        raise ValueError(f"the exponent of {excerpt(field)} is out of range") from None
    if not exact.is_finite() or exact != exact.to_integral_value():
        raise ValueError(f"{excerpt(field)} is not an integer")
    if not -(2**63) <= exact < 2**63:
        raise ValueError(f"{excerpt(field)} does not fit in int64")
    return int(exact)


def parse_counts(source: Text, row: str, lengths: tuple[int, ...], names: str) -> list[int]:
    """Parse the header line just read as counts. It must hold one of `lengths` of them."""
    fields = split_fields(row, min(lengths))
    if len(fields) not in lengths:
        raise source.error(f"expected the counts of {names}, found {excerpt(row)}")
    counts = parse_fields(source, source.line, fields, "i" * len(fields))
    if min(counts) < 0:
        raise source.error(f"the count {min(counts)} is negative")
    return counts
