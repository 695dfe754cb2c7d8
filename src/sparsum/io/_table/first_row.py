"""Headers that pass for entries until the whole file has been read."""

import re

from sparsum._text.numbers import is_integer
from sparsum.io._format import Contents, Request
from sparsum.io._table.columns import Sample, is_word, stem
from sparsum.io._table.head import HEADER_OR_NOT

_TWO_DIGITS = re.compile(r"\d\d")


def check_first_row(request: Request, sample: Sample, contents: Contents, count: int) -> None:
    """`count` is of the file's rows, the first included."""
    if count < 2 or len(sample.columns[0]) < 2:
        return
    if _may_be_counts(sample, count - 1):
        cause = "the first row may be an entry, or the counts that start a METIS file and some edge lists"
        sample.refuse(request, cause, *HEADER_OR_NOT)
    if request.named and _may_name_columns(sample) and _has_names_of_its_own(contents):
        cause = "no other row uses the names of the first, so it may be a header or an entry"
        sample.refuse(request, cause, *HEADER_OR_NOT)


def _may_be_counts(sample: Sample, n_below: int) -> bool:
    """Of rows, columns and entries, or of nodes and edges."""
    fields = [*sample.columns[:2], sample.columns[-1][:1]]
    if not all(is_integer(field) and len(field) < 19 for column in fields for field in column):
        return False
    (n_rows, *rows), (n_cols, *cols), (n_entries,) = ([*map(int, column)] for column in fields)
    if len(sample.columns) > 2:
        return n_entries == n_below and _fit(rows, n_rows) and _fit(cols, n_cols)
    # METIS has a line for each node. An edge list may hold each edge both ways, which only a short one shows here.
    may_list_twice = n_rows == n_below or len(rows) < n_below or sorted(rows) == sorted(cols)
    return (n_entries == n_below or (may_list_twice and 2 * n_entries == n_below)) and _fit(rows + cols, n_rows)


def _fit(ids: list[int], size: int) -> bool:
    """Whether they count from 0 or from 1."""
    return max(ids) <= size - (0 in ids)


def _may_name_columns(sample: Sample) -> bool:
    first, second = ([column[row] for column in sample.columns] for row in (0, 1))
    if first == [*map(str, range(len(first)))]:  # as pandas heads columns that have no names
        return is_word(second[0])
    # A code such as P04637, above others of its form, is plainly an entry.
    is_code = (_TWO_DIGITS.search(top) and stem(top) in map(stem, below) for top, *below in sample.columns)
    return all(map(is_word, first)) and not any(is_code) and not first[0].startswith("(")


def _has_names_of_its_own(contents: Contents) -> bool:
    """Names are numbered as they appear, so the first row has the lowest numbers of each list."""
    axes = list(zip(contents.entries.indices, contents.labels, strict=True))
    return all(index[1:].min() > max(other[0] for other, names in axes if names is own) for index, own in axes)
