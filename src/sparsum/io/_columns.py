"""Which columns of a table are ids and which is the value, from its header's words and its first rows."""

import re
from collections.abc import Sequence

from sparsum._text.numbers import is_number
from sparsum.io._rows import Row

_WORDS = {
    "source": "source src from fromnode head subject start origin citing row",
    "target": "target tgt dst dest destination to tonode tail object end cited col column",
    "user": "user customer",
    "item": "item movie product book song track artist business",
    "relation": "relation rel predicate",
    "value": "weight value val rating count score",
    "time": "time timestamp ts date datetime year",
    "id": "id index node vertex name entity person u v i j",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
# So that "userId", "Source Node", "node_1" and "weights" are known too.
_SUFFIX = re.compile(r"(?<=.)(?:node|vertex)?(?:id|idx|index|name)?s?$")
_NOT_LETTERS = re.compile(r"[\W\d_]+")
# A date, a time of day, or Unix time since 1973 in seconds or milliseconds.
_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|\d\d?:\d\d.*|[1-9]\d{8,12}(?:[.,]\d+)?")
_ROW_NUMBERS = {"", "index", "unnamed", "edgeid", "rowid"}
_MISSING = {"na", "n/a", "null", "none"}


def role(name: str) -> str | None:
    """Return what a header's word says of its column, if it is a usual one."""
    word = _NOT_LETTERS.sub("", name.lower())
    return _ROLES.get(word) or _ROLES.get(_SUFFIX.sub("", word, count=1))


def is_word(field: str) -> bool:
    """Whether `field` is text, and neither a number nor a damaged or missing one."""
    return field.lstrip("#%_/<([")[:1].isalpha() and not is_number(field) and field.lower() not in _MISSING


def holds_words(rows: Sequence[Row], column: int) -> bool:
    filled = [row.fields[column] for row in rows if row.fields[column]]
    return not filled or 2 * sum(map(is_word, filled)) > len(filled)


def holds_numbers(rows: Sequence[Row], column: int) -> bool:
    return 2 * sum(is_number(row.fields[column]) for row in rows) >= len(rows)


def candidates(header: Sequence[str] | None, rows: Sequence[Row], width: int) -> list[int]:
    """Return the columns that are neither times nor row numbers, such as pandas and R write first."""
    if header:
        first = int(width > 2 and _NOT_LETTERS.sub("", header[0].lower()) in _ROW_NUMBERS and not header[0].isdigit())
        return [k for k in range(first, width) if k < 2 or role(header[k]) != "time"]

    def holds_times(k: int) -> bool:  # a large number in the third column is as likely to be a weight
        return all(_TIME.fullmatch(row.fields[k]) and (k > 2 or not is_number(row.fields[k])) for row in rows)

    return [k for k in range(width) if k < 2 or not holds_times(k)]


def may_be_duration(header: Sequence[str] | None, rows: Sequence[Row]) -> bool:
    """Whether a column called "time" holds plain numbers, which may as well be the edges' costs."""
    columns = [k for k, name in enumerate(header or ()) if name.lower() == "time"]
    return any(is_number(row.fields[k]) and not _TIME.fullmatch(row.fields[k]) for row in rows for k in columns)


def may_be_row_numbers(header: Sequence[str] | None, ids: tuple[int, ...]) -> bool:
    """Whether the first id column, called "id", could be dropped and still leave two."""
    if not header or ids[0] or header[0].lower() != "id":
        return False
    return sum(role(name) not in ("value", "time") for name in header[1:]) >= 2


def find_ids(header: Sequence[str] | None, rows: Sequence[Row], columns: list[int], *, named: bool) -> tuple[int, ...]:
    roles = [role(name) for name in header or ()]
    for pattern in (("source", "relation", "target"), ("source", "target"), ("user", "item")):
        if (named or len(pattern) == 2) and all(roles.count(part) == 1 for part in pattern):
            return tuple(map(roles.index, pattern))
    columns = [k for k in columns if not roles or roles[k] not in ("value", "time")]
    is_triple = named and len(columns) > 2 and not holds_numbers(rows, columns[2])
    return tuple(columns[: 3 if is_triple else 2])


def find_values(header: Sequence[str] | None, rows: Sequence[Row], columns: list[int]) -> list[int]:
    """Return those of `columns` that could be the value."""
    if not header:
        return columns[:1] + [k for k in columns[1:] if not holds_words(rows, k)]
    called_so = [k for k in columns if role(header[k]) == "value"]
    return called_so or [k for k in columns if role(header[k]) not in ("id", "time") and not holds_words(rows, k)]
