"""A block's columns, split into those whose dense rows this rank owns and the ghosts, whose rows it must ask for."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.primitive import Options
from sparsum._autograd.products import PLAIN, sddmm, spmm
from sparsum._kernels import arrays, backend_for
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, follow
from sparsum._pattern.pattern import outside_transforms
from sparsum.distributed._collectives import Route
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import sorted_to_owners

# Picking out the owned entries costs about a quarter of a product. While the rows that have ghosts hold less than
# this share of the entries, it is cheaper to multiply all entries, wrongly in those rows, and do those rows again.
FEW_IN_BOUNDARY = 1 / 8


class Request(NamedTuple):
    """The rows of this rank that the ranks asked for, and the route on which they go."""

    rows: Tensor
    route: Route


def request(partition: Partition, wanted: Tensor) -> Request:
    """Tell the owners which rows this rank wants. They are global, sorted and distinct."""
    asking = sorted_to_owners(wanted, partition)
    return Request(asking(wanted) - partition.start, asking.back)


class Part(NamedTuple):
    """Some of a block's entries, renumbered. `source` says where their values are among the block's."""

    pattern: Pattern
    source: Source

    def times(self, flip: Options, values: Tensor, dense: Tensor) -> Tensor:
        if self.source is None:
            return spmm.compute(self.pattern, flip, values, dense)
        ptr, idx, order = self.pattern.compressed(flip[0])
        order = self.pattern.cached(("source", flip), lambda: follow(self.source, order))
        return backend_for(dense).spmm(ptr, idx, values, order, dense)

    def dots(self, left: Tensor, right: Tensor) -> Tensor:
        return sddmm.compute(self.pattern, (), left, right)


class Halo:
    """A CSR block beside a dense operand on `partition`. Making one is collective, and its parts are then local."""

    def __init__(self, block: Pattern, partition: Partition) -> None:
        self.partition, self.shape = partition, block.shape
        # The arrays and not the pattern, whose cache holds this.
        self._ptr, self._idx = ptr, idx = block.arrays
        self._backend = backend_for(idx, block.nnz)
        entries = (idx < partition.start).logical_or_(idx >= partition.stop).nonzero()[:, 0].to(ptr.dtype)
        self._ghosts, columns = idx[entries].long().unique(return_inverse=True)
        owners = torch.searchsorted(ptr, entries, right=True) - 1
        self.boundary, rows = owners.unique_consecutive(return_inverse=True)
        shape = len(self.boundary), len(self._ghosts)
        self.ghost = Part(Pattern.from_sorted(torch.stack([rows, columns]), shape, "csr", ptr.dtype), entries)
        in_boundary = int((ptr[self.boundary + 1] - ptr[self.boundary]).sum())
        self._boundary_is_small = in_boundary <= FEW_IN_BOUNDARY * block.nnz
        self.request = request(partition, self._ghosts)

    def _owned_of(self, ptr: Tensor, idx: Tensor, source: Source) -> Part:
        ptr, idx, kept = self._backend.slice_columns(ptr, idx, None, self.partition.start, self.partition.stop)
        return Part(Pattern("csr", (len(ptr) - 1, self.partition.length), ptr, idx), follow(source, kept))

    @functools.cached_property
    def owned(self) -> Part:
        if not len(self.boundary):
            return self._clamped
        return outside_transforms(lambda: self._owned_of(self._ptr, self._idx, None))

    @functools.cached_property
    def _clamped(self) -> Part:
        """All entries, with the ghosts moved onto an owned column: right in every row but the boundary's."""
        start, stop = self.partition.start, self.partition.stop
        idx = outside_transforms(lambda: arrays.copy(self._idx).clamp_(start, max(start, stop - 1)).sub_(start))
        return Part(Pattern("csr", (self.shape[0], stop - start), self._ptr, idx), None)

    @functools.cached_property
    def _owned_in_boundary(self) -> Part:
        return outside_transforms(
            lambda: self._owned_of(*self._backend.take_rows(self._ptr, self._idx, None, self.boundary))
        )

    def owned_product(self, values: Tensor, dense: Tensor) -> Tensor:
        if not self._boundary_is_small or not len(self.boundary):
            return self.owned.times(PLAIN, values, dense)
        out = self._clamped.times(PLAIN, values, dense)
        return out.index_copy_(0, self.boundary, self._owned_in_boundary.times(PLAIN, values, dense))

    def owned_dots(self, left: Tensor, right: Tensor) -> Tensor:
        """left[i] . right[j] at every entry of the block. Those at ghosts are still to be written."""
        if self._boundary_is_small:
            return self._clamped.dots(left, right)
        assert self.owned.source is not None
        return backend_for(left).scatter(self.owned.dots(left, right), self.owned.source, len(self._idx))

    def closure(self) -> tuple[Request, Pattern]:
        """A request for the ghost and the owned rows together, and the block with its columns numbered as they come."""
        start, stop, ghosts = self.partition.start, self.partition.stop, self._ghosts
        before = int((ghosts < start).sum())
        wanted = torch.cat([ghosts[:before], torch.arange(start, stop, device=ghosts.device), ghosts[before:]])
        idx, places = self._idx + (before - start), self.ghost.pattern.arrays[1]
        idx[self.ghost.source] = torch.where(places < before, places, places + (stop - start))
        return request(self.partition, wanted), Pattern("csr", (self.shape[0], len(wanted)), self._ptr, idx)
