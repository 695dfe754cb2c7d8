"""MATLAB's .mat, up to version 7, through SciPy."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sparsum.io._entries import WHOLE
from sparsum.io._format import Contents, Format, Request, Saved, naming_faults
from sparsum.io._npz import read_archive

# SciPy's reader trusts a file's tags and counts, and a damaged one can crash it. So it runs in a process of its own.
_CONVERTER = Path(__file__).with_name("_matlab_to_npz.py")


def _converted(request: Request) -> Contents:
    if not isinstance(request.value, str | None):
        raise TypeError(f"for a .mat file, value must be a variable's name, not {request.value!r}")
    with request.path.open("rb") as stream:
        done = subprocess.run(
            [sys.executable, "-P", _CONVERTER, request.value or ""], stdin=stream, capture_output=True
        )
    with naming_faults(request.path, "a .mat file", ()):
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "SciPy's reader crashed on it"
            raise ValueError(said.removeprefix("refused: ")) if said.startswith("refused: ") else OSError(said)
        with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
            return read_archive(archive, lambda: None, WHOLE)


def _read(request: Request) -> Contents:
    """The file cannot be read in parts, so the first process reads it all."""
    readers = request.readers
    contents = readers.step(lambda: None if readers.share.number else _converted(request))
    none = readers.gather(contents.entries.take(slice(0)) if contents else None)[0]
    assert none is not None
    return Contents(contents.entries if contents else none)


def _write(stream: BinaryIO, saved: Saved) -> None:
    from scipy.io import matlab, savemat
    from scipy.sparse import coo_array

    if len(saved.shape) != 2 or max(saved.shape) >= 2**31:
        raise ValueError(f"a .mat file holds a matrix with sides under 2**31, not {saved.shape}: save as .npz")
    indices, values, shape = saved.entries()
    if not indices:
        raise ValueError("a .mat file is written whole: call sparsum.io.save on A.gather(), or save as .npz")
    # MATLAB's sparse matrices are double or logical.
    held: np.ndarray = values.astype({"b": bool, "c": np.complex128}.get(values.dtype.kind, np.float64))
    if values.dtype.kind in "iu" and (np.abs(held) >= 2**53).any():
        raise ValueError("a .mat file holds integers as doubles, which would round these: save as .npz")
    try:
        savemat(stream, {"A": coo_array((held, indices), shape=shape).tocsc()}, do_compression=True)
    except matlab.MatWriteError as error:
        raise ValueError(f"{error}: save as .npz") from None


MATLAB = Format("a .mat file", _read, _write, ("value",))
