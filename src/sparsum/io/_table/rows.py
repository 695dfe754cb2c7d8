"""Lines of a delimited file to rows of fields."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from sparsum._text.lines import Text, excerpt, is_blank

# The separator that stands for any run of spaces and tabs.
SPACES = " "

# A name may begin with a comment mark, as a hashtag does, so among names the mark must stand alone.
_COMMENT_AMONG_NAMES = re.compile(r"^[^\S\n]*+[#%]++(?:\s|$)", re.MULTILINE)
# A spreadsheet's error, such as #N/A or #DIV/0!, is a damaged entry and no comment. Nor is a mark that
# further fields follow, as in "0,1,room #4,2".
_COMMENT_AMONG_NUMBERS = re.compile(
    r'^[ \t"]*+(?!#N/A\b|#[A-Z/0]++[!?])[#%].*+|(?: #|\t# | % (?=\w))(?:[^"\n\t,;]|[,;] )*+[\t ,;]*+$', re.MULTILINE
)
# str.split would also cut a name at a no-break space.
_WORD = re.compile(r"[^ \t\n]+")


class Row(NamedTuple):
    line: int
    fields: list[str]

    def fits(self, width: int) -> bool:
        """Whether the row has `width` fields, apart from empty ones after them."""
        return len(self.fields) >= width and not any(self.fields[width:])

    def excerpt(self, separator: str) -> str:
        return excerpt(separator.join(self.fields))


def without_comments(text: str) -> str:
    """Drop the comments from lines whose ids are numbers. The lines keep their places."""
    return _COMMENT_AMONG_NUMBERS.sub("", text) if "#" in text or "%" in text else text


def has_comment(lines: str) -> bool:
    return _COMMENT_AMONG_NAMES.search(lines) is not None


def split_line(line: str, separator: str, more: Iterable[str] = ()) -> list[str]:
    """Split `line` as CSV. A quoted field may go on into `more`. Raises `csv.Error` at a stray quote."""
    if '"' in line:
        if separator in ",;":
            reader = csv.reader(chain([line], more), delimiter=separator, skipinitialspace=True, strict=True)
            return [field.strip() for field in next(reader)]
        spaced = line.replace("\t", " ").strip() if separator == SPACES else line
        try:
            reader = csv.reader([spaced], delimiter=separator, skipinitialspace=True, strict=True)
            return [field.strip() for field in next(reader)]
        except csv.Error:
            pass  # these files are mostly written with no quoting, so the quote belongs to a name
    return [field.strip() for field in (_WORD.findall(line) if separator == SPACES else line.split(separator))]


def split_lines(
    source: Text, lines: Iterator[tuple[int, str]], more: Iterator[str], separator: str, width: int
) -> Iterator[Row]:
    """Yield the rows of a file's body, each of which must have `width` fields."""
    for number, line in lines:
        if is_blank(line):
            continue
        if has_comment(line):
            if separator != SPACES and Row(number, line.rstrip().split(separator)).fits(width):
                cause = f"{excerpt(line)} may be a comment or an entry; remove it, or put its first name in quotes"
                raise source.error(cause, number)
            continue
        try:
            row = Row(number, split_line(line, separator, more))
        except csv.Error as error:
            cause = f"cannot split {excerpt(line)} ({error}); close each quote, and double a quote inside a name"
            raise source.error(cause, number) from None
        if not row.fits(width):
            raise source.error(f"expected {width} fields, found {len(row.fields)}: {excerpt(line)}", number)
        yield row
