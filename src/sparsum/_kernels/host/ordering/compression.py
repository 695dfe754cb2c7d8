"""From a pattern to the graph that is ordered: no loops, no dense rows, and one node for rows that are alike.

Rows are alike if their patterns are equal with the diagonal, as the unknowns at one vertex of a mesh are. Some best
order keeps them together (Ashcraft, 1995).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.ordering.graph import HASH_MASK, NONE, Graph, scrambled

# A row goes last if it is this many times as long as both sqrt(n) and the mean row. The elimination of each of its
# neighbours would read it again, in quadratic time.
DENSE = 10
_SET_ASIDE = -2


class Groups(NamedTuple):
    """The rows of each node in turn, and then the dense rows."""

    first: Pointer
    rows: Pointer


@inline
def _is_alike(ptr: Pointer, idx: Pointer, row: int, other: int, marked_by: Pointer) -> bool:
    """Whether two neighbours have the same other neighbours."""
    balance = 0
    for at in range(ptr[row], ptr[row + 1]):
        marked_by[idx[at]] = row
        balance += idx[at] != row
    marked_by[row] = row
    for at in range(ptr[other], ptr[other + 1]):
        if marked_by[idx[at]] != row:
            return False
        balance -= idx[at] != other
    return balance == 0


@Kernel
def _compress(task: Task, ptr: Pointer, idx: Pointer, longest: int, graph: Graph, groups: Groups, work: Pointer) -> int:
    """Return the number of nodes, or NONE if the pattern is not symmetric."""
    rows, last, asymmetry = graph.nodes, graph.nodes, 0
    node_of, keys, marked_by = work, advance(work, rows), advance(work, 2 * rows)
    for row in range(rows):
        key = scrambled(row)
        for at in range(ptr[row], ptr[row + 1]):
            key += scrambled(idx[at]) * (idx[at] != row)
            # An entry's term cancels its mirror image's. The other kernels would overrun their lists without that.
            asymmetry += scrambled(idx[at]) * (row + 1) - scrambled(row) * (idx[at] + 1)
        node_of[row], keys[row], marked_by[row] = NONE, key & HASH_MASK, NONE
        if ptr[row + 1] - ptr[row] > longest:
            last -= 1
            node_of[row], groups.rows[last] = _SET_ASIDE, row
    if asymmetry:
        return NONE

    nodes, placed = 0, 0
    for row in range(rows):
        if node_of[row] == NONE:
            node_of[row], groups.first[nodes], groups.rows[placed] = nodes, placed, row
            placed += 1
            for at in range(ptr[row], ptr[row + 1]):
                other = idx[at]
                if keys[other] == keys[row] and node_of[other] == NONE and _is_alike(ptr, idx, row, other, marked_by):
                    node_of[other], groups.rows[placed] = nodes, other
                    placed += 1
            graph.weight[nodes] = placed - groups.first[nodes]
            nodes += 1
    groups.first[nodes] = placed

    graph.ptr[0] = edges = 0
    for node in range(nodes):
        row = groups.rows[groups.first[node]]
        for at in range(ptr[row], ptr[row + 1]):
            other = node_of[idx[at]]
            if other >= 0 and other != node and groups.rows[groups.first[other]] == idx[at]:
                graph.idx[edges] = other
                edges += 1
        graph.ptr[node + 1] = edges
    return nodes


@Kernel
def _expand(task: Task, groups: Groups, nodes: int, order: Pointer, rows: int, expanded: Pointer) -> int:
    placed = 0
    for turn in range(nodes):
        for at in range(groups.first[order[turn]], groups.first[order[turn] + 1]):
            expanded[placed] = groups.rows[at]
            placed += 1
    for at in range(placed, rows):
        expanded[at] = groups.rows[at]
    return 0


def compress(ptr: Tensor, idx: Tensor) -> tuple[Graph, Groups]:
    rows, entries = len(ptr) - 1, len(idx)
    graph = Graph(rows, *(empty(torch.int32, size) for size in (rows + 1, entries, rows)))
    groups = Groups(empty(torch.int32, rows + 1), empty(torch.int32, rows))
    longest = DENSE * max(math.isqrt(rows), entries // rows)
    nodes = _compress(SERIAL, ptr, idx, longest, graph, groups, empty(torch.int32, 3 * rows))
    if nodes == NONE:
        raise ValueError("only a symmetric pattern can be ordered: store the mirror image of each entry, even a zero")
    return Graph(nodes, graph.ptr[: nodes + 1], graph.idx[: int(graph.ptr[nodes])], graph.weight[:nodes]), groups


def expand(groups: Groups, order: Tensor) -> Tensor:
    """The order of the rows, from that of the nodes."""
    expanded = empty(torch.int64, len(groups.rows))
    _expand(SERIAL, groups, len(order), order, len(expanded), expanded)
    return expanded
