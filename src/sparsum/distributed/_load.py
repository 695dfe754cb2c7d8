"""Each rank parses a share of a file, and sends the entries to the ranks that own them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from sparsum._ops.common.checks import checked_dtype
from sparsum._ops.create.construct import Device
from sparsum._text.numbers import Array, Column
from sparsum.distributed import _npy as npy
from sparsum.distributed._collectives import Route
from sparsum.distributed._comm import numbers_of_all, objects_of_all, on_all_ranks, require_same
from sparsum.distributed._construct import check_split, new_lineage
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._exchange import Communicator, as_communicator
from sparsum.distributed._lineage import checksum
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import KINDS, DCOO_tensor, DNDarray
from sparsum.io._entries import CHUNK, Entries, Share
from sparsum.io._format import Format, Readers, Request
from sparsum.io._formats import format_to_read
from sparsum.io._load import read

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
    size: Sequence[int] | None = None,
    ids: Sequence[int | str] | None = None,
    value: int | str | bool | None = None,
    header: bool | None = None,
    symmetric: bool | None = None,
    reduce: str = "sum",
    rows: Any = None,
) -> Any:
    """Read any file that `sparsum.io.load` reads, or an .npy file. All ranks must call this, and be able to open it.

    `split=0` gives a DCSR_matrix and `split=1` a DCSC_matrix, with even blocks. No rank holds the whole on the way,
    except rank 0 for a .mat file. `split=None` gives a replicated DCSR_matrix. A tensor that is no matrix gives a
    DCOO_tensor, and an .npy file a DNDarray. Those can be split along axis 0 only.

    Args:
        dtype: As in `sparsum.io.load`.
        size: As in `sparsum.io.load`.
        ids: As in `sparsum.io.load`.
        value: As in `sparsum.io.load`.
        header: As in `sparsum.io.load`.
        symmetric: As in `sparsum.io.load`.
        reduce: As in `sparsum.io.load`.
        rows: As in `sparsum.io.load`.
    """
    comm = as_communicator(comm)
    (is_dense,) = numbers_of_all(comm, on_all_ranks(comm, lambda: npy.is_npy(Path(path))))
    if any(is_dense):
        others = {"size": size, "ids": ids, "value": value, "header": header, "symmetric": symmetric, "rows": rows}
        return _load_dense(
            Path(path), dtype, split, device, comm, others | {"reduce": None if reduce == "sum" else reduce}
        )

    def checked() -> tuple[Format, Request, dict[str, str]]:
        if split is not None and (type(split) is not int or not -2 <= split < 2):
            raise ValueError(f"split must be 0 for CSR, 1 for CSC or None for a replicated matrix, not {split!r}")
        kind = KINDS[(split or 0) % 2].format
        request = Request(Path(path), dtype, size, kind, ids, value, header, symmetric, reduce, rows, any_rank=True)
        file_format = format_to_read(request.path, named=False)
        chosen = _fingerprint(rows)
        facts = {
            "the file's format": file_format.name,
            "the file's size": f"{request.path.stat().st_size * request.path.is_file():,} bytes",
            "the dtype": str(dtype),
            "the options": str((size and tuple(size), ids and tuple(ids), value, header, symmetric, reduce, chosen)),
            "split": str(split if split is None else split % 2),
            "the kind of device": torch.device(device or "cpu").type,
        }
        return file_format, request, facts

    file_format, request, facts = on_all_ranks(comm, checked)
    require_same(comm, facts)
    axis = (split or 0) % 2
    if split is None or comm.size == 1:
        block = on_all_ranks(comm, lambda: read(file_format, request)[0])
        if comm.size > 1:
            require_same(comm, {"the file's contents": f"checksum {checksum(block):x}"})
        _check_axis(request.path, block.shape, split)
        partition = Partition.even(comm._alone if split is None else comm, block.shape[axis])
    else:
        ranks = _Ranks(request.path, comm, split)
        block, partition = read(file_format, replace(request, readers=ranks))[0], ranks.partition
    block = on_all_ranks(comm, lambda: block.to(device))
    check_gpus(comm, block.device)
    with new_lineage(comm):
        return (KINDS[axis] if block.ndim == 2 else DCOO_tensor)(block, partition)


def _check_axis(path: Path, shape: Sequence[int], split: int | None) -> None:
    if len(shape) != 2 and split:
        raise ValueError(f"{path}: a tensor of the shape {tuple(shape)} needs split=0 or None, not {split}")


def _load_dense(
    path: Path, dtype: torch.dtype | None, split: int | None, device: Device, comm: Communicator, others: dict[str, Any]
) -> DNDarray:
    def read_block() -> tuple[torch.Tensor, Partition]:
        if given := [name for name, option in others.items() if option is not None]:
            raise ValueError(f"{path}: {given[0]}= means nothing for an .npy file: leave it out")
        block, rows = npy.read_block(path, comm._alone if split is None else comm, checked_dtype(dtype))
        check_split("DNDarray", 0, block.dim(), split, None)
        return block.to(device), rows

    block, rows = on_all_ranks(comm, read_block)
    facts = {
        "the file's shape": str((rows.extent, *block.shape[1:])),
        "the dtype": str(block.dtype),
        "split": "None" if split is None else "0",
        "the kind of device": block.device.type,
        "the file's contents": f"checksum {checksum(block):x}" if split is None else "any",
    }
    require_same(comm, facts)
    check_gpus(comm, block.device)
    with new_lineage(comm):
        return DNDarray(block, rows)


def _fingerprint(rows: Any) -> object:
    if rows is None or isinstance(rows, slice):
        return rows
    return checksum(torch.from_numpy(np.array(rows.cpu() if isinstance(rows, torch.Tensor) else rows, np.int64)))


class _Ranks(Readers):
    partition: Partition  # of the last entries that were sent

    def __init__(self, path: Path, comm: Communicator, split: int) -> None:
        self._path, self._comm, self._split, self._axis = path, comm, split, split % 2
        self.share = Share(comm.rank, comm.size)

    def step(self, work: Callable[[], Result]) -> Result:
        return on_all_ranks(self._comm, work)

    def gather(self, item: Result) -> list[Result]:
        return objects_of_all(self._comm, item)

    def owned(self, entries: Entries, *further: Array) -> tuple[Entries, list[Array]]:
        comm, shape = self._comm, entries.shape
        require_same(comm, {"the file's shape": str(shape), "the file's dtype": str(entries.values.dtype)})
        _check_axis(self._path, shape, self._split)
        self.partition = Partition.even(comm, shape[self._axis])
        ends = np.array(self.partition.offsets[1:])
        (lengths,) = numbers_of_all(comm, len(entries.values))
        sources = [*entries.indices, entries.values, *further]
        dtypes = [np.int32 if max(shape) < 2**31 else np.int64] * len(shape) + [x.dtype for x in sources[len(shape) :]]
        columns = [Column(dtype, 2 * sum(lengths) // comm.size) for dtype in dtypes]
        for start in range(0, max(lengths), ROUND):
            owners = ends.searchsorted(sources[self._axis][start : start + ROUND], side="right")
            route = Route.announced(comm, np.bincount(owners, minlength=comm.size).tolist())
            order = owners.astype(np.min_scalar_type(comm.size)).argsort(kind="stable") + start
            for column, source, dtype in zip(columns, sources, dtypes, strict=True):
                column.extend(route(torch.from_numpy(source[order].astype(dtype, copy=False))).numpy())
        indices = tuple(column.finish() for column in columns[: len(shape)])
        values, *rest = (column.finish() for column in columns[len(shape) :])
        return Entries(indices, values, shape), rest

    def block(self, entries: Entries) -> Entries:
        entries, shape = self.owned(entries)[0], list(entries.shape)
        shape[self._axis] = self.partition.length
        np.subtract(entries.indices[self._axis], self.partition.start, out=entries.indices[self._axis])
        return entries._replace(shape=tuple(shape))
