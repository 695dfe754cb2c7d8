"""Ever smaller likenesses of a graph, made by merging the ends of heavy edges (Karypis and Kumar, 1998)."""

from typing import NamedTuple

from sparsum._kernels.cpu.runtime.compiler import inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen
from sparsum._kernels.host.ordering.graph import NONE, Graph, fill

# A graph this small is cheap to cut several times over.
COARSEST = 100
# A level that keeps more than this share of the nodes is the last. Stars would take a level for each node.
STALLED = 0.85
# More levels than take 2^31 nodes to COARSEST at that rate.
MOST_LEVELS = 128
# All levels together may have this many times the nodes and the edges of the finest. Meshes need two to three.
GROWTH = 4


class Levels(NamedTuple):
    """Graphs laid end to end, the finest first. Each numbers its own nodes from 0."""

    first: Pointer  # Where each level's nodes begin.
    ptr: Pointer
    weight: Pointer
    parent: Pointer  # A node's number in the next level, which is never above its own.
    idx: Pointer
    strength: Pointer  # How many of the finest edges an edge stands for.


@inline
def level(levels: Levels, depth: int) -> Graph:
    first = levels.first[depth]
    return Graph(levels.first[depth + 1] - first, advance(levels.ptr, first), levels.idx, advance(levels.weight, first))


@inline
def _match(graph: Graph, strength: Pointer, heaviest: int, mate: Pointer, parent: Pointer) -> int:
    """Pair each node with the free neighbour that is most strongly tied for its weight. Return the number of pairs."""
    fill(parent, graph.nodes, NONE)
    pairs = 0
    for node in range(graph.nodes):
        if parent[node] == NONE:
            best, best_strength, best_weight, spare = node, 0, 1, heaviest - graph.weight[node]
            for at in range(graph.ptr[node], graph.ptr[node + 1]):
                other = widen(graph.idx[at])
                tie, weight = widen(strength[at]), widen(graph.weight[other])
                wins = (parent[other] == NONE) & (weight <= spare) & (tie * best_weight > best_strength * weight)
                best, best_strength = choose(wins, other, best), choose(wins, tie, best_strength)
                best_weight = choose(wins, weight, best_weight)
            parent[node], parent[best], mate[node], mate[best] = pairs, pairs, best, node
            pairs += 1
    return pairs


@inline
def _contract(fine: Graph, coarse: Graph, strength: Pointer, mate: Pointer, parent: Pointer, slot: Pointer) -> None:
    fill(slot, coarse.nodes, NONE)
    free = widen(coarse.ptr[0])
    for node in range(fine.nodes):
        if mate[node] >= node:
            pair, start, member, weight = parent[node], free, node, 0
            while True:
                weight += fine.weight[member]
                for at in range(fine.ptr[member], fine.ptr[member + 1]):
                    other = parent[fine.idx[at]]
                    # An edge within the pair is written past the end, where the next new edge replaces it.
                    is_new = (slot[other] < start) | (other == pair)
                    place = choose(is_new, free, widen(slot[other]))
                    strength[free] = 0
                    coarse.idx[place], slot[other] = other, choose(other == pair, NONE, place)
                    strength[place] += strength[at]
                    free += is_new & (other != pair)
                if member == mate[node]:
                    break
                member = widen(mate[node])
            coarse.ptr[pair + 1], coarse.weight[pair] = free, weight


@inline
def coarsen(levels: Levels, total: int, mate: Pointer, slot: Pointer) -> int:
    """Add levels to the finest, whose weight is `total`. Return the depth of the coarsest."""
    nodes = levels.first[1]
    depth, edges = 0, levels.ptr[nodes]
    fill(levels.strength, edges, 1)
    while True:
        fine, end, parent = level(levels, depth), levels.first[depth + 1], advance(levels.parent, levels.first[depth])
        if fine.nodes <= COARSEST or end + fine.nodes > GROWTH * nodes:
            return depth
        if 2 * levels.ptr[end] - fine.ptr[0] >= GROWTH * edges:
            return depth
        # Nodes far heavier than the rest would leave no balanced cut.
        pairs = _match(fine, levels.strength, 2 + int(2 * total / COARSEST), mate, parent)
        depth += 1
        levels.first[depth + 1] = end + pairs
        _contract(fine, level(levels, depth), levels.strength, mate, parent, slot)
        if pairs > STALLED * fine.nodes:
            return depth
