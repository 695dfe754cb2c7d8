"""The archives that scipy.sparse.save_npz writes. Nothing is unpickled, and no array is sized by a claim."""

import lzma
import math
import tokenize
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from sparsum._ops.common import checks
from sparsum._text.lines import MAX_UNPACKED, excerpt
from sparsum._text.numbers import Array
from sparsum._text.progress import open_with_progress
from sparsum.io._entries import HALF_DTYPES, WHOLE, Entries, Share, expand
from sparsum.io._format import Contents, Request, naming_faults

_READ_BYTES = 1 << 20
_KINDS = {"integers": "iu", "numbers": "biufc", "text": "SU"}
# What zipfile, its codecs and NumPy's header parser raise on damaged input.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, report: Callable[[], None], share: Share) -> None:
        self._archive, self._report, self.share = archive, report, share
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the arrays read so far, as the file has them
        self.members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

    def array(self, name: str, holding: str, rank: int, axis: int | None = None) -> Array:
        """The array or, given an `axis`, the share of it along that."""
        if name not in self.members:
            raise ValueError(f"the array {name!r} is missing")
        member = self.members[name]
        if member.file_size > MAX_UNPACKED:
            raise ValueError(f"{name!r} unpacks to more than the limit of {MAX_UNPACKED:,} bytes")
        if member.header_offset < 0:
            raise zipfile.BadZipFile(f"{name!r} starts before the file does")
        with self._archive.open(member) as stream:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(stream)
            if dtype.hasobject:
                raise ValueError(f"{name!r} holds pickled objects, which are never loaded")
            if dtype.kind not in _KINDS[holding] or len(shape) != rank:
                raise ValueError(f"{name!r} must hold {holding} in {rank} dimension(s), not {dtype} of shape {shape}")
            self.shapes[name] = shape
            start, promised = stream.tell(), math.prod(shape) * dtype.itemsize
            if promised != (found := member.file_size - start):
                raise ValueError(f"the header of {name!r} promises {promised:,} bytes, but {found:,} follow")
            runs, kept = 1, range(promised)
            if axis is not None and self.share != WHOLE:
                runs = math.prod(shape[axis + 1 :] if fortran_order else shape[:axis]) if promised else 0
                kept, step = self.share.of(shape[axis]), promised and promised // runs // shape[axis]
                shape, kept = (*shape[:axis], len(kept), *shape[axis + 1 :]), range(kept.start * step, kept.stop * step)
            data = bytearray()
            for run in range(runs):
                # Skipping by reading lets zipfile check the checksum, which it does for whoever reaches the end.
                deque(self._pieces(stream, start + run * (promised // runs) + kept.start - stream.tell()), 0)
                for piece in self._pieces(stream, len(kept)):
                    data += piece
        array = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
        return array.astype(dtype.newbyteorder("="), copy=False)

    def _pieces(self, stream: IO[bytes], size: int) -> Iterator[bytes]:
        while size:
            if not (piece := stream.read(min(size, _READ_BYTES))):
                raise EOFError(f"{stream.name!r} lacks {size:,} of the bytes that its header promises")
            size -= len(piece)
            self._report()
            yield piece

    def word(self, name: str) -> str:
        word = self.array(name, "text", 0)
        return word.tobytes().decode("ascii", "replace").replace("\0", "")

    def indices(self, name: str, rank: int = 1, axis: int | None = None) -> Array:
        index = self.array(name, "integers", rank, axis)
        is_narrow = int(index.min(initial=0)) >= -(2**31) and int(index.max(initial=0)) < 2**31
        return index.astype(np.int32 if is_narrow else np.int64, copy=False)

    def values(self, rank: int, axis: int = 0) -> Array:
        values = self.array("data", "numbers", rank, axis)
        if values.dtype.char in "gG":
            raise ValueError(f"torch has no {values.dtype}: save the matrix in double precision")
        return values.view(np.uint8) != 0 if values.dtype == bool else values.view(values.dtype.str)


def read_npz(request: Request) -> Contents:
    def read() -> Contents:
        with (
            open_with_progress(request.path) as (stream, report),
            naming_faults(request.path, "an .npz archive", _DAMAGE),
            zipfile.ZipFile(stream) as archive,
        ):
            return read_archive(archive, report, request.readers.share)

    return request.readers.step(read)


def read_archive(file: zipfile.ZipFile, report: Callable[[], None], share: Share) -> Contents:
    archive = _Archive(file, report, share)
    if "format" not in archive.members:
        found = ", ".join(map(excerpt, list(archive.members)[:12])) or "nothing"
        raise ValueError(
            f"scipy.sparse.save_npz did not write this archive, which holds {found} but no 'format': "
            "open it with numpy.load, and pass its arrays to sparsum.coo_tensor, csr_tensor or asarray"
        )
    format = archive.word("format")
    if format not in _FORMATS:
        raise ValueError(f"unknown format {excerpt(format)}; expected one of {', '.join(_FORMATS)}")
    shape = checks.checked_shape(archive.array("shape", "integers", 1))
    if len(shape) != 2 and not (format == "coo" and shape) and (format, len(shape)) != ("csr", 1):
        raise ValueError(f"the format {format} cannot have the shape {shape}")
    contents = Contents(_FORMATS[format](archive, shape))
    if format in ("coo", "csr", "csc") and len(shape) == 2:
        contents.format = format
    if "torch_dtype" in archive.members:
        contents.dtype = HALF_DTYPES.get(archive.word("torch_dtype"))
    return contents


def _checked(archive: _Archive, name: str, index: Array, size: int) -> Array:
    n_indices, n_values = archive.shapes[name][-1], archive.shapes["data"][0]
    if n_indices != n_values:
        raise ValueError(f"{name!r} has {n_indices:,} indices, but 'data' has {n_values:,} values")
    if len(index) and (index.min() < 0 or int(index.max()) >= size):
        at = index.argmin() if index.min() < 0 else index.argmax()
        entry = archive.share.of(n_values)[at]
        raise ValueError(f"{name!r} holds {index[at]} at entry {entry}, which is outside 0..{size - 1}")
    return index


def _coo(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    values = archive.values(1)
    if "coords" in archive.members:
        named = [("coords", index) for index in archive.indices("coords", 2, axis=1)[: len(shape) + 1]]
    else:
        named = [(name, archive.indices(name, axis=0)) for name in ("row", "col")]
    if len(named) != len(shape):
        raise ValueError(f"the shape {shape} needs {len(shape)} vector(s) of indices, one for each dimension")
    indices = (_checked(archive, name, index, size) for (name, index), size in zip(named, shape, strict=True))
    return Entries(tuple(indices), values, shape)


def _compressed(archive: _Archive, n_major: int, n_minor: int) -> tuple[Array, Array]:
    ptr, n_values = archive.indices("indptr"), archive.shapes["data"][0]
    checks.check_pointers(torch.from_numpy(ptr), n_values, n_major, "'indptr'")
    if archive.share != WHOLE:
        kept = archive.share.of(n_values)
        ptr.clip(kept.start, kept.stop, out=ptr)
    minor = _checked(archive, "indices", archive.indices("indices", axis=0), n_minor)  # first, as it may be narrowed
    return expand(ptr), minor


def _csr(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    values = archive.values(1)
    n_rows, n_cols = (1, *shape)[-2:]  # a vector is saved as one row
    return Entries(_compressed(archive, n_rows, n_cols)[-len(shape) :], values, shape)


def _csc(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    indices, values, _ = _csr(archive, shape[::-1])
    return Entries(indices[::-1], values, shape)


def _bsr(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    blocks = archive.values(3)
    n_blocks, height, width = blocks.shape
    if not height or not width or shape[0] % height or shape[1] % width:
        raise ValueError(f"blocks of {height} x {width} do not tile the shape {shape}")
    rows, cols = _compressed(archive, shape[0] // height, shape[1] // width)
    if not n_blocks:  # whose size is then a mere claim
        return Entries((rows, cols), blocks.ravel(), shape)
    dtype = np.int32 if max(shape) < 2**31 else np.int64
    rows = (rows.astype(dtype) * height)[:, None, None] + np.arange(height, dtype=dtype)[:, None]
    cols = (cols.astype(dtype) * width)[:, None, None] + np.arange(width, dtype=dtype)
    return Entries(tuple(index.flatten() for index in np.broadcast_arrays(rows, cols)), blocks.ravel(), shape)


def _dia(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    """As in SciPy, zeros are padding, and so is whatever lies outside the shape."""
    diagonals, offsets = archive.values(2, axis=1), archive.indices("offsets")
    if len(offsets) != len(diagonals):
        raise ValueError(f"there are {len(offsets):,} offsets, but 'data' has {len(diagonals):,} diagonals")
    which, places = diagonals.nonzero()
    cols = places + archive.share.of(archive.shapes["data"][1]).start
    rows = cols - offsets[which]
    inside = (rows >= 0) & (rows < shape[0]) & (cols < shape[1])
    return Entries((rows, cols), diagonals[which, places], shape).take(inside)


_FORMATS = {"csr": _csr, "csc": _csc, "coo": _coo, "bsr": _bsr, "dia": _dia}
