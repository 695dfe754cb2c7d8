"""Checked times, memory and bandwidth."""

import ctypes
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

import sparsum as ss
from sparsum._cli.timing import Prepared, best_seconds

# Relative to the result's largest element: room for float32 sums taken in another order.
TOLERANCE = 1e-3
# Far beyond any cache.
STREAM_ELEMENTS = 1 << 26
PAUSE_SECONDS = 0.2


def _comparable(result):
    if isinstance(result, torch.Tensor):
        result = result.to_scipy() if isinstance(result, ss.SparseTensor) else result.double().numpy()
    return result.astype(np.promote_types(result.dtype, np.float64))


def check(title, found, expected, tolerance=TOLERANCE):
    found, expected = _comparable(found), _comparable(expected)
    if sp.issparse(found) and found.ndim == 1:  # SciPy 1.15 has little arithmetic for sparse vectors.
        found, expected = found.toarray(), expected.toarray()
    if found.shape != expected.shape or not abs(found - expected).max() <= tolerance * abs(expected).max():
        raise ArithmeticError(f"{title}: a result differs from the reference")


def compared(title, ours, *theirs, tolerance=TOLERANCE):
    """The seconds of our call and of the fastest of theirs, having checked that all agree."""
    for call in theirs:
        check(title, ours(), call(), tolerance)
    first, *others = best_seconds(ours, *theirs)
    return first, min(others)


def after_a_pause(*sides):
    """SciPy's BLAS and torch each leave threads spinning after a call, which would slow the other's next."""
    return [Prepared(side, lambda: time.sleep(PAUSE_SECONDS) or ()) for side in sides]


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
    return 3 * a.nbytes / best_seconds(lambda: torch.add(a, b, out=c))[0]


def isolated(function, *arguments):
    """Call in a new process, where no other library's threads spin and no freed memory lies about."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
