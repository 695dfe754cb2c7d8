"""How a table of text is laid out, worked out from its first lines alone."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import NamedTuple

from sparsum._text.lines import MAX_HEADER_LINES, Text, is_blank
from sparsum._text.numbers import is_integer, is_number, proves_decimal_comma
from sparsum.io._format import Request
from sparsum.io._table import dialects
from sparsum.io._table.columns import Sample, is_word, kind_of, role, stem
from sparsum.io._table.rows import SPACES, Row, has_comment, split_line, without_comments

# Enough rows to outvote a title, a header and a few bad ones.
SAMPLE_ROWS = 100
HEADER_OR_NOT = {"header": True}, {"header": False}

_DECIMAL_COMMA = re.compile(r"(?<=\s)[+-]?[\d.]*+,\d++(?:[ed][+-]?\d++)?(?!\S)", re.IGNORECASE)
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")


class Head(NamedTuple):
    """What the first lines show, which holds for every later line."""

    said: dialects.Said
    sample: Sample
    separator: str = SPACES
    respellings: tuple[Callable[[str], str], ...] = ()
    decimal_comma: bool = False
    has_header_row: bool = False

    @property
    def has_attributes(self) -> bool:
        """Whether the rows end in networkx's dicts."""
        return dialects.quote_attributes in self.respellings

    def respelled(self, text: str) -> str:
        return reduce(lambda text, respell: respell(text), self.respellings, text)


def read_head(text: Text, request: Request) -> Head:
    """Leaves `text` at the first entry, or else at the last comment, which may be the end mark."""
    said, last_comment, lines, filled = _first_lines(text, request)
    head = Head(said, Sample(f"{text.path}, line {max(text.line, 1)}", None, [], [], []))
    if not filled:
        text.put_back([last_comment] if last_comment else [])
        return head
    head = head._replace(respellings=dialects.respellings([*filled.values()]))
    table = _Table(text, request, filled, {number: head.respelled(line) for number, line in filled.items()})
    if dialects.tabs_for_colons in head.respellings and table.width == 4 and table.sample().kinds[2] != "text":
        said = said._replace(header=("user", "item", "rating", "timestamp"), is_bipartite=True)
    implied = _implied_header(said, last_comment, table)
    uses_names = any(isinstance(column, str) for column in (*(request.ids or ()), request.value))
    needs_header = uses_names and not implied and not head.has_attributes
    names = table.take_header(True if needs_header and request.header is None else request.header)
    first_entry = table.rows[0].line if table.rows else max(filled) + 1
    text.put_back(lines[first_entry - min(filled) :])
    sample, separator = table.sample(names or implied), table.separator
    if separator == "\t" and not request.named and all(map(is_number, chain(*sample.columns))):
        separator = SPACES  # a later row may have been typed with spaces
    decimal_comma = any(map(proves_decimal_comma, chain(*sample.columns[1:])))
    return Head(said, sample, separator, head.respellings, decimal_comma, names is not None)


def _first_lines(text: Text, request: Request) -> tuple[dialects.Said, str, list[str], dict[int, str]]:
    """What the comments say, the last one above the rows, all lines from there on, and the rows by line number."""
    said, last_comment = dialects.Said(), ""
    lines: list[str] = []
    filled: dict[int, str] = {}
    for line in text.header_lines():
        said = said.after(text, line)
        bare = line if request.named or line.rstrip().endswith("}") else without_comments(line)
        if not is_blank(bare) and not has_comment(bare):
            filled[text.line] = bare
        elif not filled and not is_blank(line):
            last_comment = line
        if filled:
            lines.append(line)
        if len(filled) == SAMPLE_ROWS or (filled and text.line == MAX_HEADER_LINES):
            break
    return said, last_comment, lines, filled


def _implied_header(said: dialects.Said, last_comment: str, table: "_Table") -> list[str] | None:
    """SNAP and numpy.savetxt put the header in a comment, and some formats fix it."""
    words = _split(last_comment.lstrip("#% \t"), table.separator)
    if len(words) == table.width and all(role(word) or (len(word) == 1 and word.isalpha()) for word in words):
        return words
    return [*said.header[: table.width]] if len(said.header) >= table.width else None


def _split(line: str, separator: str, more: Iterator[str] | tuple[()] = ()) -> list[str]:
    try:
        return split_line(line, separator, more)
    except csv.Error:  # reported when the body is read
        return [field.strip() for field in line.split(separator)]


def _find_separator(lines: list[str]) -> str:
    """Take the separator that splits most lines alike. The first lines count least, for they may be titles."""
    votes = {}
    for separator in "\t;,":
        bare = [_DECIMAL_COMMA.sub("", line) if separator == "," else line for line in lines]
        # What stands in quotes between spaces is one field, whatever it holds.
        widths = [len(_split(re.sub(r'(?<!\S)"(?:[^"]|"")*+"(?!\S)', "x", line).strip(), separator)) for line in bare]
        later = widths[len(widths) // 2 :]
        if 2 * sum(width > 1 for width in later) >= len(later):
            votes[separator] = max(Counter(width for width in widths if width > 1).values())
    # Numbers may be lined up with tabs and spaces, and then two tabs do not enclose an empty field.
    numeric = [line for line in lines if all(map(is_number, line.split()))]
    if 2 * len(numeric) > len(lines) and any(line.split() != line.strip().split("\t") for line in numeric):
        votes.pop("\t", None)
    return max(votes, key=votes.__getitem__, default=SPACES)


def _is_usual_header(row: Row) -> bool:
    return sum(role(field) is not None for field in row.fields) >= 2 and not any(map(is_number, row.fields))


class _Table:
    """The first rows, from which the titles and the header are taken off."""

    def __init__(self, text: Text, request: Request, lines: dict[int, str], respelled: dict[int, str]) -> None:
        self._text, self._request, self._lines = text, request, lines
        self.separator = _find_separator([*respelled.values()])
        left = iter(respelled.items())
        self.rows = [Row(number, _split(line, self.separator, (x for _, x in left))) for number, line in left]
        self._top = self.rows[0].line
        if dialects.may_be_metis([row.fields for row in self.rows]) and request.header is None:
            raise text.error(f"{dialects.METIS}. If it is a row of counts above edges, pass header=True", self._top)
        # The commonest number of fields, without the last columns if they are empty throughout.
        entries = [row for row in self.rows if any(row.fields[1:]) and (request.named or is_number(row.fields[0]))]
        length = Counter(len(row.fields) for row in (entries or self.rows)[::-1]).most_common(1)[0][0]
        usual = (row.fields for row in self.rows if len(row.fields) == length)
        self.width = max(k + 1 for fields in usual for k, field in enumerate(fields) if field or not k)

    def sample(self, names: list[str] | None = None, start: int = 0) -> Sample:
        columns = [[row.fields[k] for row in self.rows[start:] if row.fits(self.width)] for k in range(self.width)]
        kinds = [*map(kind_of, columns)]
        if names and names[0] == dialects.ROW_NAMES:
            columns[0], kinds[0] = [*map(str, range(len(columns[0])))], "integer"
        shown = [line for number, line in self._lines.items() if number >= self._top][:3]
        return Sample(f"{self._text.path}, line {self._top}", names, columns, kinds, shown)

    def take_header(self, header: bool | None) -> list[str] | None:
        """Its names, or none if it does not name every column."""
        rows = self.rows
        full = [k for k, row in enumerate(rows) if row.fits(self.width) and (self.width == 1 or any(row.fields[1:]))]
        start = full[0] if full else 0
        if self.separator == SPACES and header is not False and len(full) > 1 and not _is_usual_header(rows[start]):
            # Here a title may have as many words as the table has columns.
            is_set_off = rows[full[1]].line > rows[full[1] - 1].line + 1
            start = full[1] if _is_usual_header(rows[full[1]]) and (is_set_off or not self._request.named) else start
        has_header = _is_usual_header(rows[start]) or self._stands_over_numbers(start)
        names = self._short_header(start, header) if start and not has_header and header is not False else None
        self._check_titles(start - (names is not None), has_header or bool(header) or names is not None)
        self._top, self.rows = rows[start - (names is not None)].line, rows[start:]
        if names is None and (self._is_header() if header is None else header):
            names, self.rows = rows[start].fields[: self.width], rows[start + 1 :]
        return names

    def _stands_over_numbers(self, start: int) -> bool:
        below = self.sample(start=start + 1).columns
        over_numbers = any(column and 2 * sum(map(is_number, column)) >= len(column) for column in below)
        return over_numbers and all(map(is_word, self.rows[start].fields[: self.width]))

    def _short_header(self, start: int, header: bool | None) -> list[str] | None:
        """For a row above the table that is no title."""
        above, first_column = self.rows[start - 1], self.sample(start=start).columns[0]
        names = [field for field in above.fields if field]
        if header and all(map(is_integer, names)):
            return []
        is_short, is_usual = len(names) == self.width - 1 > 1, all(map(role, names))
        are_quoted = all(self._lines[row.line].startswith('"') for row in self.rows[start - 1 : start + 1])
        counts_rows = len(first_column) > 1 and first_column == [str(k + 1) for k in range(len(first_column))]
        # Between spaces, a title's words look like fields.
        is_delimited = self.separator != SPACES and len(names) > 1
        if is_short and (are_quoted or (counts_rows and (is_usual or is_delimited))) and all(map(is_word, names)):
            return [dialects.ROW_NAMES, *names]
        is_adjacent = self.rows[start].line == above.line + 1
        if header and (self._request.ids is not None or not is_short) and is_adjacent and (is_short or is_usual):
            return []
        if ((is_short or is_delimited) and is_usual) or (is_short and is_adjacent and (counts_rows or header)):
            self._top = above.line
            firsts = range(min(2, self.width - 1))
            choices = ({"header": True, "ids": (k, k + 1), "value": k + 2 < self.width and k + 2} for k in firsts)
            cause = f"the header has {len(names)} fields and the rows have {self.width}"
            self.sample().refuse(self._request, cause, *choices)
        return None

    def _check_titles(self, count: int, has_header: bool) -> None:
        """A line that could be a damaged entry is never dropped."""
        is_set_off = count and self.rows[count].line > self.rows[count - 1].line + 1
        for row in self.rows[:count]:
            if self._request.named:
                is_title = is_set_off or row.fields[0].startswith(("#", "%"))
            else:
                is_title = not is_number(row.fields[0]) or sum(map(is_word, row.fields)) > 1
            if not (is_title or has_header) or not any(map(_TWO_LETTERS.search, row.fields)):
                are_counts = all(map(is_integer, row.fields))
                remedy = "counts, pass header=True" if are_counts else "a title, start it with '# '"
                cause = f"expected {self.width} fields, found {row.excerpt(self.separator)}; if it is {remedy}"
                raise self._text.error(cause, row.line)

    def _is_header(self) -> bool:
        first, below = self.rows[0], self.sample(start=1).columns
        fields, named = first.fields[: self.width], self._request.named
        names = fields if fields[0] else fields[1:]
        if not first.fits(self.width):
            return False
        if not named and self.width > 1 and all(map(role, fields[:2])):  # whatever the other columns are called
            return True
        if not names or not all(is_word(name) or role(name) for name in names):
            return False
        if not named:
            return bool(below[0]) or _is_usual_header(first)
        over_numbers = any(column and all(map(is_number, column)) for column in below)
        recurs = any(field in names for field in chain(*below))
        if not over_numbers:  # "user1 item1" may well be an entry, above "user2 item7"
            recurs = not {*map(stem, names)}.isdisjoint(map(stem, chain(*below)))
        n_usual = sum(role(name) is not None for name in names)
        if not recurs and (n_usual >= 2 or over_numbers):
            return True
        if n_usual >= 2 or self._stands_over_numbers(0) or (n_usual and not recurs):
            self.sample().refuse(self._request, "the first row may be a header or an entry", *HEADER_OR_NOT)
        return False
