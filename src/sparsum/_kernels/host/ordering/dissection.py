"""Nested dissection (George, 1973): order both sides of a separator, and then the separator.

A part is a range of the order. All parts of one generation are split side by side. What becomes of a part depends on
its own nodes alone, so the number of threads changes nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items
from sparsum._kernels.cpu.runtime.launch import LONGEST_LAUNCH, Kernel, Split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.ordering.coarsening import GROWTH, MOST_LEVELS, Levels
from sparsum._kernels.host.ordering.graph import NONE, Graph, below, fill, scrambled
from sparsum._kernels.host.ordering.minimum_degree import begin, count_front, eliminate, lay_out, room_to_eliminate
from sparsum._kernels.host.ordering.refinement import SEPARATOR, Cut
from sparsum._kernels.host.ordering.separators import separate

# Minimum degree orders a part of this many nodes as well as dissection does, and sooner.
LEAF = 200
# What an edge of a part costs, in the launcher's steps.
EDGE_COST = 64
# The columns of a table of parts. EDGES counts those that leave too, and HALO bounds the nodes that they reach.
START, NODES, EDGES, HALO, PART_SIZE = range(5)


class Dissection(NamedTuple):
    graph: Graph
    order: Pointer
    # The inverse of `order`. A part's neighbours are in separators, whose positions are final, so threads never race.
    position: Pointer


@inline
def _extract(whole: Dissection, part: Pointer, into: Graph, table: Pointer, keeps_halo: int) -> tuple[int, int, int]:
    """Copy a part's graph, and number its halo after it. Return the nodes of both, and the weight of each."""
    graph, start, inner, slots = whole.graph, part[START], part[NODES], 2 * part[HALO]
    numbers = advance(table, slots)
    fill(table, slots, NONE)
    into.ptr[0], edges, nodes, weight, halo_weight = 0, 0, inner, 0, 0
    for local in range(inner):
        node = whole.order[start + local]
        for at in range(graph.ptr[node], graph.ptr[node + 1]):
            other = graph.idx[at]
            into.idx[edges] = number = whole.position[other] - start
            if 0 <= number < inner:
                edges += 1
                continue
            slot = below(scrambled(other), slots)
            while table[slot] != NONE and table[slot] != other:
                slot = slot + 1 if slot + 1 < slots else 0
            if table[slot] == NONE:
                table[slot], numbers[slot], into.weight[nodes] = other, nodes, graph.weight[other]
                nodes, halo_weight = nodes + 1, halo_weight + graph.weight[other]
            into.idx[edges] = numbers[slot]
            edges += keeps_halo
        into.ptr[local + 1], into.weight[local] = edges, graph.weight[node]
        weight += graph.weight[node]
    return nodes, weight, halo_weight


def _room_to_split(nodes: int, edges: int, halo: int, weight: int) -> int:
    return MOST_LEVELS + 4 + (3 * GROWTH + 8) * (nodes + halo) + 2 * GROWTH * edges


@Kernel
def _split(
    task: Task, whole: Dissection, parts: Pointer, memory: Pointer, room: int, costs: Pointer, halves: Pointer
) -> int:
    """Arrange a part as left, right and separator, and describe the first two. If it has no cut, they stay empty."""
    part, halves = advance(parts, PART_SIZE * task.chunk), advance(halves, 2 * PART_SIZE * task.chunk)
    start, nodes, size, first = part[START], part[NODES], part[NODES] + part[HALO], advance(memory, room * task.worker)
    best = advance(first, MOST_LEVELS + 3)
    cut = Cut(
        advance(best, size),
        advance(first, MOST_LEVELS),
        advance(best, 2 * size),
        advance(best, 3 * size),
        advance(best, 4 * size),
        advance(best, 5 * size),
        advance(best, 6 * size),
    )
    weight = advance(best, 8 * size)
    idx = advance(weight, 3 * GROWTH * size + 1)
    ptr, strength = advance(weight, 2 * GROWTH * size), advance(idx, GROWTH * part[EDGES])
    levels = Levels(first, ptr, weight, advance(weight, GROWTH * size), idx, strength)
    first[0], first[1] = 0, nodes
    reached, total, halo_weight = _extract(whole, part, Graph(nodes, ptr, idx, weight), best, 0)
    if not separate(levels, cut, total, best):
        return 0

    before, placed, pivots = cut.side, start, 0
    copy_items(before, advance(whole.order, start), nodes)
    for side in range(SEPARATOR + 1):
        begun, edges, pivots = placed, 0, 0
        for local in range(nodes):
            if best[local] == side:
                node = before[local]
                whole.order[placed], whole.position[node] = node, placed
                placed, pivots = placed + 1, pivots + weight[local]
                edges += whole.graph.ptr[node + 1] - whole.graph.ptr[node]
        if side < SEPARATOR:
            half = advance(halves, PART_SIZE * side)
            half[START], half[NODES], half[EDGES] = begun, placed - begun, edges
    for side in range(SEPARATOR):
        half = advance(halves, PART_SIZE * side)
        half[HALO] = min(half[EDGES], reached - halves[NODES] - halves[PART_SIZE + NODES])
    count_front(advance(costs, 2 * task.chunk), pivots, halo_weight)
    return 0


def _room_for_leaf(nodes: int, edges: int, halo: int, weight: int) -> int:
    return 3 * (nodes + halo) + edges + 1 + room_to_eliminate(nodes + halo, 2 * edges, weight)


@Kernel
def _order_leaf(task: Task, whole: Dissection, parts: Pointer, memory: Pointer, room: int, costs: Pointer) -> int:
    part, order = advance(parts, PART_SIZE * task.chunk), advance(memory, room * task.worker)
    inner, size, own = part[NODES], part[NODES] + part[HALO], advance(whole.order, part[START])
    graph = Graph(inner, advance(order, 2 * size), advance(order, 3 * size + 1), advance(order, size))
    rest = advance(graph.idx, part[EDGES])
    q = lay_out(rest, _extract(whole, part, graph, rest, 1)[0], inner, 2 * part[EDGES])
    begin(q, graph)
    eliminate(q, order, advance(costs, 2 * task.chunk), 1 << 62)
    for turn in range(inner):
        order[turn] = own[order[turn]]
    copy_items(own, order, inner)
    return 0


def by_dissection(graph: Graph) -> tuple[Tensor, Tensor]:
    """The order, and bounds on its ENTRIES and FLOPS that take each separator as joined to all of its part's halo."""
    order = torch.arange(graph.nodes, dtype=torch.int32, device="cpu")
    whole, weight = Dissection(graph, order, order.clone()), int(graph.weight.sum())
    memory, costs = empty(torch.int32, 0), []

    def run(kernel: Kernel, room_for: Callable[..., int], parts: Tensor, *results: Tensor) -> None:
        nonlocal memory
        _, nodes, edges, halo = parts.amax(0).tolist()
        workers, room = min(torch.get_num_threads(), len(parts)), room_for(nodes, edges, halo, weight)
        if len(memory) < workers * room:
            memory = empty(torch.int32, workers * room)
        step = workers * max(1, LONGEST_LAUNCH // (EDGE_COST * (nodes + edges)))
        costs.append(empty(torch.float64, len(parts), 2).zero_())
        for some, *outputs in zip(*(table.split(step) for table in (parts, costs[-1], *results)), strict=True):
            kernel(Split(len(some), min(workers, len(some)), len(some)), whole, some, memory, room, *outputs)

    parts, leaves = torch.tensor([[0, graph.nodes, len(graph.idx), 0]], device="cpu"), []
    while len(parts):
        halves = parts.new_zeros(len(parts), 2, PART_SIZE)
        run(_split, _room_to_split, parts, halves)
        is_split = halves[:, 0, NODES] > 0
        halves = halves[is_split].flatten(0, 1)
        is_leaf = (halves[:, NODES] <= LEAF) | (halves[:, EDGES] == 0)
        leaves += [parts[~is_split], halves[is_leaf]]
        parts = halves[~is_leaf]
    run(_order_leaf, _room_for_leaf, torch.cat(leaves))
    # Torch's sum would round differently on more threads.
    return order, torch.cat(costs).cumsum(0)[-1]
