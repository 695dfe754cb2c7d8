"""The first rank writes the file, and the others hand it their entries a piece at a time."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from sparsum._kernels import arrays
from sparsum._text.numbers import Array
from sparsum.distributed._collectives import Route
from sparsum.distributed._comm import on_all_ranks, require_same
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import on_pattern
from sparsum.distributed._types import Compressed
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


def save(path: str | os.PathLike[str], A: Compressed) -> None:
    """Write `A` as `sparsum.io.save` would write the whole, which no rank holds. All ranks must call this.

    Rank 0 writes the file, and it appears whole or not at all. A failure raises on every rank.
    """
    if not isinstance(A, Compressed):
        raise TypeError(
            f"save(path, A) needs a DCSR_matrix or a DCSC_matrix as A, not {type(A).__name__}: "
            "convert it with sparse_csr_matrix, or use sparsum.io.save on one rank"
        )

    def checked() -> dict[str, str]:
        return {"the file's name": Path(path).name, "the shape": str(tuple(A.shape))}

    require_same(A.comm, on_all_ranks(A.comm, checked))
    writes_arrays = format_to_write(Path(path)).writes_arrays
    A._vouch()
    (ptr, idx), values = on_all_ranks(A.comm, lambda: stored_arrays(on_pattern(A._rows, A._block.detach())))
    dtype = np.dtype(f"i{arrays.index_dtype_for(A.nnz, *A.shape).itemsize}")
    rows, entries = A._partition, A._entries

    def rows_of(start: int, stop: int) -> Array:
        return (ptr.searchsorted(np.arange(start, stop, dtype=ptr.dtype), side="right") + (rows.start - 1)).astype(
            dtype
        )

    def pointers() -> Iterator[Array]:
        yield np.zeros(1, dtype)
        yield from _to_first_rank(rows, lambda start, stop: ptr[start + 1 : stop + 1].astype(dtype) + entries.start)

    majors = _to_first_rank(entries, rows_of)
    minors = _to_first_rank(entries, lambda start, stop: idx[start:stop].astype(dtype))
    data = _to_first_rank(entries, lambda start, stop: values[start:stop])
    members = {
        "indptr": Pieces(dtype, rows.extent + 1, pointers()),
        "indices": Pieces(dtype, A.nnz, minors),
        "data": Pieces(values.dtype, A.nnz, data),
    }
    arriving = _Arriving((), np.broadcast_to(np.zeros((), values.dtype), A.nnz), tuple(A.shape))
    arriving.source = (
        Entries((minor, major) if A._axis else (major, minor), chunk, arriving.shape)
        for major, minor, chunk in zip(majors, minors, data, strict=True)
    )

    failure = None
    try:
        if A.comm.rank == 0:
            write_file(Path(path), A, lambda: arriving, lambda: members, {})
    except Exception as error:
        failure = error
    # The other ranks do their part here, and after a failure the first takes what is left, so that all stay in step.
    for stream in [member.pieces for member in members.values()] if writes_arrays else [arriving.source]:
        deque(stream, 0)

    def report() -> None:
        if failure is not None:
            raise failure

    on_all_ranks(A.comm, report)
