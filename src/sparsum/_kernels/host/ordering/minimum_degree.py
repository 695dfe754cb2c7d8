"""Approximate minimum degree (Amestoy, Davis and Duff, 1996), with a halo (Pellegrini, Roman and Amestoy, 2000).

A node starts as a variable. Eliminating it makes it an element: the clique of its neighbours, stored as their list. A
variable's list holds its elements and then its remaining variables, so the graph never outgrows the original.

Pivots are ranked by the mean fill that their approximate degree implies (Rothberg and Eisenstat, 1998), which costs
no more than ranking by the degree itself and leaves less fill.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import LONGEST_LAUNCH, SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.ordering.graph import HASH_MASK, NONE, Graph, below, fill, scrambled

# Buckets for each unit of the root of a pivot's mean fill.
RESOLUTION = 2
# What an elimination remembers between launches.
DONE, FREE, LOWEST, WEIGHT_LEFT, CAPACITY, STATE_SIZE = range(6)
# The counts that an order is judged by.
ENTRIES, FLOPS = range(2)


class Quotient(NamedTuple):
    nodes: int
    inner: int  # Later nodes are the halo. They count in degrees, and are never eliminated.
    state: Pointer
    start: Pointer
    length: Pointer  # 0 for an absorbed element.
    elements: Pointer  # How much of a variable's list is elements.
    weight: Pointer  # 0 unless the node is a variable, and negated while it is in the newest element.
    degree: Pointer  # A variable's bound on its external degree, or the weight of an element's variables.
    outside: Pointer  # An element's weight outside the newest element, or the hash of a variable's list.
    met_by: Pointer  # The pivot for which an element's `outside` holds.
    ring: Pointer  # Links the nodes of a supervariable.
    marked: Pointer
    later: Pointer  # The next variable in a bucket.
    earlier: Pointer  # The one before, or the complement of the bucket's number.
    table: Pointer
    lists: Pointer
    buckets: Pointer


def room_to_eliminate(nodes: int, edges: int, weight: int) -> int:
    """The memory that `lay_out` takes."""
    return STATE_SIZE + 15 * nodes + edges + edges // 2 + RESOLUTION * weight + 1


@inline
def lay_out(memory: Pointer, nodes: int, inner: int, edges: int) -> Quotient:
    base = advance(memory, STATE_SIZE)
    # The lists' slack pays for compacting them.
    memory[CAPACITY] = capacity = edges + (edges >> 1) + 2 * nodes
    return Quotient(
        nodes,
        inner,
        memory,
        base,
        advance(base, nodes),
        advance(base, 2 * nodes),
        advance(base, 3 * nodes),
        advance(base, 4 * nodes),
        advance(base, 5 * nodes),
        advance(base, 6 * nodes),
        advance(base, 7 * nodes),
        advance(base, 8 * nodes),
        advance(base, 9 * nodes),
        advance(base, 10 * nodes),
        advance(base, 11 * nodes),
        advance(base, 13 * nodes),
        advance(base, 13 * nodes + capacity),
    )


@inline
def _least(a: int, b: int) -> int:
    """Numba would compile `min` anew for each mix of integer widths."""
    return a if a < b else b


@inline
def _enqueue(q: Quotient, node: int, degree: int, clique: int, weight: int) -> None:
    """Eliminating `node` would join `degree` rows, of which `clique` are joined already."""
    bucket = int(RESOLUTION * math.sqrt(max(degree * (degree - 1) - clique * (clique - 1), 0) / weight))
    first = q.buckets[bucket]
    q.later[node], q.earlier[node], q.buckets[bucket] = first, ~bucket, node
    if first != NONE:
        q.earlier[first] = node
    q.state[LOWEST] = _least(q.state[LOWEST], bucket)


@inline
def _dequeue(q: Quotient, node: int) -> None:
    earlier, later = q.earlier[node], q.later[node]
    if later != NONE:
        q.earlier[later] = earlier
    if earlier < 0:
        q.buckets[~earlier] = later
    else:
        q.later[earlier] = later


@inline
def begin(q: Quotient, graph: Graph) -> None:
    """Load a graph whose edges to the halo are stored at their inner ends alone, and rank its variables."""
    for node in range(q.nodes):
        q.elements[node], q.met_by[node], q.ring[node], q.marked[node], q.length[node] = 0, NONE, node, 0, 0
    for at in range(graph.ptr[q.inner]):
        q.lists[at] = graph.idx[at]
        if graph.idx[at] >= q.inner:
            q.length[graph.idx[at]] += 1
    free, total = 0, 0
    for node in range(q.nodes):
        q.start[node], q.weight[node] = free, graph.weight[node]
        free += graph.ptr[node + 1] - graph.ptr[node] if node < q.inner else widen(q.length[node])
        q.length[node], total = 0, total + graph.weight[node]
    q.state[DONE], q.state[FREE], q.state[LOWEST], q.state[WEIGHT_LEFT] = 0, free, 0, total
    fill(q.buckets, RESOLUTION * total + 1, NONE)
    for node in range(q.inner):
        degree = 0
        for at in range(graph.ptr[node], graph.ptr[node + 1]):
            other = graph.idx[at]
            degree += q.weight[other]
            if other >= q.inner:
                q.lists[q.start[other] + q.length[other]] = node
                q.length[other] += 1
        q.degree[node], q.length[node] = degree, graph.ptr[node + 1] - graph.ptr[node]
        _enqueue(q, node, degree, 0, q.weight[node])


@inline
def _compact(q: Quotient, order: Pointer) -> None:
    """Close the gaps between lists. Variables' lie in their order, and then elements' in the order of elimination."""
    free = 0
    for turn in range(q.nodes + q.state[DONE]):
        node = turn if turn < q.nodes else widen(order[turn - q.nodes])
        if turn >= q.nodes or q.weight[node]:
            start, q.start[node] = q.start[node], free
            for at in range(start, start + q.length[node]):
                q.lists[free] = q.lists[at]
                free += 1
    q.state[FREE] = free


@inline
def _emit(q: Quotient, node: int, order: Pointer) -> None:
    """Number the nodes of a supervariable."""
    done, member = widen(q.state[DONE]), node
    while True:
        order[done] = member
        done, member = done + 1, widen(q.ring[member])
        if member == node:
            break
    q.state[DONE], q.weight[node], q.length[node] = done, 0, 0


@inline
def _form_element(q: Quotient, pivot: int) -> tuple[int, int]:
    """Unite the pivot's variables with those of its elements, which are absorbed. Return the end and the weight."""
    free, total, own, elements = widen(q.state[FREE]), 0, q.start[pivot], q.elements[pivot]
    for turn in range(elements + 1):
        if turn < elements:
            element = q.lists[own + turn]
            start = widen(q.start[element])
            stop = start + q.length[element]
            q.length[element] = 0
        else:
            start, stop = own + elements, own + q.length[pivot]
        for at in range(start, stop):
            node = q.lists[at]
            weight = q.weight[node]
            if weight > 0:
                q.weight[node], q.lists[free] = -weight, node
                free, total = free + 1, total + weight
                if node < q.inner:
                    _dequeue(q, node)
    return free, total


@inline
def _measure_elements(q: Quotient, pivot: int, first: int, last: int) -> None:
    """Find the weight outside the new element of each element that overlaps it."""
    for place in range(first, last):
        node = q.lists[place]
        start, weight = q.start[node], q.weight[node]
        for at in range(start, start + q.elements[node]):
            element = q.lists[at]
            known, whole = q.outside[element], q.degree[element]
            q.outside[element] = (known if q.met_by[element] == pivot else whole) + weight
            q.met_by[element] = pivot


@inline
def _prune(q: Quotient, pivot: int, node: int) -> int:
    """Put the new element in a variable's list in place of what it covers. Return the weight that the rest reaches."""
    start = widen(q.start[node])
    middle, kept, reach, key = start + q.elements[node], start, 0, 0
    for at in range(start, middle):
        element = q.lists[at]
        if q.length[element] and q.outside[element]:
            q.lists[kept] = element
            kept, reach, key = kept + 1, reach + q.outside[element], key + scrambled(element)
        else:
            q.length[element] = 0
    boundary = kept
    for at in range(middle, start + q.length[node]):
        other = q.lists[at]
        if q.weight[other] > 0:
            q.lists[kept] = other
            kept, reach, key = kept + 1, reach + q.weight[other], key + scrambled(other)
    # There is room, since the pivot or one of its elements has left.
    q.lists[kept] = q.lists[boundary]
    q.lists[boundary] = pivot
    q.elements[node], q.length[node], q.outside[node] = boundary + 1 - start, kept + 1 - start, key & HASH_MASK
    return reach


@inline
def _have_one_list(q: Quotient, node: int, other: int) -> bool:
    length, shared = q.length[node], 0
    if q.outside[node] != q.outside[other] or q.length[other] != length:
        return False
    own, others = advance(q.lists, q.start[node]), advance(q.lists, q.start[other])
    for at in range(length):
        q.marked[own[at]] = 1
    for at in range(length):
        shared += q.marked[others[at]]
    for at in range(length):
        q.marked[own[at]] = 0
    return shared == length  # type: ignore[no-any-return]


@inline
def _merge_or_enter(q: Quotient, node: int, slots: int) -> None:
    """Merge a variable with one in the hash table that has the same list, or else add it there."""
    slot = below(q.outside[node], slots)
    while q.table[slot] != NONE:
        other = q.table[slot]
        if _have_one_list(q, node, other):
            q.weight[other] += q.weight[node]
            q.degree[other] = _least(q.degree[other], q.degree[node])
            q.weight[node], q.length[node], q.ring[node], q.ring[other] = 0, 0, q.ring[other], q.ring[node]
            return
        slot = slot + 1 if slot + 1 < slots else 0
    q.table[slot] = node


@inline
def count_front(cost: Pointer, pivots: int, rest: int) -> None:
    """Add the columns of a dense front that has `rest` rows below its pivots."""
    width, height = float(pivots), rest + (pivots + 1) / 2
    cost[ENTRIES] += width * height
    cost[FLOPS] += width * (height * height + (width * width - 1) / 12)


@inline
def eliminate(q: Quotient, order: Pointer, cost: Pointer, budget: int) -> int:
    """Extend `order` until about `budget` entries have been read. Return how many nodes are left."""
    state = q.state
    while state[DONE] < q.inner and budget > 0:
        if state[FREE] + q.nodes > state[CAPACITY]:
            _compact(q, order)
        lowest = widen(state[LOWEST])
        while q.buckets[lowest] == NONE:
            lowest += 1
        state[LOWEST], pivot = lowest, q.buckets[lowest]
        _dequeue(q, pivot)
        pivots, q.weight[pivot], first = widen(q.weight[pivot]), 0, widen(state[FREE])
        last, total = _form_element(q, pivot)
        _emit(q, pivot, order)
        _measure_elements(q, pivot, first, last)

        slots = 2 * (last - first)
        fill(q.table, slots, NONE)
        for place in range(first, last):
            node = q.lists[place]
            budget -= q.length[node]
            reach = _prune(q, pivot, node)
            if node < q.inner:
                if reach:
                    q.degree[node] = _least(q.degree[node], reach)
                    _merge_or_enter(q, node, slots)
                else:  # Mass elimination: it makes no fill beyond the pivot's.
                    pivots, total = pivots - q.weight[node], total + q.weight[node]
                    _emit(q, node, order)

        state[WEIGHT_LEFT] -= pivots
        free = first
        for place in range(first, last):
            node = q.lists[place]
            weight = -q.weight[node]
            if weight:
                q.weight[node], q.lists[free] = weight, node
                free += 1
                if node < q.inner:
                    q.degree[node] = degree = _least(q.degree[node] + total, state[WEIGHT_LEFT]) - weight
                    _enqueue(q, node, degree, total - weight, weight)
        q.start[pivot], q.length[pivot], q.degree[pivot], state[FREE] = first, free - first, total, free
        count_front(cost, pivots, total)
    return q.inner - state[DONE]  # type: ignore[no-any-return]


@Kernel
def _minimum_degree(task: Task, graph: Graph, memory: Pointer, is_new: int, order: Pointer, cost: Pointer) -> int:
    q = lay_out(memory, graph.nodes, graph.nodes, graph.ptr[graph.nodes])
    if is_new:
        begin(q, graph)
    return eliminate(q, order, cost, LONGEST_LAUNCH >> 3)


def by_minimum_degree(graph: Graph) -> tuple[Tensor, Tensor]:
    """The order, and its ENTRIES and FLOPS."""
    memory = empty(torch.int32, room_to_eliminate(graph.nodes, len(graph.idx), int(graph.weight.sum())))
    order, cost = empty(torch.int32, graph.nodes), empty(torch.float64, 2).zero_()
    is_new = 1
    while _minimum_degree(SERIAL, graph, memory, is_new, order, cost):
        is_new = 0
    return order, cost
