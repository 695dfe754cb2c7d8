"""An order of a graph's nodes in which consecutive blocks have few neighbours outside.

The ranks contract the graph together until it is small. Each then orders that by recursive bisection, and the order
is handed back down: a node's place follows its cluster's. Any stretch of such an order is compact, so it can be cut
wherever the entries balance. Nothing depends on how the graph was split, but the number of blocks.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum._tensor import SparseTensor, eager_only, values_of
from sparsum._text.numbers import Array
from sparsum.distributed._array import tracked
from sparsum.distributed._collectives import concatenated
from sparsum.distributed._comm import numbers_of_all
from sparsum.distributed._fetch import rows_at
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import Summation, balanced_partition, global_coords, pointers
from sparsum.distributed._reorder import argsorted
from sparsum.distributed._types import Compressed, DNDarray

# Contraction stops at this many clusters for each block. Fewer make ragged blocks, and more are more to gather.
CLUSTERS_PER_BLOCK = 64
# A cluster's strongest links are enough to place it, and the limit keeps what is gathered small in any graph.
MOST_LINKS = 12
_MIXER = 0x9E3779B1  # 2^32 divided by the golden ratio, whose multiples are spread evenly.


class _Graph(NamedTuple):
    """This rank's nodes: how many entries link each to each other node, both ways, and the entries that each holds."""

    links: SparseTensor
    weights: Tensor
    nodes: Partition


def _linked(coords: Tensor, counts: Tensor, weights: Tensor, nodes: Partition) -> _Graph:
    between = coords[0] != coords[1]
    return _Graph(Summation(coords[:, between], (nodes.extent,) * 2, nodes)(counts[between]), weights, nodes)


def _sums_over_ranks(nodes: Partition, number: int) -> Partition:
    return Partition.of_lengths(nodes.comm, *numbers_of_all(nodes.comm, number))


def _closest(graph: _Graph) -> Tensor:
    """Each node's neighbour with the most links for their weights. Both ends give a link one score, and ties go to
    the lower number, so the only cycles are pairs that choose each other.
    """
    links, weights, nodes = graph
    rows, columns = ends = global_coords(links._pattern, nodes)
    sizes = rows_at(nodes, weights, ends).clamp_min(1).double()
    # Where all scores are equal, as in a grid, whole lines of nodes would otherwise choose one way.
    noise = ((rows * columns + rows + columns) * _MIXER >> 11 & 0xFFFF).double() / 2**20
    scores = values_of(links) * (1 + noise) / (sizes[0] * sizes[1])
    rows, own = rows - nodes.start, torch.arange(nodes.start, nodes.stop, device=rows.device)
    is_best = scores == scores.new_zeros(nodes.length).scatter_reduce_(0, rows, scores, "amax")[rows]
    # A node without neighbours may join any other, and must, or such nodes would never get fewer.
    return (own & ~1).scatter_reduce_(0, rows[is_best], columns[is_best], "amin", include_self=False)


def _clusters(graph: _Graph) -> tuple[Tensor, int]:
    """Each node joins its closest. The cluster of each of this rank's nodes, and the number of clusters."""
    nodes, parents = graph.nodes, _closest(graph)
    own = torch.arange(nodes.start, nodes.stop, device=parents.device)
    parents = torch.where((rows_at(nodes, parents, parents) == own) & (own < parents), own, parents)
    while True:
        before, parents = parents, rows_at(nodes, parents, parents)
        if not _sums_over_ranks(nodes, int((before != parents).sum())).extent:
            break
    roots = _sums_over_ranks(nodes, int((parents == own).sum()))
    return rows_at(nodes, (parents == own).cumsum(0) + (roots.start - 1), parents), roots.extent


def _contracted(graph: _Graph, clusters: Tensor, count: int) -> _Graph:
    links, weights, nodes = graph
    coarse = Partition.even(nodes.comm, count)
    ends = rows_at(nodes, clusters, global_coords(links._pattern, nodes))
    return _linked(ends, values_of(links), Summation(clusters[None], (count,), coarse)(weights).to_dense(), coarse)


def _bisected(lengths: Any, weights: Array, before: float, shares: Array) -> Array:
    """The nodes of a small graph in order. `shares` are the running weights at which blocks end, from `before` on."""
    from scipy.sparse.csgraph import connected_components, dijkstra

    if len(weights) < 2:
        return np.arange(len(weights))
    _, components = connected_components(lengths, directed=False)
    ends, distances = np.cumsum(np.bincount(components)) - 1, [np.zeros(len(weights))]
    for _ in range(3):  # The node farthest from any is at one end of its component, and the next is at the other.
        farthest = np.lexsort((distances[-1], components))[ends]
        distances.append(dijkstra(lengths, directed=False, indices=farthest, min_only=True))
    order = np.lexsort((distances[-2] - distances[-1], components))
    if not len(shares):
        return order
    middle, running = len(shares) // 2, before + np.cumsum(weights[order])
    cut = np.searchsorted(running - weights[order] / 2, shares[middle])
    halves = (
        (order[:cut], before, shares[:middle]),
        (order[cut:], before + weights[order[:cut]].sum(), shares[middle + 1 :]),
    )
    return np.concatenate([x[_bisected(lengths[x][:, x], weights[x], *rest)] for x, *rest in halves])


def _places_in_small(graph: _Graph, blocks: int) -> Tensor:
    from scipy.sparse import csr_array

    links, weights, nodes = graph
    (ptr, _), counts, coords = links._pattern.arrays, values_of(links), global_coords(links._pattern, nodes)
    strongest = counts.argsort(descending=True, stable=True)
    strongest = strongest[coords[0, strongest].argsort(stable=True)]
    strongest = strongest[torch.arange(len(counts), device=ptr.device) - ptr[coords[0] - nodes.start] < MOST_LINKS]
    kept = coords.T[strongest]
    rows, columns = concatenated(_sums_over_ranks(nodes, len(kept)), kept).cpu().numpy().T
    sizes = concatenated(nodes, weights).cpu().numpy()
    # A step between two clusters is about as long as they are wide.
    widths = np.sqrt(np.maximum(sizes, 1))
    lengths = csr_array((widths[rows] + widths[columns], (rows, columns)), shape=(nodes.extent,) * 2)
    order = _bisected(lengths, sizes, 0, np.arange(1, blocks) * (sizes.sum() / blocks))
    return torch.from_numpy(np.argsort(order)[nodes.start : nodes.stop]).to(weights.device)


def _inverse(permutation: DNDarray, partition: Partition) -> DNDarray:
    return argsorted(permutation, partition)[1]


@tracked
def order_for(A: Compressed, blocks: int) -> DNDarray:
    """The order that suits so many blocks of equal entries, split as A is."""
    nodes, ends = A._partition, global_coords(A._rows, A._partition)
    ends, weights = torch.cat([ends, ends.flip(0)], 1), A._rows.arrays[0].diff().long()
    graph, levels = _linked(ends, torch.ones_like(ends[0]), weights, nodes), []
    while graph.nodes.extent > CLUSTERS_PER_BLOCK * blocks:
        clusters, count = _clusters(graph)
        levels.append(DNDarray(clusters, graph.nodes))
        graph = _contracted(graph, clusters, count)
    places = DNDarray(_places_in_small(graph, blocks), graph.nodes)
    for clusters_of in reversed(levels):
        keys = clusters_of._with(rows_at(places._partition, places._block, clusters_of._block))
        places = _inverse(argsorted(keys, places._partition)[1], clusters_of._partition)
    return _inverse(places, nodes)


@tracked
def _partition(A: Compressed) -> DNDarray:
    nodes, lengths = A._partition, A._rows.arrays[0].diff().long()
    if nodes.comm.size == 1:
        return DNDarray(torch.arange(nodes.extent, device=A.device), nodes)
    order = order_for(A, nodes.comm.size)
    ptr = pointers(rows_at(nodes, lengths, order._block))
    return order._moved_to(balanced_partition(ptr, nodes, _sums_over_ranks(nodes, int(ptr[-1]))))


@eager_only
def partition(A: Compressed) -> DNDarray:
    """An order for `reordered` that leaves few entries between ranks. No rank holds the graph. All must call this.

    The order is split so that the ranks get nearly equal numbers of entries. `order.argsort()` is the way back.

    Args:
        A: A square distributed matrix. Only its pattern is read, and that need not be symmetric.
    """
    if not isinstance(A, Compressed):
        raise TypeError(
            f"partition needs a DCSR_matrix or a DCSC_matrix, not {type(A).__name__}: use sparse_csr_matrix"
        )
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"partition renumbers rows and columns alike, so the shape {tuple(A.shape)} must be square")
    return _partition(A)
