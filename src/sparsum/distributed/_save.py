"""The first rank writes the file, and the others hand it their entries a piece at a time."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsum._kernels import arrays
from sparsum._text.numbers import Array
from sparsum.distributed import _npy as npy
from sparsum.distributed._collectives import Route
from sparsum.distributed._comm import on_all_ranks, require_same
from sparsum.distributed._exchange import Communicator
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import on_pattern
from sparsum.distributed._types import Compressed, DNDarray, Sparse
from sparsum.io._entries import CHUNK, Entries, stored_arrays
from sparsum.io._format import Pieces
from sparsum.io._formats import format_to_write
from sparsum.io._save import write_file


class _Arriving(Entries):
    """Entries that exist only as chunks. `values` gives their number and dtype."""

    source: Iterator[Entries]

    def chunks(self) -> Iterator[Entries]:
        return self.source


def _to_first_rank(partition: Partition, part: Callable[[int, int], Array]) -> Iterator[Array]:
    """A split vector in pieces, which are empty on the other ranks. `part` gives a range of this rank's elements."""
    comm = partition.comm
    for start in range(0, partition.extent, CHUNK):
        stop = min(start + CHUNK, partition.extent)
        held = Partition(comm, tuple(min(max(offset, start), stop) for offset in partition.offsets))
        first = min(max(start - partition.start, 0), partition.length)
        own = torch.from_numpy(part(first, first + held.length).copy())
        yield Route.between(held, Partition(comm, (start, *[stop] * comm.size)))(own).numpy()


def _matrix_streams(A: Compressed, dtype: np.dtype) -> tuple[list[Iterator[Array]], dict[str, Pieces]]:
    """The coordinates along each axis, and the arrays of the format. Only one of the two may be read."""
    (ptr, idx), values = on_all_ranks(A.comm, lambda: stored_arrays(on_pattern(A._rows, A._block.detach())))
    rows, entries = A._partition, A._entries

    def rows_of(start: int, stop: int) -> Array:
        own = ptr.searchsorted(np.arange(start, stop, dtype=ptr.dtype), side="right")
        return (own + (rows.start - 1)).astype(dtype)

    def pointers() -> Iterator[Array]:
        yield np.zeros(1, dtype)
        yield from _to_first_rank(rows, lambda start, stop: ptr[start + 1 : stop + 1].astype(dtype) + entries.start)

    majors = _to_first_rank(entries, rows_of)
    minors = _to_first_rank(entries, lambda start, stop: idx[start:stop].astype(dtype))
    members = {
        "indptr": Pieces(dtype, rows.extent + 1, pointers()),
        "indices": Pieces(dtype, A.nnz, minors),
        "data": _vector(entries, values),
    }
    return [minors, majors] if A._axis else [majors, minors], members


def _tensor_streams(A: Sparse, dtype: np.dtype) -> tuple[list[Iterator[Array]], dict[str, Pieces]]:
    (coords,), values = on_all_ranks(A.comm, lambda: stored_arrays(on_pattern(A._rows, A._block.detach())))

    def along(axis: int) -> Iterator[Array]:
        first = 0 if axis else A._partition.start
        return _to_first_rank(A._entries, lambda start, stop: coords[axis, start:stop].astype(dtype) + first)

    axes = [along(axis) for axis in range(A.ndim)]
    return axes, {"coords": Pieces(dtype, A.nnz, chain(*axes), (A.ndim,)), "data": _vector(A._entries, values)}


def _vector(partition: Partition, own: Array) -> Pieces:
    return Pieces(own.dtype, partition.extent, _to_first_rank(partition, lambda start, stop: own[start:stop]))


def _write_on_first_rank(comm: Communicator, write: Callable[[], None], streams: Iterable[Iterable[Any]]) -> None:
    failure = None
    try:
        if comm.rank == 0:
            write()
    except Exception as error:
        failure = error
    # The other ranks do their part here, and after a failure the first takes what is left, so that all stay in step.
    for stream in streams:
        deque(stream, 0)

    def report() -> None:
        if failure is not None:
            raise failure

    on_all_ranks(comm, report)


def _save_sparse(path: Path, A: Sparse) -> None:
    writes_arrays = format_to_write(path).writes_arrays
    dtype = np.dtype(f"i{arrays.index_dtype_for(A.nnz, *A.shape).itemsize}")
    axes, members = _matrix_streams(A, dtype) if isinstance(A, Compressed) else _tensor_streams(A, dtype)
    data = members["data"]
    arriving = _Arriving((), np.broadcast_to(np.zeros((), data.dtype), A.nnz), tuple(A.shape))
    arriving.source = (
        Entries(tuple(indices), values, arriving.shape) for *indices, values in zip(*axes, data.pieces, strict=True)
    )
    streams: list[Iterable[Any]] = [x.pieces for x in members.values()] if writes_arrays else [arriving.source]
    _write_on_first_rank(A.comm, lambda: write_file(path, A, lambda: arriving, lambda: members, {}), streams)


def _save_dense(path: Path, x: DNDarray) -> None:
    if not npy.is_npy(path):
        raise ValueError(f"{path}: a DNDarray is saved as .npy: use that suffix, or convert it with to_sparse_csr()")
    if x.dtype in (torch.bfloat16, torch.complex32):
        raise ValueError(f"{path}: an .npy file cannot hold {x.dtype}: convert the array to a wider dtype with .to()")
    rows, width = x._partition, math.prod(x.shape[1:])
    own = on_all_ranks(x.comm, lambda: x._block.numpy(force=True).reshape(-1))
    elements = _vector(Partition(rows.comm, tuple(offset * width for offset in rows.offsets)), own)
    _write_on_first_rank(x.comm, lambda: npy.write(path, tuple(x.shape), own.dtype, elements.pieces), [elements.pieces])


def save(path: str | os.PathLike[str], A: Sparse | DNDarray) -> None:
    """Write `A` as `sparsum.io.save` would write the whole, which no rank holds. All ranks must call this.

    Rank 0 writes the file, and it appears whole or not at all. A failure raises on every rank.

    Args:
        A: A distributed sparse array whose fill value is 0, or a DNDarray, which is saved as .npy.
    """
    if not isinstance(A, Sparse | DNDarray):
        raise TypeError(
            f"save(path, A) needs a distributed sparse array or a DNDarray as A, not {type(A).__name__}: "
            "convert it with sparse_csr_matrix or array, or use sparsum.io.save on one rank"
        )

    def checked() -> dict[str, str]:
        return {"the file's name": Path(path).name, "the shape": str(tuple(A.shape))}

    require_same(A.comm, on_all_ranks(A.comm, checked))
    A._vouch()
    if isinstance(A, DNDarray):
        _save_dense(Path(path), A)
    else:
        _save_sparse(Path(path), A)
