"""A progress bar for a long read, on a terminal only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# A load that is over within this many seconds shows nothing.
DELAY = 1.0


@contextmanager
def open_with_progress(path: Path) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
    """Yield the file's bytes, and a function that moves the bar to the position reached in them."""
    with path.open("rb") as stream:
        # Even a disabled bar would start a thread.
        if not (sys.stderr and sys.stderr.isatty() and stream.seekable()):
            yield stream, lambda: None
            return
        from tqdm import tqdm

        name = path.name if path.name.isprintable() else repr(path.name)
        size = os.fstat(stream.fileno()).st_size
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, delay=DELAY, leave=False) as bar:
            yield stream, lambda: bar.update(max(stream.tell() - bar.n, 0))
