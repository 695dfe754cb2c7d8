"""Which columns of a table are ids, and which is the value: what the table plainly says, or else a refusal."""

import operator
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from sparsum._text.lines import excerpt
from sparsum._text.numbers import is_integer, is_number
from sparsum.io._format import Request

_WORDS = {
    "source": "source src from subject start origin citing",
    "target": "target tgt dst dest destination to object end cited",
    "row": "row",
    "col": "col column",
    "user": "user customer",
    "item": "item movie product book song track artist business",
    "head": "head",
    "tail": "tail",
    "relation": "relation rel predicate",
    "value": "weight value val rating count score",
    "measure": "cost distance dist length capacity flow amount price data",
    "date": "timestamp ts date datetime year",
    "time": "time",
    "counter": "id index idx no nr seq rowid",
    "tally": "num number line edge",  # which may number the rows, or be how many there are of something
    "id": "node vertex name entity person u i j k",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
# In the plural, these say how many.
_COUNTS = {"edges", "lines", "times", "years"}
# Words that give each axis its column, in any order. Alone, "head" and "tail" do not: fields differ on their order.
_AXES = "source relation target", "head relation tail", "source target", "row col", "user item"
# So that "userId", "Source Node", "node_1" and "weights" are known too.
_SUFFIX = re.compile(r"(?<=.)(?:node|vertex)?(?:id|idx|index|name)?s?$")
_ENDS_IN_ID = re.compile(r"[\W_](?i:id)$|[a-z]I[dD]$")
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_DIGITS = re.compile(r"\d+")
_UNNAMED = re.compile(r"(?:Unnamed: 0)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|\d\d?:\d\d.*")
# Unix time from 1973 to 2096, in seconds down to nanoseconds, or a date such as 20240131.
_EPOCH = re.compile(r"(?:[1-9]|[1-3]\d)\d{8}(?:\d{3}){0,3}(?:[.,]\d+)?|(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d")
_MISSING = {"na", "n/a", "null", "none"}
TRUTHS = {"true": "1", "false": "0"}
# A column that counts up through fewer rows than this may as well be the nodes of a path.
_FEWEST_COUNTED = 5


class AmbiguityError(ValueError):
    """The command line words the `choices` as flags."""

    cause: str
    choices: Sequence[dict[str, Any]]


class Sample(NamedTuple):
    """The start of a table."""

    where: str  # for messages
    header: list[str] | None
    columns: list[list[str]]
    kinds: list[str]
    shown: list[str]  # the first rows, as the file has them

    def refuse(self, request: Request, cause: str, *choices: dict[str, Any]) -> NoReturn:
        function = "load_labelled" if request.named else "load"
        calls = (f"{function}(..., {', '.join(f'{k}={v!r}' for k, v in choice.items())})" for choice in choices)
        cause = f"{self.where}: {cause}. The table starts {', '.join(map(excerpt, self.shown))}"
        error = AmbiguityError(f"{cause}. Call {' or '.join(calls)}")
        error.cause, error.choices = cause, choices
        raise error


def role(name: str) -> str | None:
    """What a header's word says of its column, if it is a usual one."""
    if name.lower() in _COUNTS:
        return "measure"
    word = _NOT_LETTERS.sub("", name.lower())
    known = _ROLES.get(word) or _ROLES.get(_SUFFIX.sub("", word, count=1))
    if known == "tally" and word.endswith(("id", "idx", "index")):
        return "counter"
    return known or ("id" if _ENDS_IN_ID.search(name) else "counter" if name == "#" else None)


def stem(name: str) -> str:
    """The same for names that differ only in their numbers."""
    return _DIGITS.sub("0", name)


def is_word(field: str) -> bool:
    """Whether `field` is text, and neither a number nor a damaged or missing one."""
    return field.lstrip("#%_/<([")[:1].isalpha() and not is_number(field) and field.lower() not in _MISSING


def kind_of(fields: Sequence[str]) -> str:
    """Whatever is not plainly something else is "real", so that damaged values are refused and never skipped."""
    filled = [field for field in fields if field]
    if filled and all(field.lower() in TRUTHS for field in filled):
        return "truth"
    if filled and all(map(_DATE.fullmatch, filled)):
        return "date"
    # 0 and -1 stand for a time that is not known.
    if (known := [field for field in filled if field not in ("0", "-1")]) and all(map(_EPOCH.fullmatch, known)):
        return "epoch"
    if filled and all(map(is_integer, filled)):
        return "integer"
    words = [*filter(is_word, filled)]
    marks_missing = len(set(words)) == 1 and any(map(is_number, filled))  # as "unknown" does among numbers
    return "text" if 2 * len(words) > len(filled) and not marks_missing else "real"


def position(request: Request, sample: Sample, column: int | str) -> int:
    header, width = sample.header or [], len(sample.kinds)
    if isinstance(column, str):
        if header.count(column) != 1:
            found = ", ".join(map(excerpt, header[:20])) or "no names"
            raise ValueError(f"{request.path}: expected one column named {column!r}, but the header has {found}")
        return header.index(column)
    if not -width <= operator.index(column) < width:
        raise ValueError(f"{request.path}: there is no column {column}; the table has columns 0..{width - 1}")
    return operator.index(column) % width


class Choice:
    """The `ids` and the `value`, which is None for ones."""

    def __init__(self, request: Request, sample: Sample) -> None:
        self._request, self._sample = request, sample
        self._names = sample.header or ["?"] * len(sample.kinds)
        self._roles = [role(name) for name in self._names]
        self.ids: tuple[int, ...] = ()
        given = request.value
        self.value = None if given is None or given is False else position(request, sample, given)
        if request.ids is not None:
            self.ids = tuple(position(request, sample, column) for column in request.ids)
        else:
            self.ids = self._ids_by_role() or self._leading_ids()
        if len({*self.ids, self.value}) <= len(self.ids):
            raise ValueError(f"{request.path}: ids={request.ids} and value={given!r} use a column twice")
        if given is None:
            self.value = self._only_value()
        ends = {self._roles[self.ids[0]], self._roles[self.ids[-1]]}
        self.has_users = len(ends) == 2 and bool(ends & {"user", "item"})

    def check_index(self, k: int) -> None:
        """A pandas index may hold ids, as after `set_index`, or only label the rows."""
        if not (self._ids_by_role() or (k not in self.ids and self._is_pair(*self.ids[:2]))):
            others = [other for other in range(len(self._names)) if other not in (k, self.value)]
            value = None if self.value == k else self.value
            values = [*(other for other in others[1:] if self._sample.kinds[other] not in ("text", "date")), value]
            choices = [self._choice((k, others[0]), values[0])]
            if len(others) > 1:
                choices.append(self._choice(others[:2], value))
            self._refuse(k, "is the index, which may or may not hold ids", choices)

    def _ids_by_role(self) -> tuple[int, ...] | None:
        roles = [None if k == self.value else each for k, each in enumerate(self._roles)]
        for axes in map(str.split, _AXES):
            if all(roles.count(axis) == 1 for axis in axes):
                return tuple(map(roles.index, axes))
        return None

    def _leading_ids(self) -> tuple[int, ...]:
        kinds, roles, named = self._sample.kinds, self._roles, self._request.named
        free = [k for k in range(len(kinds)) if k != self.value]
        if len(free) < 2:
            raise ValueError(f"{self._sample.where}: expected two ids on a row, between tabs, ';', ',' or spaces")
        if len(free) > 2 and _UNNAMED.fullmatch(self._names[free[0]]):  # as pandas and R write their rows' numbers
            if not self._numbers_the_rows(free[0]):
                self._doubt_ids(free, "has no name")
            del free[0]
        if len(others := [k for k in free if roles[k] != "value"]) >= 2:
            free = others
        first, second, *rest = free
        if not rest and roles[second] == "value" and kinds[second] != "text" and self.value is None:
            choices = self._choice((first,), second), self._choice((first, second), None)
            self._refuse(second, "may or may not hold ids", choices)
        if rest and not self._is_pair(first, second):
            labels_rows = roles[first] in ("counter", "tally", "date") and self._is_skipped(first)
            if labels_rows and self._is_pair(second, rest[0]):
                first, second, *rest = free[1:]
            elif self._sample.header and self._may_be_no_id(first, second, rest[0]):
                self._doubt_ids(free, "may or may not hold ids")
        if named and rest and kinds[rest[0]] == "text":
            return first, second, rest[0]
        if named and rest and self._may_be_numbered_triples(first, second, rest[0]):
            self._doubt_value((first, second), rest[:1])
        return first, second

    def _is_pair(self, a: int, b: int) -> bool:
        """Such as node1 and node2, or u and v."""
        first, second = self._names[a].lower(), self._names[b].lower()
        follows = first[:-1] == second[:-1] and bool(first and second) and ord(second[-1]) - ord(first[-1]) == 1
        return follows or {self._roles[a], self._roles[b]} == {"head", "tail"}

    def _may_be_no_id(self, first: int, second: int, third: int) -> bool:
        kinds, roles, numbers = self._sample.kinds, self._roles, self._sample.columns[first]
        if {roles[first], roles[second]} & {"measure", "date", "time"} or self._is_pair(second, third):
            return True
        counts_up = kinds[first] == "integer" and len(numbers) >= _FEWEST_COUNTED and all(numbers)
        counts_up = counts_up and all(int(b) - int(a) == 1 for a, b in pairwise(numbers))
        could_be_id = kinds[third] in ("integer", "text") and roles[third] not in ("measure", "date", "time")
        return could_be_id and (counts_up or roles[first] in ("counter", "tally", "row"))

    def _may_be_numbered_triples(self, head: int, relation: int, tail: int) -> bool:
        """As WordNet's are. A rating or a count is seldom as long as the ids beside it."""
        kinds, columns = self._sample.kinds, self._sample.columns
        digits = {max(map(len, columns[k]), default=0) for k in (head, tail)}
        is_alike = (kinds[head], kinds[relation], kinds[tail]) == ("integer", "text", "integer") and len(digits) == 1
        return is_alike and min(digits) > 3 and self._roles[tail] not in ("value", "measure")

    def _numbers_the_rows(self, k: int) -> bool:
        fields = self._sample.columns[k]
        return len(set(fields)) == len(fields) and (not fields or self._sample.kinds[k] == "integer")

    def _is_skipped(self, k: int) -> bool:
        """Whether a column says that it is no value."""
        kind, said = self._sample.kinds[k], self._roles[k]
        # The place after the ids is the value's, unless another column is called so.
        is_counter = said == "counter" or (
            said == "tally" and (k <= min(self.ids, default=k) or "value" in self._roles)
        )
        if is_counter or _UNNAMED.fullmatch(self._names[k]):
            return kind == "text" or self._numbers_the_rows(k) or not any(self._sample.columns[k])
        if said == "date" or kind == "date" or (said == "time" and kind == "epoch"):
            return said not in ("value", "measure")
        # With no header, text where a value belongs is a damaged value.
        is_next = not self._sample.header and self._request.ids is None and k - 1 in self.ids
        return kind == "text" and said not in ("value", "measure") and not is_next

    def _only_value(self) -> int | None:
        rest = [k for k in range(len(self._names)) if k not in self.ids and not self._is_skipped(k)]
        called_so = [k for k in rest if self._roles[k] == "value"]
        if len(called_so) == 1:
            axes = [k for k in rest if k < called_so[0] and self._may_be_axis(k)]
            if axes and self._request.ids is None:
                choices = [self._choice(ids, called_so[0]) for ids in (self.ids, (*self.ids, *axes))]
                self._refuse(axes[0], "may or may not hold ids", choices)
            return called_so[0]
        if len(rest) > 1 or (rest and self._may_be_no_value(rest[0])):
            self._doubt_value(self.ids, called_so or rest)
        return rest[0] if rest else None

    def _may_be_axis(self, k: int) -> bool:
        kind, said = self._sample.kinds[k], self._roles[k]
        return (kind == "integer" and said not in ("measure", "time")) or (kind == "epoch" and said == "id")

    def _may_be_no_value(self, k: int) -> bool:
        kind, said = self._sample.kinds[k], self._roles[k]
        if said == "measure" or kind not in ("integer", "epoch"):
            return said == "time"
        may_number_rows = (said == "tally" or k < max(self.ids)) and self._numbers_the_rows(k)
        return kind == "epoch" or said not in (None, "tally") or may_number_rows

    def _called(self, k: int) -> int | str:
        name = self._names[k]
        return name if self._sample.header and name and self._names.count(name) == 1 else k

    def _choice(self, ids: Sequence[int], value: int | None) -> dict[str, Any]:
        return {"ids": tuple(map(self._called, ids)), "value": False if value is None else self._called(value)}

    def _refuse(self, k: int, doubt: str, choices: Sequence[dict[str, Any]]) -> NoReturn:
        self._sample.refuse(self._request, f"column {self._called(k)!r} {doubt}", *choices)

    def _doubt_ids(self, free: list[int], what: str) -> NoReturn:
        numeric = [k for k in range(len(self._names)) if self._sample.kinds[k] not in ("text", "date")]
        choices = []
        for ids in (free[:2], free[1:3]):
            values = [k for k in numeric if k not in ids and (k > ids[1] or self._roles[k] in ("value", "measure"))]
            choices.append(self._choice(ids, next(iter(values), None) if self._request.value is None else self.value))
        self._refuse(free[0], what, choices)

    def _doubt_value(self, ids: tuple[int, ...], values: list[int]) -> NoReturn:
        choices = [self._choice(ids, k) for k in [*values[:3], None]]
        if self._sample.kinds[values[0]] == "integer" and self._request.ids is None:
            choices.append(self._choice((*ids, values[0]), values[1] if len(values) > 1 else None))
        listed = " or ".join(repr(self._called(k)) for k in values[:3])
        self._sample.refuse(self._request, f"column {listed} may or may not be the value", *choices)
