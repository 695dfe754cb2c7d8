"""A progress bar for long work, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparsum._text.progress import DELAY

# Fewer operations than this are over before a bar would show, and making one starts a thread.
LEAST_WORK = 1e9


@contextmanager
def progress(description: str, work: float) -> Iterator[Callable[[float], object] | None]:
    """Yield a function that takes the fraction done, or None if nobody is watching."""
    if work < LEAST_WORK or not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=description, total=100, bar_format=layout, delay=DELAY, leave=False) as bar:
        yield lambda fraction: bar.update(int(100 * fraction) - bar.n)
