"""A process's share of the lines of a text file that several read together."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from sparsum._text import lines as _text
from sparsum._text.lines import MAX_LINE, OPENERS, Block, Text, open_text
from sparsum.io._entries import WHOLE, Share
from sparsum.io._format import Readers

_LINE_END = re.compile(rb"\r\n?|\n")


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
    window = stream.read(MAX_LINE + 3)
    return position - 1 + (end.end() if (end := _LINE_END.search(window)) else len(window))


@contextmanager
def _own_lines(path: Path, share: Share) -> Iterator[IO[bytes]]:
    size = path.stat().st_size
    # A short file is cut into fewer parts, since a number's spelling is judged by the numbers near it.
    parts = min(share.total, size // _text.BLOCK + 1)
    own = Share(share.number, parts).of(size) if share.number < parts else range(0)
    with path.open("rb") as stream:
        start, stop = _line_start(stream, own.start), _line_start(stream, own.stop)
        stream.seek(start)
        yield io.BufferedReader(_Stretch(stream, stop - start))


def shared_blocks(text: Text, readers: Readers) -> Callable[[], Iterator[Block]]:
    """As `text.chunks`, for this process's share. Collective. On several, the result can be called again."""
    share = readers.share
    if share == WHOLE:
        return text.chunks
    counts = readers.gather(readers.step(lambda: _count_lines(text.path, share)))
    return partial(_blocks, text.path, share, sum(counts[: share.number]), text.line)


def _count_lines(path: Path, share: Share) -> int:
    if path.suffix.lower() in OPENERS:
        return 0
    with _own_lines(path, share) as stream:
        lines = io.TextIOWrapper(stream, "latin-1")
        return sum(text.count("\n") for text in iter(lambda: lines.read(_text.BLOCK), ""))


def _blocks(path: Path, share: Share, lines_before: int, head_lines: int) -> Iterator[Block]:
    if path.suffix.lower() in OPENERS:
        # A packed file can be read only from its start, so all unpack it, and they take its chunks in turn.
        with open_text(path) as text:
            yield from islice(_below(text, head_lines), share.number, None, share.total)
    else:
        with _own_lines(path, share) as stream:
            text = Text(path, stream)
            text.line = lines_before
            yield from _below(text, head_lines)


def _below(text: Text, head_lines: int) -> Iterator[Block]:
    for _ in islice(text.header_lines(), max(head_lines - text.line, 0)):
        pass
    return text.chunks()
