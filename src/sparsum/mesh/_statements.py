"""Text in which each row is a keyword and its arguments, as in OBJ and STL."""

import re
from collections.abc import Container, Iterator
from itertools import chain, islice

import numpy as np

from sparsum._text.lines import Block, Text, content
from sparsum._text.numbers import Array, read_columns

# A line's number, and text from it.
Row = tuple[int, str]

_STATEMENT = re.compile(r'[\s"]*+([^\s,;"\0]*+)"?(?:,|[\s;]*+)(.*)')
# Room for any title. More are not taken one at a time, since millions of normals may come before the first vertex.
_TITLE_LINES = 1000


def batches(text: Text, openers: Container[str]) -> Iterator[Iterator[Row]]:
    """Yield all rows, few enough at a time to be held as Python objects. The header ends at one of the `openers`."""
    header = []
    for row in filter(None, map(content, islice(text.header_lines(), _TITLE_LINES))):
        header.append((text.line, row))
        if split_statement(row)[0] in openers:
            break
    rest = map(Block.rows, chain.from_iterable(map(Block.pieces, text.rest())))
    yield chain(header, next(rest, ()))
    yield from rest


def split_statement(row: str) -> tuple[str, str]:
    """Return the keyword, in lower case, and the rest of the row."""
    parts = _STATEMENT.match(row)
    assert parts is not None  # every part of the pattern may be empty
    return parts[1].lower(), parts[2]


def read_points(text: Text, rows: list[Row], *, extra: bool) -> Array:
    """Parse three coordinates from each of one batch's rows."""
    if not rows:
        return np.empty((0, 3))
    # Blank lines stand in for the other statements, so that errors name the right line.
    first = rows[0][0]
    lines = [""] * (rows[-1][0] - first + 1)
    for line, row in rows:
        lines[line - first] = row
    block = Block(text, first, ("\n".join(lines) + "\n").encode())
    if block.n_rows < len(rows):
        raise text.error("the vertex has no coordinates", next(line for line, row in rows if not content(row)))
    return np.column_stack(read_columns(block, "rrr", extra=extra))
