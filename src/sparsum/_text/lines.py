"""A text file, perhaps compressed, read as header lines and then as blocks of bounded size."""

import bz2
import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

import numpy as np

from sparsum._text.progress import open_with_progress

# In bytes. Real lines hold tens, and a polygon with 100,000 corners still fits.
MAX_LINE = 1 << 20
# Room for tens of billions of entries.
MAX_UNPACKED = 1 << 40
# Header lines are read one at a time, so endless comments must not keep the reader busy.
MAX_HEADER_LINES = 1_000_000
# Bytes that a thread parses at a time. Smaller blocks are slower, and one in work takes several times its size.
BLOCK = 1 << 22
# As Python objects, rows take up to a hundred times the memory of their text.
_PIECE = 1 << 17
# C programs pad titles, and end files, with NULs. A whole sector of them is a hole that a crash left.
_MOST_NULS = 511

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
PACKERS: dict[str, Callable[[BinaryIO], Any]] = {
    # The gzip program's level. With no name and no time in the header, equal tensors give equal files.
    ".gz": lambda stream: gzip.GzipFile("", "wb", 6, stream, mtime=0),
    ".bz2": lambda stream: bz2.BZ2File(stream, "wb"),
}
_COMMENT = re.compile(r"[%#].*")
# A spreadsheet saves an empty row as its separators.
_BLANK = re.compile(r'[\s,;"\x1a]*+')
_BLANK_LINE = re.compile(r'\n(?:[^\S\n]|[,;"\x1a])*+(?=\n)')
_TITLE = re.compile(rb"^[ \t]*+(?:[#%]|(?:end ?)?solid|comment|obj_info|[og] ).*", re.MULTILINE | re.IGNORECASE)

Reader = TypeVar("Reader")


def suffix_of(path: Path) -> str:
    """In lower case, and under any compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def reader_for(path: Path, readers: Mapping[str, Reader]) -> Reader:
    if suffix_of(path) not in readers:
        raise ValueError(
            f"{path}: cannot tell the format from the name; expected {' or '.join(readers)}, "
            f"optionally followed by {' or '.join(OPENERS)}"
        )
    return readers[suffix_of(path)]


def excerpt(text: str) -> str:
    """Quote a piece of a file for a message: short, and with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:40] + "...")


def is_blank(line: str) -> bool:
    return _BLANK.fullmatch(line) is not None


def content(line: str) -> str:
    """Return `line` without its comment, or "" if nothing else is on it."""
    line = _COMMENT.sub("", line)
    return "" if is_blank(line) else line


def decoded(data: bytes) -> str:
    # Bytes that are not UTF-8 are harmless in a comment, and anywhere else they fail as a number or a name.
    return data.decode(errors="replace")


class Block:
    """Whole lines, each ended by a line feed. A row is a line that holds more than a comment."""

    def __init__(self, source: "Text", first_line: int, data: bytes) -> None:
        self.source, self.first_line, self.data = source, first_line, data
        self.n_lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    @cached_property
    def text(self) -> str:
        """The lines without their comments."""
        text = decoded(self.data)
        return _COMMENT.sub("", text) if "%" in text or "#" in text else text

    @cached_property
    def n_rows(self) -> int:
        return self.n_lines - len(_BLANK_LINE.findall("\n" + self.text))

    def rows(self) -> Iterator[tuple[int, str]]:
        """Yield each row with its line number in the file."""
        return (row for row in enumerate(io.StringIO(self.text), self.first_line) if not is_blank(row[1]))

    def pieces(self) -> Iterator["Block"]:
        """Yield the rows again in small blocks, for parsers that make a Python object of each."""
        start, line = 0, self.first_line
        while start < len(self.data):
            end = self.data.find(b"\n", start + _PIECE) + 1 or len(self.data)
            piece = Block(self.source, line, self.data[start:end])
            start, line = end, line + piece.n_lines
            if piece.n_rows:
                yield piece

    def line_of(self, row: int) -> int:
        return next(islice(self.rows(), row, None))[0]

    def error(self, row: int, cause: str) -> ValueError:
        return self.source.error(cause, self.line_of(row))

    def split(self, n_rows: int) -> tuple["Block", "Block"]:
        line = self.line_of(n_rows)
        cut = sum(map(len, islice(io.BytesIO(self.data), line - self.first_line)))
        return Block(self.source, self.first_line, self.data[:cut]), Block(self.source, line, self.data[cut:])


class Text:
    """Read with `header_lines`, then `blocks` for each section, then `expect_end`."""

    def __init__(self, path: Path, stream: IO[bytes], report: Callable[[], None] = lambda: None) -> None:
        self.path = path
        self.line = 0  # the last line handed out
        self.decimal_comma = False  # whether a number so far has shown that a comma is the decimal mark
        self._stream = stream
        self._report = report  # of progress
        self._unpacked = 0
        self._lines = io.BytesIO()  # whole lines that are read, and not yet handed out
        self._begun = b""  # the start of the line after them

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.path}, line {max(self.line, 1) if line is None else line}: {cause}")

    def header_lines(self) -> Iterator[str]:
        """Yield lines as they are, comments included, for as long as the caller asks."""
        while True:
            if not (line := self._lines.readline()):
                self._lines = io.BytesIO(self._read())
                if not (line := self._lines.readline()):
                    return
            self.line += 1
            if self.line > MAX_HEADER_LINES:
                raise self.error(f"the header is longer than the limit of {MAX_HEADER_LINES:,} lines")
            yield decoded(line)

    def put_back(self, lines: list[str]) -> None:
        """Undo the last few `header_lines`."""
        self._lines, self.line = io.BytesIO("".join(lines).encode() + self._lines.read()), self.line - len(lines)

    def chunks(self) -> Iterator[Block]:
        """Yield all the lines that are left, many at a time."""
        while data := self._lines.read() or self._read():
            block = Block(self, self.line + 1, data)
            self.line += block.n_lines
            yield block

    def rest(self) -> Iterator[Block]:
        """Yield blocks that hold all the rows that are left."""
        return (block for block in self.chunks() if block.n_rows)

    def blocks(self, n_rows: int, what: str) -> Iterator[Block]:
        """Yield blocks that hold the next `n_rows` rows; `what` names them in the plural."""
        left = n_rows
        while left:
            if (block := next(self.rest(), None)) is None:
                raise self.error(f"the file ends after {n_rows - left:,} of the {n_rows:,} {what} in its header")
            if block.n_rows > left:
                block, after = block.split(left)
                self._lines, self.line = io.BytesIO(after.data), after.first_line - 1
            left -= block.n_rows
            yield block

    def expect_end(self, n_rows: int, what: str) -> None:
        for block in self.rest():
            line, row = next(block.rows())
            raise self.error(f"extra data after the {n_rows:,} {what} in the header: {excerpt(row)}", line)

    def _unpack(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except (EOFError, OSError, zlib.error) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            raise self.error(f"cannot unpack the file from here on: {error}", self.line + 1) from None
        self._report()
        return data

    def _read(self) -> bytes:
        """The next whole lines, or nothing at the end. They stay bytes, since decoding would cost a fifth of a load."""
        data, cut = self._begun, 0
        while not cut:
            more = self._unpack(size := max(BLOCK, len(data)))
            if len(more) < size:
                data += more
                data, self._begun = data[:-_MOST_NULS] + data[-_MOST_NULS:].rstrip(b"\0"), b""
                break
            # A CR at the very end may be half of a CRLF.
            cut = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1 or len(more) * (len(data) > MAX_LINE)
            data, self._begun = b"".join([data, memoryview(more)[: cut or None]]), more[cut:]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if data and not data.endswith(b"\n"):
            data += b"\n"
        return self._checked(data if self.line else data.removeprefix(codecs.BOM_UTF8))

    def _checked(self, data: bytes) -> bytes:
        def refuse(position: int, cause: str) -> ValueError:
            return self.error(cause, self.line + 1 + data.count(b"\n", 0, position))

        if b"\0" in data:
            data = _TITLE.sub(lambda title: title[0].replace(b"\0", b" ", _MOST_NULS), data)
            if (position := data.find(b"\0")) >= 0:
                raise refuse(position, "found a NUL byte: the file is binary, compressed or UTF-16, not UTF-8 text")
        for probe in range(0, len(data), MAX_LINE):  # a line that is too long covers one of these
            if data.find(b"\n", probe) - data.rfind(b"\n", 0, probe) - 1 > MAX_LINE:
                raise refuse(probe, f"the line is longer than the limit of {MAX_LINE:,} bytes")
        self._unpacked += len(data)
        if self._unpacked > MAX_UNPACKED:
            raise refuse(len(data) - 1, f"the file unpacks to more than the limit of {MAX_UNPACKED:,} bytes")
        return data


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    with open_with_progress(path) as (packed, report):
        unpack = OPENERS.get(path.suffix.lower())
        with unpack(packed) if unpack else packed as stream:
            yield Text(path, stream, report)
