"""A pattern's entries in groups, one for each position along the dimensions that a reduction keeps."""

import functools
import math

import torch
from torch import Tensor

from sparsum._autograd.moves import collect, combined, gather, scatter_sum, spread
from sparsum._autograd.primitive import Options, Primitive
from sparsum._kernels import backend_for
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import Coalesced, project
from sparsum._pattern.pattern import is_mostly_empty


def wants_compact(pattern: Pattern, kept: Shape) -> bool:
    """Whether a table over the kept dimensions would dwarf the pattern."""
    if pattern.format != "coo" and kept == (pattern.major,):
        return False
    return is_mostly_empty(math.prod(pattern.shape[dim] for dim in kept), pattern.nnz)


def _labels(runs: Tensor, entries: int) -> Tensor:
    return backend_for(runs, entries).expand_rows(runs, entries)


def ranks_in_runs(runs: Tensor | None, entries: int, device: torch.device) -> Tensor:
    """How far each entry stands from the start of its run."""
    if runs is None:
        return torch.zeros(entries, dtype=torch.int64, device=device)
    return torch.arange(entries, device=device) - gather(runs, _labels(runs, entries))


class Groups:
    """Maps between vectors over the entries and vectors over the groups, which are in row-major order.

    If `compact`, only the groups that hold an entry exist. Otherwise all do, and most methods can be compiled.
    """

    def __init__(self, pattern: Pattern, kept: Shape, compact: bool) -> None:
        self.pattern, self.kept, self.compact = pattern, kept, compact
        self.sizes = [pattern.shape[dim] for dim in kept]
        self.reduced = tuple(dim for dim in range(len(pattern.shape)) if dim not in kept)
        # The positions in each group, stored or not.
        self.length = math.prod(pattern.shape[dim] for dim in self.reduced)
        self.count = self.occupied.pattern.nnz if compact else math.prod(self.sizes)
        self.are_rows = not compact and pattern.format != "coo" and kept == (pattern.major,)

    @functools.cached_property
    def occupied(self) -> Coalesced:
        """The groups that hold an entry, and the run of entries in each."""
        return project(self.pattern, self.kept)

    def sum(self, terms: Tensor) -> Tensor:
        if self.compact:
            return combined(terms, self.occupied)
        if not self.kept:
            return terms.sum(0, keepdim=True, dtype=terms.dtype)
        return collect(self.pattern, self.kept, terms).flatten()

    def prod(self, factors: Tensor) -> Tensor:
        """Neighbours are multiplied until one is left. That needs no atomics, and no care for zeros in derivatives."""
        _, order, runs = self.occupied
        factors = gather(factors, order, distinct=True)
        while runs is not None and len(factors) >= len(runs):
            ranks = ranks_in_runs(runs, len(factors), factors.device)
            left = (ranks % 2 == 0).nonzero()[:, 0]
            right = torch.where(torch.cat([ranks[1:], ranks[:1]])[left] > 0, left + 1, -1)
            factors = gather(factors, left, distinct=True) * gather(factors, right, distinct=True, fill=1)
            runs = torch.searchsorted(left, runs.long())
        return torch.where(self.stored > 0, self._placed(factors), 1)

    def extreme(self, values: Tensor, largest: bool) -> Tensor:
        """The largest or least entry, or 0 if there is none. NaN wins, and no gradient passes."""
        return _EXTREME(self.pattern, (int(largest), int(self.compact), *self.kept), values.detach())

    def spread(self, by_group: Tensor) -> Tensor:
        """For each entry, its group's element."""
        pattern = self.pattern
        if self.compact:
            return gather(by_group, pattern.cached(("groups", self.kept), self._label_entries))
        return spread(pattern, self.kept, by_group.reshape(self.sizes)) if self.kept else by_group.expand(pattern.nnz)

    @functools.cached_property
    def stored(self) -> Tensor:
        pattern = self.pattern

        def count() -> Tensor:
            if self.are_rows and not pattern.store.traced:
                return pattern.arrays[0].diff().long()
            return self.sum(torch.ones(pattern.nnz, dtype=torch.int64, device=pattern.device))

        return count() if pattern.store.traced else pattern.cached(("counts", self.kept, self.compact), count)

    @functools.cached_property
    def unstored(self) -> Tensor:
        return self.length - self.stored

    def positions(self) -> Tensor:
        """Each entry's row-major offset within its group."""
        return self.pattern.keys(self.reduced).long()

    def ranks(self) -> Tensor:
        """How many entries of its group are stored before each."""
        pattern = self.pattern
        order, runs = (None, pattern.arrays[0]) if self.are_rows else self.occupied[1:]
        return self._unsorted(ranks_in_runs(runs, pattern.nnz, pattern.device), order)

    def first_unstored(self) -> Tensor:
        """Each group's first position that holds no entry, or its length if there is none."""
        # Positions rise within a group, so they equal their ranks just until the first one that is not stored.
        return self.sum((self.positions() == self.ranks()).long())

    def _label_entries(self) -> Tensor:
        _, order, runs = self.occupied
        entries = self.pattern.nnz
        labels = torch.arange(entries, device=self.pattern.device) if runs is None else _labels(runs, entries)
        return self._unsorted(labels, order)

    @staticmethod
    def _unsorted(by_run: Tensor, order: Tensor | None) -> Tensor:
        return by_run if order is None else scatter_sum(by_run, order, len(order), distinct=True)

    def _placed(self, by_run: Tensor) -> Tensor:
        """A vector over the groups from one over those that hold an entry."""
        if self.compact:
            return by_run
        return collect(self.occupied.pattern, tuple(range(len(self.kept))), by_run).flatten()


def _extreme(pattern: Pattern, options: Options, values: Tensor) -> Tensor:
    groups, reduce = Groups(pattern, options[2:], bool(options[1])), "amax" if options[0] else "amin"
    backend = backend_for(values)
    if not groups.kept and pattern.nnz:
        return getattr(values, reduce)(0, keepdim=True)  # type: ignore[no-any-return]
    runs, order = (groups.occupied.runs, groups.occupied.order) if groups.compact else pattern.grouped(groups.kept)
    values = gather(values, order)
    return values.clone() if runs is None else backend.segment_reduce(values, runs, reduce)


_EXTREME = Primitive(_extreme, [], lambda pattern, options, _: (Groups(pattern, options[2:], bool(options[1])).count,))


def _pool_sum(pattern: Pattern, kept: Options, values: Tensor) -> Tensor:
    groups = Groups(pattern, kept, wants_compact(pattern, kept))
    return groups.spread(groups.sum(values.detach())).contiguous()


def _pool_max(pattern: Pattern, kept: Options, values: Tensor) -> Tensor:
    groups = Groups(pattern, kept, wants_compact(pattern, kept))
    return groups.spread(groups.extreme(values, largest=True)).contiguous()


# pool_sum(pattern, kept, values): for each entry, its group's sum. No table shows, so any pattern can be compiled.
pool_sum: Primitive = Primitive(_pool_sum, [lambda *args: pool_sum(*args)], lambda pattern, *_: (pattern.nnz,))
# pool_max(pattern, kept, values): for each entry, its group's largest. It has no derivative: detach the values.
pool_max = Primitive(_pool_max, [], lambda pattern, *_: (pattern.nnz,))
