"""Finding a small set of nodes whose removal splits a graph into two of like weight."""

import math

from sparsum._kernels.cpu.runtime.compiler import inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items, widen
from sparsum._kernels.host.ordering.coarsening import Levels, coarsen, level
from sparsum._kernels.host.ordering.graph import Graph, below, fill, scrambled
from sparsum._kernels.host.ordering.refinement import LEFT, RIGHT, SEPARATOR, Cut, refine

# Cuts of the coarsest graph, each grown from another node.
TRIES = 6
# A new cut at this many times the best price is not worth refining.
HOPELESS = 1.5


@out_of_line
def _grow(graph: Graph, side: Pointer, queue: Pointer, seed: int, goal: int) -> tuple[int, int]:
    """Move nodes from RIGHT to LEFT, breadth first, until they weigh `goal` with half of the frontier.

    The frontier is the SEPARATOR. Return the number and the weight of the nodes reached, which `queue` lists.
    """
    queue[0], side[seed] = seed, SEPARATOR
    head, tail, taken, reached = 0, 1, 0, widen(graph.weight[seed])
    while head < tail and taken + reached < 2 * goal:
        node = queue[head]
        side[node], head, taken = LEFT, head + 1, taken + graph.weight[node]
        for at in range(graph.ptr[node], graph.ptr[node + 1]):
            other = graph.idx[at]
            if side[other] == RIGHT:
                side[other], queue[tail] = SEPARATOR, other
                tail, reached = tail + 1, reached + graph.weight[other]
    return tail, reached


@inline
def _part_components(graph: Graph, side: Pointer, queue: Pointer, total: int) -> bool:
    """Share out the components with no separator. If there is only one, list it by distance from node 0."""
    fill(side, graph.nodes, RIGHT)
    left = 0
    for seed in range(graph.nodes):
        if side[seed] == RIGHT:
            count, weight = _grow(graph, side, queue, seed, total + 1)
            if 2 * (left + weight) > total:
                # The component that spans the middle goes to the lighter side.
                if 2 * left + weight > total:
                    for at in range(count):
                        side[queue[at]] = RIGHT
                return count < graph.nodes
            left += weight
    return False


@out_of_line
def _try_seed(graph: Graph, cut: Cut, seed: int, total: int, best: Pointer, best_price: float) -> float:
    """Grow and refine a cut, and keep it in `best` if it is cheaper. Return the lower price."""
    fill(cut.side, graph.nodes, RIGHT)
    _grow(graph, cut.side, cut.members, seed, total >> 1)
    price = refine(graph, cut, HOPELESS * best_price)
    if price <= best_price:
        copy_items(best, cut.side, graph.nodes)
    return min(price, best_price)


@inline
def separate(levels: Levels, cut: Cut, total: int, best: Pointer) -> bool:
    """Give each node of the finest level, which weighs `total`, its side in `best`. False if a side is empty."""
    graph = level(levels, 0)
    if _part_components(graph, best, cut.members, total):
        return True
    farthest = cut.members[graph.nodes - 1]

    coarsest, price = coarsen(levels, total, cut.gain, cut.heap), math.inf
    coarse = level(levels, coarsest)
    for turn in range(TRIES):
        price = _try_seed(coarse, cut, below(scrambled(turn), coarse.nodes), total, best, price)
    copy_items(cut.side, best, coarse.nodes)
    for depth in range(coarsest - 1, -1, -1):
        fine, parent = level(levels, depth), advance(levels.parent, levels.first[depth])
        for node in range(fine.nodes - 1, -1, -1):
            cut.side[node] = cut.side[parent[node]]
        price = refine(fine, cut, math.inf)
    copy_items(best, cut.side, graph.nodes)

    # The best cuts of 5- and 7-point stencils are diagonal. Coarsening hides them, and a search from a corner does not.
    return _try_seed(graph, cut, farthest, total, best, price) < math.inf
