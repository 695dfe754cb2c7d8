"""Relaxed supernodes (Ashcraft and Grimes 1989): columns that share one list of rows, at the price of a few zeros."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, quotient
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.host.cholesky.tree import Graph, Tree, integers

# A supernode's loops cost about as much to start as this many stored zeros cost to stream.
FREE_ZEROS = 4
# Merging a child saves looking up its rows, each worth this many zeros, and scattering the square of its update.
ZEROS_PER_ROW = 3
UPDATE_ENTRIES_PER_ZERO = 256
# Where two subtrees of this many columns meet, neither joins the parent, so that they can run side by side.
BRANCH_COLUMNS = 256
# Supernodes are cut into panels no wider than this, whose square stays in a core's own cache.
PANEL_WIDTH = 128
# A supernode of this many columns is left to BLAS, which wants wider panels.
LARGE_SUPERNODE = 2048
LARGE_PANEL_WIDTH = 384


class _Limits(NamedTuple):
    free_zeros: int
    zeros_per_row: int
    update_entries_per_zero: int
    branch_columns: int
    panel_width: int
    large_supernode: int
    large_panel_width: int


@inline
def _is_branch(tree: Tree, column: int, limits: _Limits) -> bool:
    size = tree.size[column]
    return min(size, tree.size[tree.parent[column]] - size) >= limits.branch_columns  # type: ignore[no-any-return]


@Kernel
def _amalgamate(task: Task, n: int, tree: Tree, limits: _Limits, head: Pointer, width: Pointer) -> int:
    """`head` is the last column of each column's supernode, and `width` at a head is its number of columns."""
    for column in range(n - 1, -1, -1):
        above, head[column] = tree.parent[column], column
        # The first child that adds no zero continues its parent's chain.
        fits = above < n and tree.count[column] == tree.count[above] + 1 and not _is_branch(tree, column, limits)
        if fits and tree.count[column] == tree.count[head[above]] + width[head[above]]:
            head[column] = head[above]
        width[head[column]] += 1
    for column in range(n):
        if head[column] == column and tree.parent[column] < n and not _is_branch(tree, column, limits):
            above, below = head[tree.parent[column]], tree.count[column] - 1
            zeros = width[column] * (width[above] + tree.count[above] - 1 - below)
            saved = limits.zeros_per_row * below + quotient(below * below, limits.update_entries_per_zero)
            if zeros <= limits.free_zeros + saved:
                head[column] = above
                width[above] += width[column]
    for column in range(n - 1, -1, -1):
        head[column] = head[head[column]]
    return 0


@Kernel
def _cut_panels(
    task: Task,
    n: int,
    tree: Tree,
    limits: _Limits,
    head: Pointer,
    width: Pointer,
    number: Pointer,
    first: Pointer,
    parent: Pointer,
) -> int:
    """Give each column its new `number`, and each panel its `first` column and the column that is its `parent`."""
    panels = start = 0
    for column in range(n):
        if head[column] == column:
            stop = start + width[column]
            most = limits.large_panel_width if width[column] >= limits.large_supernode else limits.panel_width
            pieces = quotient(width[column] + most - 1, most)
            # Whole tiles of four columns, in panels of about one width.
            step = min(most, (quotient(width[column] + pieces - 1, pieces) + 3) & -4)
            width[column] = start
            while start < stop:
                first[panels], parent[panels] = start, -1
                panels, start = panels + 1, min(start + step, stop)
            parent[panels - 1] = tree.parent[column]
    first[panels] = number[n] = n
    for column in range(n):
        number[column] = width[head[column]]
        width[head[column]] += 1
    for panel in range(panels):
        parent[panel] = first[panel + 1] if parent[panel] < 0 else number[parent[panel]]
    return panels


def find_panels(graph: Graph, tree: Tree) -> tuple[Tensor, Tensor, Tensor]:
    """An order that makes supernodes contiguous, each panel's first column, and the column above it (n at a root)."""
    n = graph.n
    limits = _Limits(
        FREE_ZEROS,
        ZEROS_PER_ROW,
        UPDATE_ENTRIES_PER_ZERO,
        BRANCH_COLUMNS,
        PANEL_WIDTH,
        LARGE_SUPERNODE,
        LARGE_PANEL_WIDTH,
    )
    head, width, number, first, parent = (integers(n + 1) for _ in range(5))
    _amalgamate(SERIAL, n, tree, limits, head, width.zero_())
    panels = _cut_panels(SERIAL, n, tree, limits, head, width, number, first, parent)
    order = integers(n)
    order[number[:n]] = graph.order
    return order, first[: panels + 1].to(torch.int64), parent[:panels]
