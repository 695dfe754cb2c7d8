"""Matrices in HDF5 files, as AnnData and 10x keep them. Only the rows that are asked for are read."""

import io
import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sparsum._ops.common import checks
from sparsum._text.numbers import Array, Column
from sparsum.io._entries import CHUNK, Entries, expand
from sparsum.io._format import Contents, Request, naming_faults
from sparsum.io._row_choice import Labels, Rows, chosen_rows, labels_of_rows, take_rows

# Elements read at a time.
_READ = 8 * CHUNK
# Rows with fewer entries than this between them are read as one run: a read costs as much as this many.
_WIDEST_GAP = 1 << 12
# A global heap starts with this and its length. Each item in it starts with its number and its size.
_HEAP_SIGN = b"GCOL\1\0\0\0"
_HEAP_ITEM = struct.Struct("<H6xQ")


def h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise ImportError(".h5ad and .h5 files need h5py: pip install 'sparsum[hdf5]'") from None
    return h5py


class _HeapCheckingFile(io.FileIO):
    """HDF5 keeps strings in heaps with no checksum, and loops for ever in one whose sizes are damaged."""

    def readinto(self, buffer: Any) -> int:
        start, view, count = self.tell(), memoryview(buffer).cast("B"), 0
        while count < len(view) and (more := super().readinto(view[count:])):
            count += more
        if view[: len(_HEAP_SIGN)] == _HEAP_SIGN:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        self.seek(start + len(_HEAP_SIGN))
        length = int.from_bytes(self.read(8), "little") - _HEAP_ITEM.size
        if not 0 <= length <= os.fstat(self.fileno()).st_size - start:
            raise OSError(f"the heap at byte {start:,} does not fit in the file")
        items, at = self.read(length), 0
        while at + _HEAP_ITEM.size <= len(items):
            number, size = _HEAP_ITEM.unpack_from(items, at)
            # Number 0 is the free space, whose size includes its head. The others are padded to 8 bytes.
            step = _HEAP_ITEM.size + (size + 7) // 8 * 8 if number else size
            if not 0 < step <= length - at:
                raise OSError(f"an item does not fit in the heap at byte {start:,}")
            at += step


@contextmanager
def opened(request: Request) -> Iterator[Any]:
    library = h5py()
    with (
        _HeapCheckingFile(str(request.path)) as stream,
        naming_faults(request.path, "an HDF5 file", (KeyError, RuntimeError)),
        library.File(stream, "r") as file,
    ):
        yield file


def member(group: Any, path: str) -> Any:
    """Never from another file."""
    for name in path.split("/"):
        if not isinstance(group, h5py().Group) or not isinstance(group.get(name, getlink=True), h5py().HardLink):
            raise ValueError(f"{group.name!r} holds no {name!r}")
        group = group[name]
    return group


def dataset(group: Any, path: str, kinds: str, rank: int = 1) -> Any:
    """HDF5 lets a dataset claim any size, and gives zeros for what was never written."""
    found = member(group, path)
    if not isinstance(found, h5py().Dataset) or found.dtype.kind not in kinds or found.ndim != rank:
        raise ValueError(f"{found.name!r} must be an array of {rank} dimension(s) and of another type, not {found}")
    if found.chunks:
        needed = math.prod(-(-size // step) for size, step in zip(found.shape, found.chunks, strict=True))
        is_written = found.id.get_num_chunks() >= needed
    else:
        is_written = found.nbytes // 2 <= found.id.get_storage_size() <= found.file.id.get_filesize()
    if not is_written or found.external or found.is_virtual:
        raise ValueError(f"{found.name!r} claims the shape {found.shape}, but the file does not hold it all")
    return found


def attribute(item: Any, *spellings: str) -> Any:
    """Text or integers under the first of the names that `item` has, or None. A damaged type would crash HDF5."""
    name = next(filter(item.attrs.__contains__, spellings), None)
    if name is None:
        return None
    if item.attrs.get_id(name).get_type().get_class() not in (h5py().h5t.STRING, h5py().h5t.INTEGER):
        raise OSError(f"the attribute {name!r} of {item.name!r} is neither text nor integers")
    found = item.attrs[name]
    return found.decode(errors="replace") if isinstance(found, bytes) else found


def names(request: Request, group: Any, path: str) -> list[str]:
    found = dataset(group, path, "SOiu")
    if found.dtype.kind == "O" and len(found) and (start := found.id.get_offset()) is not None:
        # Each string's record starts with its length, which HDF5 allocates unchecked.
        records = np.fromfile(request.path, "<u4", found.id.get_storage_size() // 4, offset=start)
        if records[:: max(len(records) // len(found), 1)].max(initial=0) > found.file.id.get_filesize():
            raise OSError(f"a name in {found.name!r} is longer than the file")
    return list(map(str, (found if found.dtype.kind in "iu" else found.asstr("utf-8"))[()].tolist()))


def read_matrix(request: Request, shape: Any, labels: Labels, parts: Callable[[Rows], Iterator[Entries]]) -> Contents:
    """`parts` yields at least this process's share of the entries of some rows, or else one part with none."""
    shape = checks.checked_shape(shape)
    if len(shape) != 2 or (labels and shape != tuple(map(len, labels))):
        raise ValueError(f"the matrix has the shape {shape}, but there are {[*map(len, labels)]} cells and genes")
    rows = chosen_rows(request, shape, labels)
    index_dtype = np.int32 if max(len(rows), shape[1]) < 2**31 else np.int64
    columns = [Column(index_dtype), Column(index_dtype), Column(bool)]
    for part in parts(rows):
        part = part._replace(shape=shape)
        indices, values, _ = part if request.rows is None else take_rows(part, rows)
        columns[0].extend(indices[0])
        columns[1].extend(indices[1])
        columns[2].extend_widening(request.cast(values))
    first, second, values = (column.finish() for column in columns)
    return Contents(Entries((first, second), values, (len(rows), shape[1])), labels_of_rows(labels, rows))


def _runs(rows: Rows, ptr: Array) -> list[tuple[int, int]]:
    """Ranges of entries that cover those of `rows`."""
    wanted = np.unique(np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows)
    starts, stops = ptr[wanted], ptr[wanted + 1]
    breaks = np.flatnonzero(starts[1:] - stops[:-1] > _WIDEST_GAP)
    if not len(wanted):
        return []
    return list(zip(starts[np.r_[0, breaks + 1]].tolist(), stops[np.r_[breaks, -1]].tolist(), strict=True))


def compressed(request: Request, group: Any, shape: tuple[int, ...], by_rows: bool, rows: Rows) -> Iterator[Entries]:
    """From "indptr", "indices" and "data". A matrix that is kept by columns has to be scanned."""
    n_major, n_minor = shape if by_rows else shape[::-1]
    minor, data = dataset(group, "indices", "iu"), dataset(group, "data", "biufc")
    if len(minor) != len(data):
        raise ValueError(f"'indices' has {len(minor):,} elements, but 'data' has {len(data):,}")
    ptr = dataset(group, "indptr", "iu")[()].astype(np.int64)
    checks.check_pointers(torch.from_numpy(ptr), len(data), n_major, "'indptr'")
    own = request.readers.share.of(len(data))
    yield Entries((ptr[:0], ptr[:0]), _native(data[:0]), shape)
    for first, last in _runs(rows, ptr) if by_rows else [(0, len(data))]:
        for start in range(max(first, own.start), min(last, own.stop), _READ):
            stop = min(start + _READ, last, own.stop)
            index = minor[start:stop]
            if index.min() < 0 or int(index.max()) >= n_minor:
                raise ValueError(f"'indices' holds {index.min()} to {index.max()}, which is outside 0..{n_minor - 1}")
            top, bottom = ptr.searchsorted(start, "right") - 1, ptr.searchsorted(stop)
            major = expand(ptr[top : bottom + 1].clip(start, stop)) + top
            yield Entries((major, index) if by_rows else (index, major), _native(data[start:stop]), shape)


def dense(request: Request, array: Any, rows: Rows) -> Iterator[Entries]:
    """Its zeros are dropped, as `asarray` drops them."""
    width, own = array.shape[1], request.readers.share.of(array.shape[0])
    yield Entries((np.empty(0, np.int64),) * 2, _native(array[:0]).ravel(), array.shape)
    for first, last in _runs(rows, np.arange(array.shape[0] + 1) * width) if width else []:
        stop, step = min(last // width, own.stop), max(_READ // width, 1)
        for start in range(max(first // width, own.start), stop, step):
            block = _native(array[start : min(start + step, stop)])
            at = block.nonzero()
            yield Entries((at[0] + start, at[1]), block[at], array.shape)


def _native(values: Array) -> Array:
    if values.dtype.char in "gG":
        raise ValueError(f"torch has no {values.dtype}: save the matrix in double precision")
    return values.astype(values.dtype.newbyteorder("="), copy=False)
