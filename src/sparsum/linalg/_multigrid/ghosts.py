"""A level's unknowns on several ranks.

A rank's places are its own unknowns with its ghosts on either side, all in the order of the whole. Its matrices have
an empty row for each ghost, so they are square and sorted, and the serial kernels take them as they are.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.arrays import CPU
from sparsum._ops.create.construct import coo_tensor
from sparsum._pattern import Pattern
from sparsum._tensor import wrap
from sparsum.distributed._collectives import Route, concatenated
from sparsum.distributed._comm import combined, numbers_of_all, objects_of_all
from sparsum.distributed._exchange import exchanging
from sparsum.distributed._halo import request
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import pointers
from sparsum.linalg._multigrid.matrices import Linear, Matrix
from sparsum.linalg._multigrid.split_seeds import entries_of, seed_across_ranks
from sparsum.linalg._multigrid.unknowns import Item, Unknowns

Combine = Callable[[Tensor, Tensor], Tensor]


class _Product(NamedTuple):
    run: Callable[[Tensor], Tensor]

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self.run(dense)


def _csr(ptr: Tensor, idx: Tensor, values: Tensor, width: int) -> Matrix:
    dtype = arrays.index_dtype_for(len(idx), len(ptr), width)
    return Matrix(Pattern("csr", (len(ptr) - 1, width), ptr.to(dtype), idx.to(dtype)), values)


def _summed(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Matrix:
    return Matrix.of(coo_tensor(torch.stack([rows, columns]), values, (size, size)))


def _sums_of_runs(lengths: Tensor, runs: Sequence[int]) -> list[int]:
    return pointers(lengths)[pointers(torch.tensor(runs, device=CPU))].diff().tolist()


def _sent_rows(route: Route, matrix: Matrix, rows: Tensor, columns: Unknowns) -> tuple[Tensor, Tensor, Tensor]:
    """Sends these rows, and returns the lengths, the columns in the whole and the values of those that come."""
    ptr, idx = matrix.pattern.arrays
    lengths, entries = entries_of(ptr, rows)
    coming = route(lengths)
    route = Route(route.comm, _sums_of_runs(lengths, route.sent), _sums_of_runs(coming, route.received))
    return coming, route(columns.in_whole(idx[entries].long())), route(matrix.values[entries])


class Shares(Unknowns):
    """Unknowns that are split over the ranks, with no ghosts."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition.extent)
        self.partition, self.comm, self.start = partition, partition.comm, partition.start

    def over_ranks(self, part: Tensor, combine: Combine = torch.add) -> Tensor:
        return combined(self.comm, part, combine)

    def total(self, count: int) -> int:
        return int(self.over_ranks(torch.tensor(count, dtype=torch.int64, device=CPU)))

    def greatest(self, number: float) -> float:
        return float(self.over_ranks(torch.tensor(number, dtype=torch.float64, device=CPU), torch.maximum))

    def first(self, item: Item | None) -> Item | None:
        return next((found for found in objects_of_all(self.comm, item) if found is not None), None)

    def _counted(self, own_count: int) -> Partition:
        return Partition.of_lengths(self.comm, *numbers_of_all(self.comm, own_count))


class Window(Shares):
    """A rank's own unknowns, and as ghosts the others among `wanted`. Making one is collective.

    A coarser level with no more than `most_replicated` unknowns is held whole by every rank.
    """

    def __init__(self, partition: Partition, wanted: Tensor, most_replicated: float) -> None:
        super().__init__(partition)
        start, stop, self.most_replicated = partition.start, partition.stop, most_replicated
        self.ghosts = wanted[self._is_foreign(wanted)].long().unique()
        if start == stop and not len(self.ghosts) and self.extent:
            self.ghosts = self.ghosts.new_zeros(1)  # So no step meets an empty vector.
        self.before = int((self.ghosts < start).sum())
        self.after, self.size = self.before + partition.length, len(self.ghosts) + partition.length
        asked, self._route = request(partition, self.ghosts)
        self._asked = asked + self.before
        sent, received = self._route.sent, self._route.received
        self._lent = {CPU: {peer: rows for peer, rows in enumerate(self._asked.split(list(sent))) if len(rows)}}
        lengths = (partition.length if peer == self.comm.rank else count for peer, count in enumerate(received))
        places = Partition.of_lengths(self.comm, lengths).offsets
        self._borrowed = {peer: slice(*places[peer : peer + 2]) for peer, count in enumerate(received) if count}

    def _is_foreign(self, numbers: Tensor) -> Tensor:
        return (numbers < self.partition.start).logical_or_(numbers >= self.partition.stop)

    def _like(self, partition: Partition, wanted: Tensor) -> "Window":
        return Window(partition, wanted, self.most_replicated)

    def _lent_on(self, device: torch.device) -> dict[int, Tensor]:
        if device not in self._lent:
            self._lent[device] = {peer: rows.to(device) for peer, rows in self._lent[CPU].items()}
        return self._lent[device]

    @property
    def ghost_places(self) -> Tensor:
        places = torch.arange(len(self.ghosts), device=CPU)
        places[self.before :] += self.partition.length
        return places

    def in_whole(self, places: Tensor) -> Tensor:
        numbers = places + (self.start - self.before)
        ghosts = self._is_foreign(numbers).nonzero()[:, 0]
        among = places[ghosts]
        numbers[ghosts] = self.ghosts[torch.where(among < self.before, among, among - self.partition.length)]
        return numbers

    def places_of(self, numbers: Tensor) -> Tensor:
        places, ghosts = numbers + (self.before - self.start), self._is_foreign(numbers).nonzero()[:, 0]
        places[ghosts] = self.ghost_places[torch.searchsorted(self.ghosts, numbers[ghosts].long())].to(places.dtype)
        return places

    def _moved(self, places: Tensor, source: "Window") -> Tensor:
        """Places of `source`, all of whose ghosts this has too."""
        table = torch.arange(source.size, dtype=arrays.index_dtype_for(self.size), device=CPU)
        table += self.before - source.before
        table[source.ghost_places] = self.places_of(source.ghosts).to(table.dtype)
        return table.index_select(0, places)

    def _with_empty_ghost_rows(self, ptr: Tensor) -> Tensor:
        return torch.cat([ptr.new_zeros(self.before), ptr, ptr[-1:].expand(self.size - self.after)])

    def _own_rows(self, matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
        ptr, idx = matrix.pattern.arrays
        first, last = int(ptr[self.before]), int(ptr[self.after])
        return ptr[self.before : self.after + 1] - first, idx[first:last], matrix.values[first:last]

    def squared(self, rows: Matrix) -> Matrix:
        """From this rank's rows with the whole's columns."""
        ptr, idx = rows.pattern.arrays
        return _csr(self._with_empty_ghost_rows(ptr), self.places_of(idx), rows.values, self.size)

    def dot(self, left: Tensor, right: Tensor) -> float:
        return float(super().dot(self.own(left), self.own(right)))

    def own(self, vector: Tensor) -> Tensor:
        return vector[self.before : self.after]

    def padded(self, own: Tensor, dtype: torch.dtype) -> Tensor:
        vector = arrays.empty(dtype, self.size, *own.shape[1:], device=own.device)
        vector[: self.before], vector[self.before : self.after], vector[self.after :] = 0, own, 0
        return vector

    def completed(self, vector: Tensor) -> Tensor:
        vector = vector.contiguous()
        sends = {peer: vector.index_select(0, rows) for peer, rows in self._lent_on(vector.device).items()}
        with exchanging(self.comm, vector.device, sends, {peer: vector[run] for peer, run in self._borrowed.items()}):
            return vector

    def without_ghosts(self, vector: Tensor) -> Tensor:
        return self.padded(self.own(vector), vector.dtype)

    def onto_owners(self, terms: Tensor, combine: Combine = operator.add) -> Tensor:
        """Combines what all ranks have at their ghosts into the owners' places, in the order of the ranks."""
        lent = self._lent_on(terms.device)
        arrived = {peer: terms.new_empty(len(rows), *terms.shape[1:]) for peer, rows in lent.items()}
        with exchanging(self.comm, terms.device, {peer: terms[run] for peer, run in self._borrowed.items()}, arrived):
            pass
        for peer, rows in lent.items():
            terms.index_copy_(0, rows, combine(terms.index_select(0, rows), arrived[peer]))
        return terms

    def add_up(self, terms: Tensor) -> None:
        self.completed(self.onto_owners(terms))

    def adopted(self, vector: Tensor, source: Unknowns) -> Tensor:
        return self.completed(self.padded(source.own(vector), vector.dtype))

    def reading(self, matrix: Matrix) -> Linear:
        return _Product(lambda dense: matrix @ self.completed(dense))

    def summing(self, matrix: Matrix) -> Linear:
        return _Product(lambda dense: self.onto_owners(matrix @ dense))

    def of_nodes(self, nodes: Tensor) -> tuple[Tensor, Unknowns]:
        distinct, own = self.own(nodes).unique_consecutive(return_inverse=True)
        partition = self._counted(len(distinct))
        numbers = self.adopted(own + partition.start, Shares(partition))
        window = self._like(partition, numbers)
        return window.places_of(numbers), window

    def seeded(self, graph: Matrix, grades: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[int, Unknowns]]]:
        from sparsum._kernels.host.coarsening import NO_AGGREGATE

        labels, count = seed_across_ranks(self, graph, grades)
        partition = self._counted(count)

        def placed(labels: Tensor) -> tuple[int, Unknowns]:
            offsets, counted = (torch.tensor(x.offsets, device=CPU) for x in (self.partition, partition))
            others = self._is_foreign(labels).nonzero()[:, 0]
            lone, others = others[labels[others] == NO_AGGREGATE], others[labels[others] != NO_AGGREGATE]
            owners = torch.searchsorted(offsets, labels[others], right=True) - 1
            numbers = labels[others] + (counted - offsets)[owners]
            window = self._like(partition, numbers)
            labels += window.before - self.start
            labels[others], labels[lone] = window.places_of(numbers), NO_AGGREGATE
            return window.size, window

        return labels, placed

    def expanded(self, is_used: Tensor) -> Unknowns:
        counts = is_used.sum(1)
        own = pointers(self.own(counts))
        partition = self._counted(int(own[-1]))
        firsts = self.adopted(own[:-1] + partition.start, Shares(partition))[self.ghost_places]
        is_used = is_used[self.ghost_places]
        return self._like(partition, (firsts[:, None] + is_used.cumsum(1) - 1)[is_used])

    def with_ghost_rows(self, P: Matrix, columns: Unknowns) -> tuple[Matrix, Unknowns]:
        assert isinstance(columns, Window)
        lengths, numbers, arrived = _sent_rows(self._route, P, self._asked, columns)
        wider = self._like(columns.partition, torch.cat([columns.ghosts, numbers]))
        (ptr, idx, values), around, places = self._own_rows(P), pointers(lengths), wider.places_of(numbers)
        cut, idx = int(around[self.before]), wider._moved(idx, columns)
        dtype = arrays.index_dtype_for(len(idx) + len(places), wider.size)
        ends = around[self.before + 1 :] + len(idx)
        ptr = torch.cat([around[: self.before].to(dtype), ptr.to(dtype) + cut, ends.to(dtype)])
        idx = torch.cat([places[:cut].to(dtype), idx, places[cut:].to(dtype)])
        return _csr(ptr, idx, torch.cat([arrived[:cut], values, arrived[cut:]]), wider.size), wider

    def assembled(self, terms: Matrix, P: Matrix, fine: Unknowns) -> tuple[Matrix, Matrix, Unknowns]:
        assert isinstance(fine, Window)
        lengths, numbers, arrived = _sent_rows(self._route.back, terms, self.ghost_places, self)
        wider = self._like(self.partition, torch.cat([self.ghosts, numbers]))
        rows = (self._asked + (wider.before - self.before)).repeat_interleave(lengths)
        ptr, idx, values = self._own_rows(terms)
        own = _csr(wider._with_empty_ghost_rows(ptr), wider._moved(idx, self), values, wider.size)
        coarse = Matrix.of(wrap(*own) + wrap(*_summed(rows, wider.places_of(numbers), arrived, wider.size)))
        ptr, idx, values = fine._own_rows(P)
        ptr = fine._with_empty_ghost_rows(ptr)
        if self.extent > self.most_replicated:
            return coarse, _csr(ptr, wider._moved(idx, self), values, wider.size), wider
        P = _csr(ptr, self.in_whole(idx.long()), values, self.extent)
        own_ptr, own_idx, values = wider._own_rows(coarse)
        whole = gathered(self.partition, _csr(own_ptr, wider.in_whole(own_idx.long()), values, self.extent))
        return whole, P, Replica(self.partition)


class Replica(Unknowns):
    """The first level that every rank holds whole. From there on all do the same work, and send nothing."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition.extent)
        self.partition = partition

    def adopted(self, vector: Tensor, source: Unknowns) -> Tensor:
        return concatenated(self.partition, source.own(vector))

    def summing(self, matrix: Matrix) -> Linear:
        return _Product(lambda dense: combined(self.partition.comm, matrix @ dense))


def gathered(partition: Partition, rows: Matrix) -> Matrix:
    ptr, idx = rows.pattern.arrays
    whole_ptr = pointers(concatenated(partition, ptr.diff().long()))
    entries = Partition(partition.comm, tuple(whole_ptr[list(partition.offsets)].tolist()))
    return _csr(whole_ptr, concatenated(entries, idx.long()), concatenated(entries, rows.values), rows.shape[1])
