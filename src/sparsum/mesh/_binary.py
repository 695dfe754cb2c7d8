"""A binary file, perhaps compressed, seen through a window of bounded size."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sparsum._text import lines as _text
from sparsum._text.progress import open_with_progress

# Bytes held at a time, and so the limit on a record. A polygon with 100,000 corners still fits.
WINDOW = 1 << 20


class Binary:
    """`window` holds the bytes from `position` on. It is short only at the end of the file."""

    def __init__(self, path: Path, stream: IO[Any], report: Callable[[], None]) -> None:
        self.path = path
        self.position = 0
        self.window = b""
        self._stream = stream
        self._report = report  # of progress
        self.advance(0)

    def error(self, cause: str, offset: int = 0) -> ValueError:
        return ValueError(f"{self.path}, byte {self.position + offset}: {cause}")

    def advance(self, n_bytes: int) -> None:
        self.position += n_bytes
        self.window = self.window[n_bytes:]
        if self.position > _text.MAX_UNPACKED:
            raise self.error(f"the file unpacks to more than the limit of {_text.MAX_UNPACKED:,} bytes")
        try:
            self.window += self._stream.read(WINDOW - len(self.window))
        except (EOFError, OSError, zlib.error) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            raise self.error(f"cannot unpack the file from here on: {error}", len(self.window)) from None
        self._report()

    def cut_short(self, found: int, promised: int, what: str) -> ValueError:
        cause = f"the binary file ends after {found:,} of the {promised:,} {what} in its header"
        return self.error(cause, len(self.window))

    def expect_end(self, padding: bytes = b"") -> None:
        rest = self.window.strip(padding) if len(self.window) < WINDOW else self.window
        # Some writers end even a binary file with a newline.
        if rest not in (b"", b"\n", b"\r", b"\r\n"):
            raise self.error("extra data after all that the header announces")


@contextmanager
def open_binary(path: Path) -> Iterator[Binary]:
    with open_with_progress(path) as (packed, report):
        unpack = _text.OPENERS.get(path.suffix.lower())
        with unpack(packed) if unpack else packed as stream:
            yield Binary(path, stream, report)
