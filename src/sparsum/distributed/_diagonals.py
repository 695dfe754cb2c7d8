"""Diagonals, read from a matrix or made into one. An element of a diagonal lies on the rank that has its row."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.create.construct import Device, assemble
from sparsum._ops.create.generate import checked_diagonals
from sparsum._pattern.lookups import diagonal_length
from sparsum._tensor import eager_only
from sparsum.distributed._array import Distributed, arrays_in, in_lineage, unwrapped
from sparsum.distributed._collectives import own_block, shared
from sparsum.distributed._comm import on_all_ranks
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._exchange import as_communicator
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import DCSR_matrix, DNDarray


def _require_matrix(function: Function, input: Distributed) -> None:
    if input.ndim != 2:
        raise unsupported(function, "on a distributed array that is no matrix (sd.diags makes one from a vector)")


@handles("diagonal", torch.diagonal_copy)
def diagonal(function: Function, input: Distributed, offset: int = 0, dim1: int = 0, dim2: int = 1) -> DNDarray:
    _require_matrix(function, input)
    dims, partition = checks.checked_dims((dim1, dim2), 2), input._partition
    # From here on the split axis counts as the rows.
    offset = operator.index(offset) * (1 if dims[0] == input._axis else -1)
    length = max(0, diagonal_length((partition.extent, input.shape[1 - input._axis]), offset))
    block = function(input._block.T if input._axis else input._block, offset + partition.start)
    return DNDarray(block, partition.window(max(-offset, 0), length))


@handles("diag")
def diag(function: Function, input: Distributed, diagonal: int = 0) -> Any:
    _require_matrix(function, input)
    return torch.diagonal_copy(input, diagonal)  # type: ignore[arg-type]


@handles("trace")
def trace(function: Function, input: Distributed) -> Any:
    _require_matrix(function, input)
    return input.diag().sum()


def _stand_in(x: Any, dtype: torch.dtype | None) -> Any:
    """A vector that the serial checks can read in place of a split one."""
    if isinstance(x, DNDarray):
        return torch.zeros((), dtype=dtype or x.dtype, device=x.device).expand(x.shape)
    return [_stand_in(item, dtype) for item in x] if isinstance(x, list | tuple) and list(arrays_in(x)) else x


@eager_only
def diags(
    diagonals: Any,
    /,
    *,
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    comm: Any = None,
) -> DCSR_matrix:
    """As `sparsum.diags`, with each rank making only its own rows. All ranks must call this.

    Args:
        diagonals: One diagonal for each offset: a DNDarray, a plain vector or a number. If a DNDarray has an element
            for each row, the rows are split as it is, and otherwise evenly.
        offsets: Which diagonals they are. Those above the main one are positive.
        shape: By default the square that the first diagonal fills.
    """
    split = list(arrays_in([diagonals]))
    comm = as_communicator(split[0].comm if split and comm is None else comm)
    if any(x.comm is not comm for x in split):
        raise ValueError("the operands are on different communicators: build them with the same comm=")

    def build(diagonals: Any, offsets: Any, shape: Any, dtype: Any) -> DCSR_matrix:
        ks, vectors, shape = on_all_ranks(
            comm, lambda: checked_diagonals(_stand_in(diagonals, dtype), offsets, shape, dtype, device)
        )
        check_gpus(comm, vectors[0].device)
        given = list(diagonals) if checks.as_dense(offsets, "offsets").dim() else [diagonals]
        fitting = (x._partition for x in given if isinstance(x, DNDarray) and len(x) == shape[0])
        rows = next(fitting, Partition.even(comm, shape[0]))
        coords, values = [], []
        for k, x, vector in zip(ks, given, vectors, strict=True):
            held = rows.window(max(-k, 0), len(vector))
            places = torch.arange(held.start, held.stop, device=vector.device)
            coords.append(torch.stack([places + (max(-k, 0) - rows.start), places + max(k, 0)]))
            values.append(_own_part(x, vector, held).to(vector.device, vector.dtype))
        return DCSR_matrix(assemble(torch.cat(coords, 1), torch.cat(values), (rows.length, shape[1]), "csr"), rows)

    return in_lineage(comm, "diags", build, (unwrapped(diagonals), offsets, shape, dtype), {})  # type: ignore[no-any-return]


def _own_part(given: Any, checked: Tensor, held: Partition) -> Tensor:
    if isinstance(given, DNDarray) and len(given) >= held.extent:
        return given[: held.extent]._on(held)  # type: ignore[no-any-return]
    if isinstance(given, DNDarray):
        return shared(held.comm, given.gather()).expand(held.length)
    return own_block(held, checked)


def eye(
    m: int,
    n: int | None = None,
    *,
    k: int = 0,
    dtype: torch.dtype | None = None,
    device: Device = None,
    comm: Any = None,
) -> DCSR_matrix:
    """As `sparsum.eye`, with its rows split evenly. All ranks must call this.

    Args:
        m: The number of rows.
        n: The number of columns. By default `m`.
        k: The diagonal that holds the ones. Those above the main one are positive.
    """
    shape = checks.checked_shape((m, m if n is None else n))
    k = min(max(operator.index(k), -shape[0]), shape[1])
    return diags(torch.ones((), dtype=dtype, device=device), offsets=k, shape=shape, comm=comm)
