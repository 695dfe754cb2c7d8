"""Each rank parses a share of a file, and sends the entries to the ranks that own them."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from sparsum._ops.create.construct import Device
from sparsum._tensor import SparseTensor
from sparsum._text.lines import Block, Text, open_text, reader_for
from sparsum._text.numbers import Array, Column
from sparsum.distributed._collectives import Route
from sparsum.distributed._comm import numbers_of_all, objects_of_all, on_all_ranks, require_same
from sparsum.distributed._construct import new_lineage
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._exchange import Communicator, as_communicator
from sparsum.distributed._lineage import checksum
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import KINDS, Compressed
from sparsum.io import _edge_list, _matrix_market
from sparsum.io import load as load_whole
from sparsum.io._build import cast
from sparsum.io._entries import CHUNK, Entries, Share
from sparsum.io._layout import Head, check_shape, read_head
from sparsum.io._load import READERS, check_options, to_tensor
from sparsum.io._npz import read_npz
from sparsum.io._shares import count_lines, shared_chunks

Result = TypeVar("Result")

# Entries that a rank sends at a time. Sorting them by owner takes some 10 MB.
ROUND = 2 * CHUNK


def load(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    split: int | None = 0,
    device: Device = None,
    comm: Any = None,
) -> Compressed:
    """Read a matrix from any file that `sparsum.io.load` reads. All ranks must call this, and be able to open it.

    `split=0` gives a DCSR_matrix and `split=1` a DCSC_matrix, with even blocks, and no rank holds the whole on the
    way. `split=None` gives a replicated DCSR_matrix. `dtype` is as in `sparsum.io.load`.
    """
    comm = as_communicator(comm)

    def checked() -> dict[str, str]:
        check_options(dtype, None)
        if split is not None and (type(split) is not int or not -2 <= split < 2):
            raise ValueError(f"split must be 0 for CSR, 1 for CSC or None for a replicated matrix, not {split!r}")
        return {
            "the file's format": reader_for(Path(path), READERS).__name__.removeprefix("read_"),
            "the file's size": f"{Path(path).stat().st_size:,} bytes",
            "the dtype": str(dtype),
            "split": str(split if split is None else split % 2),
            "the kind of device": torch.device(device or "cpu").type,
        }

    require_same(comm, on_all_ranks(comm, checked))
    axis = (split or 0) % 2
    if split is None or comm.size == 1:
        block = on_all_ranks(comm, lambda: load_whole(path, dtype=dtype, format=KINDS[axis].format))
        if comm.size > 1:
            require_same(comm, {"the file's contents": f"checksum {checksum(block):x}"})
        partition = Partition.even(comm._alone if split is None else comm, block.shape[axis])
    else:
        block, partition = _Reading(Path(path), comm, axis, dtype).block()
    block = on_all_ranks(comm, lambda: block.to(device))
    check_gpus(comm, block.device)
    with new_lineage(comm):
        return KINDS[axis](block, partition)


class _Reading(NamedTuple):
    """Its methods are collective. Their local steps run through `step`, so that all ranks fail together."""

    path: Path
    comm: Communicator
    axis: int
    dtype: torch.dtype | None

    @property
    def share(self) -> Share:
        return Share(self.comm.rank, self.comm.size)

    def step(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return on_all_ranks(self.comm, partial(work, *arguments))

    def block(self) -> tuple[SparseTensor, Partition]:
        reader, dtype = reader_for(self.path, READERS), self.dtype
        if reader is read_npz:
            entries, dtype = self.npz()
        elif reader is _matrix_market.read_matrix_market:
            entries = self.matrix_market()
        else:
            entries = self.table(
                _edge_list.frostt_layout if reader is _edge_list.read_frostt else _edge_list.edge_list_layout
            )
        partition, shape = Partition.even(self.comm, entries.shape[self.axis]), list(entries.shape)
        shape[self.axis] = partition.length
        np.subtract(entries.indices[self.axis], partition.start, out=entries.indices[self.axis])
        entries = entries._replace(shape=tuple(shape))
        return self.step(to_tensor, self.path, entries, dtype, KINDS[self.axis].format), partition

    def npz(self) -> tuple[Entries, torch.dtype | None]:
        entries = self.step(read_npz, self.path, self.share)
        return self.owned(entries)[0], self.dtype or entries.dtype

    def table(self, layout_of: Callable[[Text, Head], _edge_list.Layout]) -> Entries:
        def head() -> tuple[Text, _edge_list.Layout, int]:
            with open_text(self.path) as text:
                head, chunks = read_head(text, named=False)
                return text, layout_of(text, head), next(chunks, (text.line + 1, ""))[0] - 1

        text, layout, head_lines = self.step(head)
        entries = self.step(_edge_list.read_body, text, layout, self.chunks(head_lines)())
        found = objects_of_all(self.comm, (entries.shape, entries.values.dtype if len(entries.values) else None))
        shape = tuple(map(max, *(shape for shape, _ in found)))
        check_shape(text, shape)
        dtype = np.result_type(*[dtype for _, dtype in found if dtype is not None] or [np.float64])
        return self.owned(Entries(entries.indices, entries.values.astype(dtype, copy=False), shape))[0]

    def matrix_market(self) -> Entries:
        def head() -> tuple[Text, _matrix_market.Header]:
            with open_text(self.path) as text:
                return text, _matrix_market.read_header(text)

        text, header = self.step(head)
        chunks = self.chunks(text.line)

        def blocks() -> Iterator[Block]:
            return (block for line, chunk in chunks() if (block := Block(text, line, chunk)).n_rows)

        rows_before: dict[int, int] = {}
        if header.layout == "array":  # where a row's place in the file is its position
            own = self.step(lambda: [(block.first_line, block.n_rows) for block in blocks()])
            counts = dict(sorted(itertools.chain(*objects_of_all(self.comm, own))))
            self.check_count(sum(counts.values()), header)
            rows_before = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))

        def parse() -> tuple[_matrix_market.Body, int]:
            converted = partial(cast, self.path, dtype=self.dtype)
            room = _matrix_market.room_for(header, self.path) * 2 // self.comm.size
            body, n_rows = _matrix_market.Body(header, converted, room), 0
            for block in blocks():
                body.read(block, rows_before.get(block.first_line, 0))
                n_rows += block.n_rows
            return body, n_rows

        body, n_rows = self.step(parse)
        found = objects_of_all(self.comm, (n_rows, body.triangles))
        self.check_count(sum(n_rows for n_rows, _ in found), header)
        lines = sorted((line, name) for _, triangles in found for name, line in triangles.items())
        if not (later := [line for line, name in lines if name != lines[0][1]]):
            return self.owned(body.finish())[0]
        entries, listed = self.owned(body.finish(), body.listed.finish())
        self.step(_matrix_market.refuse_pairs, text, entries, *listed, header.symmetry, later[0])
        return entries

    def check_count(self, n_rows: int, header: _matrix_market.Header) -> None:
        def find_the_line() -> None:
            with open_text(self.path) as text:
                deque(text.blocks(_matrix_market.read_header(text).n_rows, "entries"), 0)
                text.expect_end(header.n_rows, "entries")
            raise ValueError(f"{self.path}: the ranks do not see the same file, or it changed as they read it")

        if n_rows != header.n_rows:
            self.step(find_the_line if self.comm.rank == 0 else lambda: None)

    def chunks(self, head_lines: int) -> Callable[[], Iterator[tuple[int, str]]]:
        (counts,) = numbers_of_all(self.comm, self.step(count_lines, self.path, self.share))
        return partial(shared_chunks, self.path, self.share, sum(counts[: self.comm.rank]), head_lines)

    def owned(self, entries: Entries, *further: Array) -> tuple[Entries, list[Array]]:
        """The entries of all ranks that belong to this one, and their parts of the `further` arrays."""
        comm, shape = self.comm, entries.shape
        require_same(comm, {"the file's shape": str(shape), "the file's dtype": str(entries.values.dtype)})
        if len(shape) != 2:
            raise ValueError(f"{self.path}: a distributed matrix cannot have the shape {shape}: use sparsum.io.load")
        ends = np.array(Partition.even(comm, shape[self.axis]).offsets[1:])
        (lengths,) = numbers_of_all(comm, len(entries.values))
        sources = [*entries.indices, entries.values, *further]
        dtypes = [np.int32 if max(shape) < 2**31 else np.int64] * 2 + [source.dtype for source in sources[2:]]
        columns = [Column(dtype, 2 * sum(lengths) // comm.size) for dtype in dtypes]
        for start in range(0, max(lengths), ROUND):
            owners = ends.searchsorted(sources[self.axis][start : start + ROUND], side="right")
            route = Route.announced(comm, np.bincount(owners, minlength=comm.size).tolist())
            order = owners.astype(np.min_scalar_type(comm.size)).argsort(kind="stable") + start
            for column, source, dtype in zip(columns, sources, dtypes, strict=True):
                column.extend(route(torch.from_numpy(source[order].astype(dtype, copy=False))).numpy())
        rows, cols, values, *rest = (column.finish() for column in columns)
        return Entries((rows, cols), values, shape), rest
