"""A process's share of the lines of a text file that several read together."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from sparsum._text import lines as _text
from sparsum._text.lines import MAX_LINE, OPENERS, Text, decoded, open_text
from sparsum.io._entries import Share

_LINE_END = re.compile(rb"\r\n?|\n")
# UTF-8 takes up to four bytes a character.
_LONGEST_LINE_BYTES = 4 * MAX_LINE + 2


class _Stretch(io.RawIOBase):
    """The next `size` bytes of a stream."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream, self._left = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


def _line_start(stream: IO[bytes], position: int) -> int:
    """The first from `position` on. A line that is too long is cut, and its reader refuses it."""
    if not position:
        return 0
    stream.seek(position - 1)
    window = stream.read(_LONGEST_LINE_BYTES)
    return position - 1 + (end.end() if (end := _LINE_END.search(window)) else len(window))


@contextmanager
def _own_lines(path: Path, share: Share) -> Iterator[IO[str]]:
    size = path.stat().st_size
    # A short file is cut into fewer parts, since a number's spelling is judged by the numbers near it.
    parts = min(share.total, size // _text.BLOCK + 1)
    own = Share(share.number, parts).of(size) if share.number < parts else range(0)
    with path.open("rb") as stream:
        start, stop = _line_start(stream, own.start), _line_start(stream, own.stop)
        stream.seek(start)
        yield decoded(io.BufferedReader(_Stretch(stream, stop - start)))


def count_lines(path: Path, share: Share) -> int:
    """The line ends in a share. The sum over the earlier shares is what `shared_chunks` needs."""
    if path.suffix.lower() in OPENERS:
        return 0
    with _own_lines(path, share) as stream:
        return sum(text.count("\n") for text in iter(lambda: stream.read(_text.BLOCK), ""))


def shared_chunks(path: Path, share: Share, lines_before: int, head_lines: int) -> Iterator[tuple[int, str]]:
    """As `Text.chunks`, for the lines of a share that lie below the file's first `head_lines`."""
    if path.suffix.lower() in OPENERS:
        # A packed file can be read only from its start, so all unpack it, and they take its chunks in turn.
        with open_text(path) as text:
            yield from islice(_below(text, head_lines), share.number, None, share.total)
    else:
        with _own_lines(path, share) as stream:
            text = Text(path, stream)
            text.line = lines_before
            yield from _below(text, head_lines)


def _below(text: Text, head_lines: int) -> Iterator[tuple[int, str]]:
    for _ in islice(text.header_lines(), max(head_lines - text.line, 0)):
        pass
    return text.chunks()
