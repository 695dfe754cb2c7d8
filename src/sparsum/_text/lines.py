"""A text file, perhaps compressed, read as header lines and then as blocks of bounded size."""

import bz2
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from sparsum._text.progress import open_with_progress
from sparsum._text.scan import Scan

# Real lines hold tens of characters, and a polygon with 100,000 corners still fits.
MAX_LINE = 1 << 20
# Room for tens of billions of entries.
MAX_UNPACKED = 1 << 40
# Header lines are read one at a time, so endless comments must not keep the reader busy.
MAX_HEADER_LINES = 1_000_000
# Characters in a block. SciPy's parser gives each thread 2 MiB, but a block in work takes several times its size.
BLOCK = 1 << 22
# As Python objects, rows take up to a hundred times the memory of their text.
_PIECE = 1 << 17

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_COMMENT = re.compile(r"[%#].*")
# A spreadsheet saves an empty row as its separators.
_BLANK = re.compile(r'[\s,;"\x1a]*+')

Reader = TypeVar("Reader")


def reader_for(path: Path, readers: Mapping[str, Reader]) -> Reader:
    """Look up the suffix of `path`, in any case and under any compression suffix."""
    suffix = (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()
    if suffix not in readers:
        raise ValueError(
            f"{path}: cannot tell the format from the name; expected {' or '.join(readers)}, "
            f"optionally followed by {' or '.join(OPENERS)}"
        )
    return readers[suffix]


def excerpt(text: str) -> str:
    """Quote a piece of a file for a message: short, and with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:40] + "...")


def content(line: str) -> str:
    """Return `line` without its comment, or "" if nothing else is on it."""
    line = _COMMENT.sub("", line)
    return "" if _BLANK.fullmatch(line) else line


class Block:
    """Whole lines without comments. A row is a line that is not blank."""

    def __init__(self, source: "Text", first_line: int, text: str) -> None:
        self.source = source
        self.first_line = first_line
        self.text = _COMMENT.sub("", text) if "%" in text or "#" in text else text
        self.data = self.text.encode()
        self.scan = Scan(self.data)
        n_rows = self.scan.count_rows()
        self.n_rows = sum(1 for _ in self.rows()) if n_rows is None else n_rows

    def rows(self) -> Iterator[tuple[int, str]]:
        """Yield each row with its line number in the file."""
        for number, line in enumerate(io.StringIO(self.text), self.first_line):
            if not _BLANK.fullmatch(line):
                yield number, line

    def pieces(self) -> Iterator["Block"]:
        """Yield the rows again in small blocks, for parsers that make a Python object of each."""
        start, line = 0, self.first_line
        while start < len(self.text):
            end = self.text.find("\n", start + _PIECE) + 1 or len(self.text)
            piece = Block(self.source, line, self.text[start:end])
            start, line = end, line + piece.scan.n_lines
            if piece.n_rows:
                yield piece

    def line_of(self, row: int) -> int:
        if self.n_rows == self.scan.n_lines:  # which spares the wide copy of the text that `rows` makes
            return self.first_line + row
        return next(islice(self.rows(), row, None))[0]

    def error(self, row: int, cause: str) -> ValueError:
        return self.source.error(cause, self.line_of(row))

    def split(self, n_rows: int) -> tuple["Block", "Block"]:
        line = self.line_of(n_rows)
        cut = sum(map(len, islice(io.StringIO(self.text), line - self.first_line)))
        return Block(self.source, self.first_line, self.text[:cut]), Block(self.source, line, self.text[cut:])


class Text:
    """Read with `header_lines`, then `blocks` for each section, then `expect_end`."""

    def __init__(self, path: Path, stream: IO[str], report: Callable[[], None] = lambda: None) -> None:
        self.path = path
        self.line = 0  # the last line taken from the stream
        self.decimal_comma = False  # whether a number so far has shown that a comma is the decimal mark
        self._stream = stream
        self._report = report  # of progress
        self._unpacked = 0
        self._held: Block | None = None

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.path}, line {max(self.line, 1) if line is None else line}: {cause}")

    def header_lines(self) -> Iterator[str]:
        """Yield lines as they are, comments included, for as long as the caller asks."""
        while line := self._read(0):
            self.line += 1
            if self.line > MAX_HEADER_LINES:
                raise self.error(f"the header is longer than the limit of {MAX_HEADER_LINES:,} lines")
            yield line

    def blocks(self, n_rows: int, what: str) -> Iterator[Block]:
        """Yield blocks that hold the next `n_rows` rows; `what` names them in the plural."""
        left = n_rows
        while left:
            block = self._next_block()
            if block is None:
                raise self.error(f"the file ends after {n_rows - left:,} of the {n_rows:,} {what} in its header")
            if block.n_rows > left:
                block, self._held = block.split(left)
            left -= block.n_rows
            yield block

    def rest(self) -> Iterator[Block]:
        """Yield blocks that hold all the rows that are left."""
        while block := self._next_block():
            yield block

    def chunks(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are left as they are, many at a time, with the number of the first."""
        while text := self._read(BLOCK):
            self._report()
            first_line, self.line = self.line + 1, self.line + text.count("\n")
            yield first_line, text

    def expect_end(self, n_rows: int, what: str) -> None:
        if block := self._next_block():
            line, row = next(block.rows())
            raise self.error(f"extra data after the {n_rows:,} {what} in the header: {excerpt(row)}", line)

    def _next_block(self) -> Block | None:
        block, self._held = self._held, None
        while block is None or not block.n_rows:
            text = self._read(BLOCK)
            if not text:
                return None
            self._report()
            block = Block(self, self.line + 1, text)
            self.line += block.scan.n_lines
        return block

    def _read(self, size: int) -> str:
        """Read `size` characters and the rest of the line. The result ends in a newline, or is empty."""
        try:
            text = self._stream.read(size) + self._stream.readline(MAX_LINE + 1)
        except (EOFError, OSError, zlib.error) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            raise self.error(f"cannot unpack the file from here on: {error}", self.line + 1) from None
        if not text:
            return text
        self._unpacked += len(text)
        if not text.endswith("\n"):
            text += "\n"

        def refuse(position: int, cause: str) -> ValueError:
            return self.error(cause, self.line + 1 + text.count("\n", 0, position))

        if "\0" in text:
            raise refuse(text.index("\0"), "found a NUL byte: the file is binary, compressed or UTF-16, not UTF-8 text")
        for probe in range(0, len(text), MAX_LINE):  # a line that is too long covers one of these
            if text.find("\n", probe) - text.rfind("\n", 0, probe) - 1 > MAX_LINE:
                raise refuse(probe, f"the line is longer than the limit of {MAX_LINE:,} characters")
        if self._unpacked > MAX_UNPACKED:
            raise refuse(len(text) - 1, f"the file unpacks to more than the limit of {MAX_UNPACKED:,} characters")
        return text


def decoded(stream: Any) -> IO[str]:
    # Bytes that are not UTF-8 are harmless in a comment, and anywhere else they fail as a number.
    return io.TextIOWrapper(stream, "utf-8-sig", "replace")


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    with open_with_progress(path) as (packed, report):
        unpack = OPENERS.get(path.suffix.lower())
        with decoded(unpack(packed) if unpack else packed) as stream:
            yield Text(path, stream, report)
