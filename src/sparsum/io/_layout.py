"""How a table of entries is laid out, worked out from its first lines alone."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from sparsum._text.lines import MAX_HEADER_LINES, Text, excerpt
from sparsum._text.numbers import is_number, parse_fields, proves_decimal_comma
from sparsum.io._columns import (
    candidates,
    find_ids,
    find_values,
    holds_numbers,
    holds_words,
    is_word,
    may_be_duration,
    may_be_row_numbers,
    role,
)
from sparsum.io._rows import SPACES, Row, is_blank, is_comment, split_line, without_comments

# Enough rows to outvote a title, a header and a few bad ones.
_SAMPLE_ROWS = 100
# torch's limit.
_MAX_RANK = 64

_SHAPE = re.compile(r'[\s"]*+[#%][\s,;]*+shape\s*+:([\d\s,;"()\[\]x-]*+)', re.IGNORECASE)
_MATRIX_MARKET = re.compile(r"\s*+%++\s*+matrixmarket\s++(?:matrix|vector)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"(?<=\s)[+-]?[\d.]*+,\d++(?:[ed][+-]?\d++)?(?!\S)", re.IGNORECASE)
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")


class Head(NamedTuple):
    """What the first lines show. It is plain data, and holds for every later line."""

    separator: str
    width: int  # fields in a row
    header: list[str] | None
    rows: list[Row]  # the first entries
    shape: tuple[int, ...] | None  # from a "# shape:" comment
    decimal_comma: bool


def read_head(text: Text, *, named: bool, header: bool | None = None) -> tuple[Head, Iterator[tuple[int, str]]]:
    """Return the head of `text`, and its body in chunks of whole lines, each with its first line's number."""
    lines: list[tuple[int, str]] = []
    sample: list[tuple[int, str]] = []
    shape = None
    last_comment = ""
    for line in text.header_lines():
        if _MATRIX_MARKET.match(line):
            raise text.error("this is a Matrix Market file; give it the suffix .mtx")
        if not named and (match := _SHAPE.fullmatch(line)):
            shape = _parse_shape(text, match[1], shape)
        bare = line if named else without_comments(line)
        if not is_blank(bare) and not is_comment(bare):
            sample.append((text.line, bare))
        elif not sample and not is_blank(line):
            last_comment = line
        if sample:
            lines.append((text.line, line))
        if len(sample) == _SAMPLE_ROWS or (sample and text.line == MAX_HEADER_LINES):
            break
    if not sample:
        return Head(SPACES, 0, None, [], shape, False), iter(())

    separator = _find_separator([line for _, line in sample])
    rows = list(_split_sample(sample, separator))
    width = _find_width(rows, named)
    rows = _skip_titles(text, rows, separator, width, named, header)
    fitting = [row for row in rows if row.fits(width)]
    names = None
    if header is None:
        header = bool(rows) and rows[0].fits(width) and _is_header(text, fitting, separator, width, named)
        words = _split(last_comment.lstrip("#% \t"), separator)
        if len(words) == width and all(map(role, words)):  # SNAP and numpy.savetxt put the header in a comment
            names = words
    if header and rows:
        names, rows, fitting = rows[0].fields[:width], rows[1:], fitting[1:]
    start = rows[0].line if rows else text.line + 1
    first_chunk = "".join(line for number, line in lines if number >= start)
    decimal_comma = any(proves_decimal_comma(field) for row in fitting for field in row.fields[1:])
    if separator == "\t" and not named and all(is_number(field) for row in fitting for field in row.fields):
        separator = SPACES  # a later row may have been typed with spaces
    head = Head(separator, width, names, fitting, shape, decimal_comma)
    return head, chain([(start, first_chunk)] if first_chunk else [], text.chunks())


def _parse_shape(text: Text, sizes: str, earlier: tuple[int, ...] | None) -> tuple[int, ...]:
    fields = re.findall(r"-?\d+", sizes)
    shape = tuple(parse_fields(text, text.line, fields, "i" * len(fields)))
    if earlier not in (None, shape):
        raise text.error(f"the shape {shape} contradicts the shape {earlier} above it")
    if min(shape, default=0) < 0:
        raise text.error(f"the shape {shape} has a negative size")
    check_shape(text, shape)
    return shape


def check_shape(text: Text, shape: tuple[int, ...]) -> None:
    if len(shape) > _MAX_RANK:
        raise text.error(f"{len(shape):,} dimensions are more than the limit of {_MAX_RANK}")
    if math.prod(max(size, 1) for size in shape) >= 2**63:
        raise text.error(f"the shape {shape} has more elements than fit in int64; load_labelled renumbers large ids")


def _split(line: str, separator: str) -> list[str]:
    try:
        return split_line(line, separator)
    except csv.Error:  # reported when the body is read, unless the field goes on in the next line
        return [field.strip() for field in line.split(separator)]


def _split_sample(sample: list[tuple[int, str]], separator: str) -> Iterator[Row]:
    lines = iter(sample)
    for number, line in lines:
        try:
            yield Row(number, split_line(line, separator, (more for _, more in lines)))
        except csv.Error:
            yield Row(number, _split(line, separator))


def _find_separator(lines: list[str]) -> str:
    """Take the separator that splits most lines alike. The first lines count least, for they may be titles."""
    votes = {}
    for separator in "\t;,":
        bare = [_DECIMAL_COMMA.sub("", line) if separator == "," else line for line in lines]
        widths = [len(_split(line.strip(), separator)) for line in bare]
        later = widths[len(widths) // 2 :]
        if 2 * sum(width > 1 for width in later) >= len(later):
            votes[separator] = max(Counter(width for width in widths if width > 1).values())
    # Numbers may be lined up with tabs and spaces, and then two tabs do not enclose an empty field.
    numeric = [line for line in lines if all(map(is_number, line.split()))]
    if 2 * len(numeric) > len(lines) and any(line.split() != line.strip().split("\t") for line in numeric):
        votes.pop("\t", None)
    return max(votes, key=votes.__getitem__, default=SPACES)


def _find_width(rows: list[Row], named: bool) -> int:
    """Take the commonest number of fields, without the last columns if they are empty throughout."""
    entries = [row for row in rows if any(row.fields[1:]) and (named or is_number(row.fields[0]))] or rows
    length = Counter(len(row.fields) for row in entries).most_common(1)[0][0]
    return max(
        k + 1 for row in rows if len(row.fields) == length for k, field in enumerate(row.fields) if field or not k
    )


def _is_usual_header(row: Row) -> bool:
    return sum(role(field) is not None for field in row.fields) >= 2 and not any(map(is_number, row.fields))


def _stands_over_numbers(row: Row, below: list[Row], width: int) -> bool:
    return bool(below) and all(map(is_word, row.fields[:width])) and any(holds_numbers(below, k) for k in range(width))


def _skip_titles(
    text: Text, rows: list[Row], separator: str, width: int, named: bool, header: bool | None
) -> list[Row]:
    """Drop the lines above the table. One that could be a damaged entry is never dropped."""

    def is_full(row: Row) -> bool:
        return row.fits(width) and (width == 1 or any(row.fields[1:]))

    start = next((k for k, row in enumerate(rows) if is_full(row)), 0)
    if separator == SPACES and header is not False and not _is_usual_header(rows[start]):
        # Here a title may have as many words as the table has columns.
        below = next((k for k in range(start + 1, len(rows)) if is_full(rows[k])), start)
        if _is_usual_header(rows[below]) and (not named or rows[below].line > rows[below - 1].line + 1):
            start = below
    if not start:
        return rows
    above, first = rows[start - 1], rows[start]
    below_first = [row for row in rows[start + 1 :] if row.fits(width)]
    has_header = header or _is_usual_header(first) or _stands_over_numbers(first, below_first, width)
    n_names = sum(map(bool, above.fields))
    # Between spaces, a header's names may have several words each.
    is_misfit = n_names == width - 1 > 1 or (separator != SPACES and n_names > 1)
    if not has_header and is_misfit and all(map(role, filter(None, above.fields))):
        raise text.error(f"the header has {n_names} fields and the rows have {width}; name every column", above.line)
    is_set_off = first.line > above.line + 1
    for row in rows[:start]:
        if named:
            is_title = has_header or is_set_off or row.fields[0].startswith(("#", "%"))
        else:
            is_title = has_header or not is_number(row.fields[0]) or sum(map(is_word, row.fields)) > 1
        if not is_title or not any(map(_TWO_LETTERS.search, row.fields)):
            cause = f"expected {width} fields, found {row.excerpt(separator)}; if it is a title, start it with '# '"
            raise text.error(cause, row.line)
    return rows[start:]


def _is_header(text: Text, rows: list[Row], separator: str, width: int, named: bool) -> bool:
    first, below = rows[0], rows[1:]
    fields = first.fields[:width]
    names = fields if fields[0] else fields[1:]
    if not named and width > 1 and all(map(role, fields[:2])):  # whatever the other columns are called
        return True
    if not names or not all(map(is_word, names)):
        return False
    if not named:
        return bool(below) or _is_usual_header(first)
    recurs = any(field in names for row in below for field in row.fields)
    above_numbers = bool(below) and any(holds_numbers(below, k) for k in range(width))
    n_usual = sum(role(name) is not None for name in names)
    above_only_numbers = above_numbers and any(all(is_number(row.fields[k]) for row in below) for k in range(width))
    if not recurs and (n_usual >= 2 or above_only_numbers):
        return True
    if n_usual >= 2 or above_numbers or (n_usual and not recurs):
        cause = f"{first.excerpt(separator)} may be a header or an entry; pass header=True or header=False"
        raise text.error(cause, first.line)
    return False


def choose_columns(
    text: Text, head: Head, *, named: bool, ids: Sequence[int] | None = None, value: int | bool | None = None
) -> tuple[tuple[int, ...], int | None]:
    """Return the id columns and the value column. Those that are None are worked out, and False means no value."""
    line = head.rows[0].line if head.rows else None
    columns = [k for k in candidates(head.header, head.rows, head.width) if value is False or k != value]
    if ids is not None:
        columns = [k for k in columns if not holds_words(head.rows, k)]
    else:
        ids = find_ids(head.header, head.rows, columns, named=named)
        if len(ids) < 2:
            raise text.error("expected two ids on a row, separated by a tab, a semicolon, a comma or spaces", line)
        if may_be_row_numbers(head.header, ids):
            remedy = "pass ids=" if named else "name the two ends 'source' and 'target'"
            raise text.error(f"the column 'id' may number the rows or the nodes; {remedy}", line)
    if value is not None:
        return tuple(ids), None if value is False else value
    values = find_values(head.header, head.rows, [k for k in columns if k not in ids])
    remedy = "pass value=" if named else "name it 'weight' in a header, or pass value= to load_labelled"
    if not values and may_be_duration(head.header, head.rows):
        raise text.error(f"the column 'time' may be the value; to skip it, name it 'timestamp', or else {remedy}", line)
    if named and not head.header and len(values) == 1 and holds_words(head.rows, values[0]):
        raise text.error(f"column {values[0]} (from 0) holds text; list it in ids=, or pass value=False", line)
    if len(values) > 1:
        listed = " or ".join(excerpt(head.header[k]) if head.header else str(k) for k in values[:4])
        raise text.error(f"the value may be in column {listed}{'' if head.header else ' (from 0)'}; {remedy}", line)
    return tuple(ids), values[0] if values else None
