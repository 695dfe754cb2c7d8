"""The elimination tree (Liu 1990), its postorder, and L's column counts (Gilbert, Ng and Peyton 1994)."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty


class Graph(NamedTuple):
    """A symmetric pattern with its rows renumbered: row `order[k]` is number k, and `rank` is the inverse."""

    n: int
    ptr: Pointer
    idx: Pointer
    order: Pointer
    rank: Pointer


class Tree(NamedTuple):
    """For each column in postorder: its parent (n at a root), its subtree's size, and its entries in L."""

    parent: Pointer
    size: Pointer
    count: Pointer


def integers(size: int) -> Tensor:
    return empty(torch.int32, size)


def renumbered(graph: Graph, order: Tensor) -> Graph:
    rank = integers(graph.n)
    rank[order] = torch.arange(graph.n, dtype=torch.int32, device="cpu")
    return graph._replace(order=order, rank=rank)


@Kernel
def _find_parents(task: Task, graph: Graph, parent: Pointer, shortcut: Pointer) -> int:
    for row in range(graph.n):
        parent[row] = shortcut[row] = graph.n
        for entry in range(graph.ptr[graph.order[row]], graph.ptr[graph.order[row] + 1]):
            node = graph.rank[graph.idx[entry]]
            while node < row:
                above, shortcut[node] = shortcut[node], row
                if above == graph.n:
                    parent[node] = row
                node = above
    return 0


@Kernel
def _postorder(task: Task, graph: Graph, parent: Pointer, size: Pointer, end: Pointer, tree: Tree) -> int:
    """Renumber the graph in place. Each subtree takes the last numbers that its parent has left, so needs no stack."""
    n = graph.n
    for node in range(n):
        size[parent[node]] += size[node]
    end[n] = n
    for node in range(n - 1, -1, -1):
        above = parent[node]
        number = end[above] - 1
        end[above] -= size[node]
        end[node] = graph.rank[graph.order[node]] = number
        tree.parent[number] = n if above == n else graph.rank[graph.order[above]]
        tree.size[number] = size[node]
    for row in range(n):
        graph.order[graph.rank[row]] = row
    return 0


@inline
def _representative(link: Pointer, node: int) -> int:
    while link[node] != node:
        link[node] = link[link[node]]
        node = widen(link[node])
    return node


@Kernel
def _count_columns(task: Task, graph: Graph, tree: Tree, latest: Pointer, link: Pointer) -> int:
    """Row i of L is a union of paths that end at i. Its entries in A weigh 1, and where two successive ones meet, or
    above i, the weight is -1. The weights in a subtree then sum to its root's count."""
    for column in range(graph.n):
        tree.count[column] += latest[column] < 0
        tree.count[tree.parent[column]] -= 1
        for entry in range(graph.ptr[graph.order[column]], graph.ptr[graph.order[column] + 1]):
            row = graph.rank[graph.idx[entry]]
            if row > column:
                tree.count[column] += 1
                if latest[row] >= 0:
                    tree.count[_representative(link, latest[row])] -= 1
                latest[row] = column
        link[column] = tree.parent[column]
    for column in range(graph.n):
        tree.count[tree.parent[column]] += tree.count[column]
    return 0


def elimination_tree(graph: Graph) -> Tree:
    """The tree, in whose postorder `graph` is renumbered in place."""
    n = graph.n
    parent, spare = integers(n), integers(n + 1)
    tree = Tree(integers(n), integers(n), integers(n + 1).zero_())
    _find_parents(SERIAL, graph, parent, spare)
    _postorder(SERIAL, graph, parent, integers(n + 1).fill_(1), spare, tree)
    _count_columns(SERIAL, graph, tree, parent.fill_(-1), torch.arange(n + 1, out=spare, device="cpu"))
    return tree._replace(count=tree.count[:n])
