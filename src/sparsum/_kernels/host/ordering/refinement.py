"""Improving a vertex separator by Fiduccia and Mattheyses's method, as Ashcraft and Liu (1994) adapt it to nodes.

A move takes a node from the separator to one side, and draws its neighbours on the other side into the separator. A
pass makes the best moves towards one side, bad ones too, and then goes back to the best cut that it saw.
"""

import math
from typing import NamedTuple

from sparsum._kernels.cpu.runtime.compiler import inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, widen
from sparsum._kernels.host.ordering.graph import Graph

LEFT, RIGHT, SEPARATOR = range(3)
# No move takes a side past this share of the weight, so the dissection's depth is logarithmic.
LARGEST_SIDE = 0.7
# A pass ends after this many moves for each node of the separator with no better cut, or after MOST_IDLE_MOVES.
IDLE_MOVES = 2
MOST_IDLE_MOVES = 300
# Later passes gain next to nothing.
MOST_PASSES = 12


class Cut(NamedTuple):
    side: Pointer
    weights: Pointer  # Of LEFT, RIGHT and SEPARATOR.
    members: Pointer  # The separator's nodes, and then those that a pass draws in.
    gain: Pointer  # How much lighter a node's move would leave the separator.
    heap: Pointer
    place: Pointer  # In the heap.
    moved: Pointer  # The nodes that a pass has changed, in turn. Each changes twice at most.


@inline
def _price(weights: Pointer) -> float:
    """The separator's weight against the pairs of rows that it parts. It is infinite if a side is empty."""
    pairs = float(weights[LEFT]) * weights[RIGHT]
    return weights[SEPARATOR] / pairs if pairs else math.inf


@inline
def _rise(cut: Cut, node: int, place: int) -> None:
    gain = cut.gain[node]
    while place and cut.gain[cut.heap[(place - 1) >> 1]] < gain:
        above = cut.heap[(place - 1) >> 1]
        cut.heap[place], cut.place[above] = above, place
        place = (place - 1) >> 1
    cut.heap[place], cut.place[node] = node, place


@inline
def _drop_top(cut: Cut, size: int) -> None:
    """Leave a heap of `size` nodes."""
    node, place = cut.heap[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += cut.gain[cut.heap[child + 1]] > cut.gain[cut.heap[child]]
        below = cut.heap[child]
        if cut.gain[below] <= cut.gain[node]:
            break
        cut.heap[place], cut.place[below] = below, place
        place = child
    cut.heap[place], cut.place[node] = node, place


@inline
def _shift(graph: Graph, cut: Cut, node: int, side: int) -> None:
    cut.weights[cut.side[node]] -= graph.weight[node]
    cut.weights[side] += graph.weight[node]
    cut.side[node] = side


@inline
def _make_pass(graph: Graph, cut: Cut, members: int, towards: int, heaviest: int) -> int:
    """Return the number of the separator's members."""
    away, size, patience = 1 - towards, members, min(IDLE_MOVES * members, MOST_IDLE_MOVES)
    for place in range(members):
        node = cut.members[place]
        gain = widen(graph.weight[node])
        for at in range(graph.ptr[node], graph.ptr[node + 1]):
            gain -= graph.weight[graph.idx[at]] * (cut.side[graph.idx[at]] == away)
        cut.gain[node] = gain
        _rise(cut, node, place)

    best, changes, kept, idle = _price(cut.weights), 0, 0, 0
    while size and idle < patience and cut.weights[towards] + graph.weight[cut.heap[0]] <= heaviest:
        node, size = cut.heap[0], size - 1
        _drop_top(cut, size)
        _shift(graph, cut, node, towards)
        cut.moved[changes] = node
        changes, idle = changes + 1, idle + 1
        for edge in range(graph.ptr[node], graph.ptr[node + 1]):
            drawn = graph.idx[edge]
            if cut.side[drawn] == away:
                gain = widen(graph.weight[drawn])
                for at in range(graph.ptr[drawn], graph.ptr[drawn + 1]):
                    other = graph.idx[at]
                    gain -= graph.weight[other] * (cut.side[other] == away)
                    if cut.side[other] == SEPARATOR:
                        cut.gain[other] += graph.weight[drawn]
                        _rise(cut, other, cut.place[other])
                _shift(graph, cut, drawn, SEPARATOR)
                cut.gain[drawn], cut.moved[changes], cut.members[members] = gain, drawn, drawn
                _rise(cut, drawn, size)
                size, changes, members = size + 1, changes + 1, members + 1
        price = _price(cut.weights)
        if price < best:
            best, kept, idle = price, changes, 0

    for change in range(changes - 1, kept - 1, -1):
        node = cut.moved[change]
        _shift(graph, cut, node, SEPARATOR if cut.side[node] == towards else away)
    size = 0
    for place in range(members):
        cut.members[size] = cut.members[place]
        size += cut.side[cut.members[place]] == SEPARATOR
    return size


@out_of_line
def refine(graph: Graph, cut: Cut, hopeless: float) -> float:
    """Improve the cut that `cut.side` holds, unless its price is above `hopeless`. Return its price."""
    members, total, right, between = 0, 0, 0, 0
    for node in range(graph.nodes):
        total += graph.weight[node]
        right += graph.weight[node] * (cut.side[node] == RIGHT)
        if cut.side[node] == SEPARATOR:
            cut.members[members] = node
            members, between = members + 1, between + graph.weight[node]
    cut.weights[LEFT], cut.weights[RIGHT], cut.weights[SEPARATOR] = total - right - between, right, between
    best, lighter, failures = _price(cut.weights), int(right < cut.weights[LEFT]), 0
    if best > hopeless:
        return best
    for turn in range(MOST_PASSES):
        members = _make_pass(graph, cut, members, (lighter + turn) & 1, int(LARGEST_SIDE * total))
        price = _price(cut.weights)
        best, failures = price, 0 if price < best else failures + 1
        if failures == 2:
            break
    return best
