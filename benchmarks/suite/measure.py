"""Times, memory and tables."""

import ctypes
import math
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

# A call is repeated for this long, and its best time counts.
SECONDS = 0.15
# Far beyond any cache.
STREAM_ELEMENTS = 1 << 26


def best_seconds(call, prepare=tuple):
    """`prepare` makes the arguments of each call, and is not timed."""
    call(*prepare())
    best, repeats, deadline = math.inf, 0, time.perf_counter() + SECONDS
    while repeats < 3 or time.perf_counter() < deadline:
        arguments = prepare()
        start = time.perf_counter()
        call(*arguments)
        best, repeats = min(best, time.perf_counter() - start), repeats + 1
    return best


def peak_bytes(call, *arguments):
    """How far the call raises the process's resident memory. It needs Linux, and is NaN elsewhere."""
    folder = Path("/proc/self")
    if not folder.exists():
        return math.nan

    def status(field):
        return 1024 * int((folder / "status").read_text().partition(field + ":")[2].split()[0])

    # Otherwise the call would reuse memory that the C library has kept.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    (folder / "clear_refs").write_text("5")
    before = status("VmRSS")
    call(*arguments)
    return status("VmHWM") - before


def bandwidth():
    """Bytes a second, read and written, in `c = a + b`."""
    a, b, c = torch.ones(3, STREAM_ELEMENTS)
    return 3 * a.nbytes / best_seconds(lambda: torch.add(a, b, out=c))


def isolated(function, *arguments):
    """Call in a new process, where no other library's threads spin and no freed memory lies about."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def figure(number):
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"


def plain(text):
    """`text`, with what Markdown would read as markup escaped."""
    return re.sub(r"[][\\`*_|<>&~$]", r"\\\g<0>", " ".join(text.split()))


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(figure(cell) if isinstance(cell, float) else str(cell) for cell in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))
