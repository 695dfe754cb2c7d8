"""Reading and writing by subscript. Under slices and masks, every row that is kept stays on its rank."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._ops.index.setitem import as_fill, fitted_shape
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum._tensor.fill import is_same_fill
from sparsum._tensor.mutation import as_view
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block, shared
from sparsum.distributed._comm import numbers_of_all, on_all_ranks
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._elementwise import Blocks
from sparsum.distributed._fetch import rows_at
from sparsum.distributed._halo_products import at_entries
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed, DNDarray, Sparse, TransposedDNDarray, from_blocks

_ALL = slice(None)


def _refusal() -> NotImplementedError:
    return unsupported("this index", "on a distributed array, whose split axis takes a slice or a mask")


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


def _is_mask(part: Any) -> bool:
    return isinstance(part, Distributed | Tensor) and part.dtype == torch.bool


def _is_all(part: Any) -> bool:
    return isinstance(part, slice) and part == _ALL


def _check_mask(input: Distributed, mask: Any, dims: slice) -> None:
    if mask.shape != input.shape[dims]:
        raise IndexError(f"the mask's shape {tuple(mask.shape)} does not match that of the array, {tuple(input.shape)}")


def _checked_parts(input: Distributed, key: Any) -> list[Any]:
    parts, axis = _spelled_out(key, input.ndim), input._axis
    others = parts[:axis] + parts[axis + 1 :]
    lists = [part for part in parts if not isinstance(part, slice | int | None)]
    # Two index vectors pick single elements, and anything but a slice or a vector changes a matrix's rank.
    changes_rank = any(isinstance(part, int | None) or getattr(part, "ndim", 1) != 1 for part in others)
    if len(lists) > 1 or (isinstance(input, Compressed) and changes_rank):
        raise _refusal()
    if any(isinstance(part, Distributed) and not (isinstance(part, DNDarray) and _is_mask(part)) for part in others):
        raise _refusal()
    return parts


def _mask_across(input: Distributed, parts: list[Any]) -> DNDarray | None:
    """The split mask that `parts` hold for the axis of a sparse matrix that is not split."""
    if not isinstance(input, Compressed) or not isinstance(mask := parts[1 - input._axis], DNDarray):
        return None
    _check_mask(input, mask, slice(1 - input._axis, 2 - input._axis))
    return mask


def _located(input: Distributed, parts: list[Any]) -> tuple[tuple[Any, ...], Partition]:
    """The key into this rank's block, and the partition of what it picks."""
    axis = input._axis
    # A mask across the split axis is no larger than one dense row.
    parts = [x.gather() if isinstance(x, Distributed) and dim != axis else x for dim, x in enumerate(parts)]
    if isinstance(input, DNDarray) and not all(isinstance(part, slice | int | None) for part in parts[1:]):
        # Torch checks no index where there are no rows, and all ranks must raise alike.
        input._block.new_empty(()).expand(1, *input.shape[1:])[(_ALL, *parts[1:])]
    parts[axis], partition = (_sliced if isinstance(parts[axis], slice) else _masked)(input._partition, parts[axis])
    return tuple(parts), partition


def _kept_across(matrix: Compressed, mask: DNDarray) -> Distributed:
    """The lines across the split axis that `mask` keeps. Each entry fetches its line's new number, or -1."""
    own, lines = _masked(mask._partition, mask)
    numbers = at_entries(matrix, DNDarray(torch.where(own, own.cumsum(0) + (lines.start - 1), -1), mask._partition))
    kept = keep_entries(matrix._block, numbers >= 0)
    ptr = kept._pattern.arrays[0]
    rows = Pattern("csr", (matrix._partition.length, lines.extent), ptr, numbers[numbers >= 0].to(ptr.dtype))
    return type(matrix)._of_rows(wrap(rows, values_of(kept), matrix.fill_value), matrix._partition)


def _under_wide_mask(input: Distributed, mask: Any) -> tuple[Tensor, Partition]:
    """The block of a mask over several leading dimensions, and the partition of the elements that it picks."""
    _check_mask(input, mask, slice(mask.ndim))
    own = Blocks(input, tuple(mask.shape)).of(mask)
    return own, Partition.of_lengths(input._partition.comm, *numbers_of_all(input._partition.comm, int(own.sum())))


def _looked_up(input: DNDarray, index: DNDarray) -> DNDarray:
    """The rows that a split array of integers names, on the ranks that hold those integers."""
    extent = len(input)

    def checked() -> Tensor:
        rows = checks.as_index(index._block, "an index", index.ndim).long()
        if len(outside := rows[(rows < -extent) | (rows >= extent)]):
            raise IndexError(f"index {int(outside[0])} is out of bounds for dimension 0 with size {extent}")
        return torch.where(rows < 0, rows + extent, rows).to(input.device)

    rows = on_all_ranks(input._partition.comm, checked)
    return DNDarray(rows_at(input._partition, input._block, rows), index._partition)


@handles(operator.getitem)
def getitem(_: Function, input: Distributed, key: Any) -> Distributed:
    if not isinstance(input, Distributed):  # A replicated array under a split key.
        raise _refusal()
    if _is_mask(key) and key.ndim > 1:
        input = input.tocsr() if isinstance(input, Compressed) else input
        own, partition = _under_wide_mask(input, key)
        return DNDarray(input._block[own], partition)
    if isinstance(input, DNDarray) and isinstance(key, DNDarray) and not _is_mask(key):
        return _looked_up(input, key)
    parts, axis, block = _checked_parts(input, key), input._axis, input._block
    if (mask := _mask_across(input, parts)) is not None:
        parts[1 - axis] = _ALL
        return _kept_across(input[tuple(parts)], mask)
    local, partition = _located(input, parts)
    found = block[local]
    if found is block and isinstance(found, SparseTensor):
        if partition == input._partition:
            return input
        # The slice covers this rank's block and not another's. It must be a copy on all, or on none.
        found = as_view(wrap(found._pattern, values_of(found).clone(), found.fill_value))
    return from_blocks(found, partition, axis)


def _value_for(input: Distributed, value: Any, partition: Partition, shape: Sequence[int], axis: int) -> Any:
    """This rank's part of what is written to a region of `shape`, which is cut along `axis`."""
    if not isinstance(value, Distributed | Tensor):
        return value
    if len(fitted_shape(value, tuple(shape))) < value.ndim:  # type: ignore[arg-type]
        value = (value.gather() if isinstance(value, Distributed) else value).reshape(value.shape[-len(shape) :])
    sizes = [partition.length if dim == axis else size for dim, size in enumerate(shape)]
    region = (TransposedDNDarray if axis else DNDarray)(torch.empty((), device=input.device).expand(sizes), partition)
    return Blocks(region, tuple(shape)).of(value)


def _region_shape(input: Distributed, local: tuple[Any, ...], partition: Partition) -> list[int]:
    axis = input._axis
    line = torch.empty((), device=input.device).expand([1 if d == axis else n for d, n in enumerate(input.shape)])
    shape = list(line[(*local[:axis], _ALL, *local[axis + 1 :])].shape)
    shape[axis] = partition.extent
    return shape


def _is_fill(input: Distributed, value: Any) -> bool:
    return not isinstance(value, Distributed | Tensor) and is_same_fill(as_fill(value, input.dtype), input.fill_value)


@handles(operator.setitem)
def setitem(_: Function, input: Distributed, key: Any, value: Any) -> None:
    if not isinstance(input, Distributed):
        raise unsupported("assignment", "for writing split data to a replicated tensor")
    if isinstance(value, list | tuple | np.ndarray):
        value = checks.as_dense(value, "the value", input.dtype)
    is_single, local = not isinstance(value, Distributed | Tensor) or not value.ndim, key
    if _is_mask(key) and key.ndim > 1:
        if input._axis and not is_single:
            raise unsupported("writing a vector through a mask", "on a matrix that is split by columns")
        local, partition = _under_wide_mask(input, key)
        value = _value_for(input, value, partition, (partition.extent, *input.shape[key.ndim :]), 0)
    else:
        parts = _checked_parts(input, key)
        mask = _mask_across(input, parts)
        if mask is not None and _is_all(parts[input._axis]) and _is_fill(input, value):
            local = wrap(input._block._pattern, at_entries(input, mask))  # type: ignore[arg-type, attr-defined]
        else:
            local, partition = _located(input, parts)
            if not is_single:
                value = _value_for(input, value, partition, _region_shape(input, local, partition), input._axis)
            elif isinstance(value, Tensor):
                value = shared(partition.comm, value)
            if isinstance(input, Sparse) and all(map(_is_all, parts)):
                local = key  # Writing a number to everything changes the fill, where a slice would store it.
    on_all_ranks(input._partition.comm, lambda: input._block.__setitem__(local, value))
    if isinstance(input, Sparse):
        input._note_new_pattern()
