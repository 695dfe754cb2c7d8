"""Starts aggregates that span ranks, so that their quality does not depend on where the matrix is cut."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from sparsum.linalg._multigrid.ghosts import Window

# The golden ratio's fraction in 32 bits: multiples of it scatter neighbours' numbers, so that many nodes win at once.
SCATTERING = 0x9E3779B1
NO_BID = -1


def _bids(numbers: Tensor) -> Tensor:
    """Distinct for distinct nodes, and not negative."""
    return ((numbers * SCATTERING & 0xFFFFFFFF) >> 12 << 42) | numbers


def seed_borders(window: "Window", labels: Tensor, nodes: Tensor, neighbours: Tensor, label: int) -> int:
    """The serial rule, in rounds after Luby: a node bids for itself and its neighbours, and must win them all.

    `nodes` ascends, and with `neighbours` lists the mutual links of this rank's free nodes. New aggregates take labels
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
