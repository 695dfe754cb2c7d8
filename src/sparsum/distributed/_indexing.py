"""Slices and masks. Every row that is kept stays on its rank."""

import bisect
import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum._tensor.mutation import as_view
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block
from sparsum.distributed._comm import numbers_of_all
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed, DNDarray, from_blocks

_ALL = slice(None)


def _refusal() -> NotImplementedError:
    return unsupported("this index", "on a distributed array, whose split axis takes a slice or a boolean vector")


def _spelled_out(key: Any, rank: int) -> list[Any]:
    """A key with a part for each dimension."""
    parts = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0:
        raise IndexError(f"too many indices for an array of {rank} dimensions")
    place = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    return [*parts[:place], *[_ALL] * missing, *parts[place + 1 :]]


def _sliced(partition: Partition, key: slice) -> tuple[slice, Partition]:
    rows = range(partition.extent)[key]
    if rows.step < 0:
        raise ValueError("step must be greater than zero")
    kept = Partition(partition.comm, tuple(bisect.bisect_left(rows, offset) for offset in partition.offsets))
    own = rows[kept.start : kept.stop]
    return slice(own[0] - partition.start, own[-1] + 1 - partition.start, own.step) if own else slice(0), kept


def _masked(partition: Partition, mask: Any) -> tuple[Tensor, Partition]:
    if not isinstance(mask, DNDarray | Tensor) or isinstance(mask, SparseTensor) or mask.dtype != torch.bool:
        raise _refusal()
    if mask.ndim != 1:
        raise _refusal()
    if len(mask) != partition.extent:
        raise IndexError(f"the mask has {len(mask)} elements, but the split axis has {partition.extent}")
    if isinstance(mask, DNDarray):
        own = mask._on(partition)
        (lengths,) = numbers_of_all(partition.comm, int(own.sum()))
    else:
        own = own_block(partition, mask)
        lengths = [int(mask[start:stop].sum()) for start, stop in itertools.pairwise(partition.offsets)]
    return own, Partition.of_lengths(partition.comm, lengths)


@handles(operator.getitem)
def getitem(_: Function, input: Distributed, key: Any) -> Distributed:
    parts, axis = _spelled_out(key, input.ndim), input._axis
    others = parts[:axis] + parts[axis + 1 :]
    lists = [part for part in parts if not isinstance(part, slice | int | None)]
    # Two index vectors pick single elements, and anything but a slice or a vector changes a matrix's rank.
    changes_rank = any(isinstance(part, int | None) or getattr(part, "ndim", 1) != 1 for part in others)
    if len(lists) > 1 or any(isinstance(part, Distributed) for part in others):
        raise _refusal()
    if isinstance(input, Compressed) and changes_rank:
        raise _refusal()
    block = input._block
    if lists and isinstance(input, DNDarray):
        # Torch checks no index where there are no rows, and all ranks must raise alike.
        block.new_empty(()).expand(1, *block.shape[1:])[(_ALL, *others)]
    parts[axis], partition = (_sliced if isinstance(parts[axis], slice) else _masked)(input._partition, parts[axis])
    found = block[tuple(parts)]
    if found is block and isinstance(found, SparseTensor):
        if partition == input._partition:
            return input
        # The slice covers this rank's block and not another's. It must be a copy on all, or on none.
        found = as_view(wrap(found._pattern, values_of(found).clone(), found.fill_value))
    return from_blocks(found, partition, axis)
