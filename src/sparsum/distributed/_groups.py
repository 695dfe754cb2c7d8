"""The serial reducers on several ranks. They see groups whose members lie on all ranks, and need no change."""

import functools
import math
from typing import cast

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._ops.reduce.apply import Reducer
from sparsum._pattern import Shape
from sparsum._tensor import SparseTensor, values_of
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import shared, total
from sparsum.distributed._comm import combined


def _worst(dtype: torch.dtype, largest: bool) -> float:
    if dtype == torch.bool:
        return not largest
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least if largest else most


class _DenseGroups:
    """As `Groups`, for a dense block. What it spreads broadcasts against the block."""

    def __init__(self, block: Tensor, reduced: Shape) -> None:
        self.reduced, self.device = reduced, block.device
        self.outer = [1 if dim in reduced else size for dim, size in enumerate(block.shape)]
        self.inner = [size if dim in reduced else 1 for dim, size in enumerate(block.shape)]
        self.length = math.prod(self.inner)
        self.stored = torch.full((math.prod(self.outer),), self.length, device=block.device)

    def sum(self, terms: Tensor) -> Tensor:
        return terms.sum(self.reduced, dtype=terms.dtype).flatten()

    def extreme(self, values: Tensor, largest: bool) -> Tensor:
        if not self.length:
            return values.new_zeros(self.stored.shape)
        return (torch.amax if largest else torch.amin)(values.detach(), self.reduced).flatten()

    def spread(self, by_group: Tensor) -> Tensor:
        return by_group.reshape(self.outer)

    def positions(self) -> Tensor:
        return torch.arange(self.length, device=self.device).view(self.inner)

    def first_unstored(self) -> Tensor:
        return self.stored


class _SplitGroups:
    """As `Groups`, with the split axis the first of those reduced. A vector over the groups is a plain tensor."""

    def __init__(self, input: Distributed, reduced: Shape) -> None:
        block, self.comm = input._block, input._partition.comm
        kept = tuple(dim for dim in range(input.ndim) if dim not in reduced)
        self.own = (
            Groups(block._pattern, kept, False) if isinstance(block, SparseTensor) else _DenseGroups(block, reduced)
        )
        self.length = math.prod(input.shape[dim] for dim in reduced)
        self.offset = input._partition.start * math.prod(input.shape[dim] for dim in reduced if dim != input._axis)

    def sum(self, terms: Tensor) -> Tensor:
        return total(self.comm, self.own.sum(terms))

    def extreme(self, values: Tensor, largest: bool) -> Tensor:
        offered = self.own.extreme(values, largest).masked_fill(self.own.stored == 0, _worst(values.dtype, largest))
        best = combined(self.comm, offered, torch.maximum if largest else torch.minimum)
        return best.masked_fill_(self.stored == 0, 0)

    def spread(self, by_group: Tensor) -> Tensor:
        return self.own.spread(shared(self.comm, by_group))

    @functools.cached_property
    def stored(self) -> Tensor:
        if isinstance(self.own, _DenseGroups):
            return torch.full_like(self.own.stored, self.length)
        return combined(self.comm, self.own.stored)

    @functools.cached_property
    def unstored(self) -> Tensor:
        return self.length - self.stored

    def positions(self) -> Tensor:
        return self.own.positions() + self.offset

    def first_unstored(self) -> Tensor:
        first = self.own.first_unstored()
        return combined(
            self.comm, torch.where(first < self.own.length, first + self.offset, self.length), torch.minimum
        )


def reduce_over_ranks(reducer: Reducer, input: Distributed, dims: Shape, keepdim: bool) -> list[Tensor]:
    """A serial reducer's results along `dims`, which include the split axis."""
    block = input._block
    values, fill = (values_of(block), block.fill_value) if isinstance(block, SparseTensor) else (block, 0)
    shape = [1 if dim in dims else size for dim, size in enumerate(input.shape) if keepdim or dim not in dims]
    return [result.reshape(shape) for result in reducer(cast(Groups, _SplitGroups(input, dims)), values, fill)]
