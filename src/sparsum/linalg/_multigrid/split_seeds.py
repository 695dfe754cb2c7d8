"""Starts aggregates that span ranks, so that their quality does not depend on where the matrix is cut."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum.distributed._redistribute import pointers
from sparsum.linalg._multigrid.matrices import Matrix

if TYPE_CHECKING:
    from sparsum.linalg._multigrid.ghosts import Window

# This many consecutive ranks form a chain, and take turns. That gives the serial aggregates, which on a regular mesh
# save up to a third of the iterations over those of bidding. Seeding is one light pass, so a few turns cost little.
CHAIN = 8
# The golden ratio's fraction in 32 bits: multiples of it scatter neighbours' numbers, so that many nodes win at once.
SCATTERING = 0x9E3779B1
NO_BID = -1


def entries_of(ptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The lengths of these rows, and where their entries are."""
    starts = ptr[rows].long()
    lengths = ptr[rows + 1] - starts
    shifts = (starts - pointers(lengths)[:-1]).repeat_interleave(lengths)
    return lengths, shifts + torch.arange(len(shifts), device=CPU)


def seed_across_ranks(window: "Window", graph: Matrix, grades: Tensor) -> tuple[Tensor, int]:
    """The labels, and how many aggregates this rank started. A label is that rank's first node plus a count there."""
    from sparsum._kernels.host.coarsening import MUTUAL, NO_AGGREGATE, seed

    rank, ranks = window.comm.rank, window.comm.size
    first = rank - rank % CHAIN
    low, high = window.partition.offsets[first], window.partition.offsets[min(first + CHAIN, ranks)]
    beyond = window.ghost_places[(window.ghosts < low) | (window.ghosts >= high)]
    labels, count = torch.full((window.size,), NO_AGGREGATE, device=CPU), 0
    for turn in range(min(CHAIN, ranks)):
        if turn == rank - first:
            # Other chains are at work too, so their nodes count as taken.
            taken = (labels != NO_AGGREGATE).index_fill_(0, beyond, True).nonzero()[:, 0]
            earlier = labels[taken]
            count = seed(graph.csr, grades, labels.index_fill_(0, beyond, 0))
            labels.add_(labels != NO_AGGREGATE, alpha=window.start).index_copy_(0, taken, earlier)
        window.completed(window.onto_owners(labels, torch.maximum))
    if ranks <= CHAIN:
        return labels, count
    ptr, idx = graph.pattern.arrays
    free = (labels == NO_AGGREGATE).nonzero()[:, 0]
    lengths, entries = entries_of(ptr, free)
    is_mutual = grades[entries] == MUTUAL
    links = free.repeat_interleave(lengths)[is_mutual], idx[entries[is_mutual]].long()
    return labels, _seed_by_bidding(window, labels, *links, window.start + count) - window.start


def _bids(numbers: Tensor) -> Tensor:
    """Distinct for distinct nodes, and not negative."""
    return ((numbers * SCATTERING & 0xFFFFFFFF) >> 12 << 42) | numbers


def _seed_by_bidding(window: "Window", labels: Tensor, nodes: Tensor, neighbours: Tensor, label: int) -> int:
    """The serial rule, in rounds after Luby: a node bids for itself and its neighbours, and must win them all.

    `nodes` and `neighbours` list the mutual links of this rank's free nodes. New aggregates take labels
    from `label` on, and the next is returned.
    """
    from sparsum._kernels.host.coarsening import NO_AGGREGATE

    def highest(known: Tensor, places: Tensor, offers: Tensor) -> Tensor:
        return window.completed(window.onto_owners(known.scatter_reduce_(0, places, offers, "amax"), torch.maximum))

    def never(is_so: Tensor) -> Tensor:
        """Whether it holds for none of the links of each link's node."""
        is_marked = torch.zeros_like(labels, dtype=torch.bool).index_fill_(0, nodes[is_so], True)
        return ~is_marked[nodes]

    themselves = nodes.unique_consecutive()
    nodes, neighbours = torch.cat([themselves, nodes]), torch.cat([themselves, neighbours])
    while True:
        is_open = never(labels[neighbours] != NO_AGGREGATE)
        nodes, neighbours = nodes[is_open], neighbours[is_open]
        if not window.total(len(nodes)):
            return label
        bids = _bids(window.in_whole(nodes))
        has_won = never(highest(torch.full_like(labels, NO_BID), neighbours, bids)[neighbours] != bids)
        winners, numbers = nodes[has_won].unique(return_inverse=True)
        highest(labels, neighbours[has_won], numbers + label)
        label += len(winners)
