"""Where L's entries lie: each panel's rows, the panels that update it, and the places of A's entries in it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.cholesky.tree import Graph, integers


class Panels(NamedTuple):
    """Dense blocks of L's columns, stored column by column. Their sorted rows start with their own columns.

    What lies above the diagonal means nothing.
    """

    first: Pointer
    row_ptr: Pointer
    value_ptr: Pointer
    rows: Pointer


class Updates(NamedTuple):
    """For each panel, triples of an earlier panel and the range of its rows that are this one's columns."""

    ptr: Pointer
    triples: Pointer


class Entries(NamedTuple):
    """For each panel, which of A's values it takes, and their places in it."""

    ptr: Pointer
    source: Pointer
    place: Pointer


@inline
def shape_of(panels: Panels, panel: int) -> tuple[int, int]:
    return panels.row_ptr[panel + 1] - panels.row_ptr[panel], panels.first[panel + 1] - panels.first[panel]


@inline
def rows_of(panels: Panels, panel: int) -> Pointer:
    return advance(panels.rows, panels.row_ptr[panel])


@inline
def count_below(numbers: Pointer, size: int, bound: int) -> int:
    """How many of these sorted numbers are less than `bound`."""
    low = 0
    while low < size:
        middle = (low + size) >> 1
        if numbers[middle] < bound:
            low = middle + 1
        else:
            size = middle
    return low


def panel_of_columns(first: Tensor) -> Tensor:
    """Each column's panel. Column n, the roots' parent, has one of its own."""
    return torch.repeat_interleave(first.diff(append=first[-1:] + 1).to(torch.int32))


def offsets(counts: Tensor) -> Tensor:
    result = empty(torch.int64, len(counts) + 1)
    result[0] = 0
    torch.cumsum(counts, 0, out=result[1:])
    return result


@Kernel
def _trace_rows(
    task: Task, graph: Graph, panel_of: Pointer, parent: Pointer, seen: Pointer, end: Pointer, rows: Pointer, step: int
) -> int:
    """Append each row to the panels on the paths from its entries up to its own. With a `step` of 0, only count."""
    for row in range(graph.n):
        own = panel_of[row]
        rows[end[own] * step], seen[own] = row, row
        end[own] += 1
        for entry in range(graph.ptr[graph.order[row]], graph.ptr[graph.order[row] + 1]):
            panel = panel_of[graph.rank[graph.idx[entry]]]
            while panel < own and seen[panel] != row:
                rows[end[panel] * step], seen[panel] = row, row
                end[panel] += 1
                panel = parent[panel]
    return 0


def lay_out(graph: Graph, first: Tensor, panel_of: Tensor, parent: Tensor) -> Panels:
    seen, heights = integers(len(parent)), empty(torch.int64, len(parent)).zero_()
    _trace_rows(SERIAL, graph, panel_of, parent, seen, heights, integers(1), 0)
    row_ptr = offsets(heights)
    rows = integers(int(row_ptr[-1]))
    _trace_rows(SERIAL, graph, panel_of, parent, seen, row_ptr.clone(), rows, 1)
    return Panels(first, row_ptr, offsets(heights * first.diff()), rows)


@Kernel
def _list_updates(
    task: Task, count: int, panels: Panels, panel_of: Pointer, end: Pointer, triples: Pointer, flops: Pointer, step: int
) -> int:
    """With a `step` of 0, count each panel's updates. With 1, list them and add up their flops."""
    for source in range(count):
        height, width = shape_of(panels, source)
        rows, start = rows_of(panels, source), width
        while start < height:
            target, stop = widen(panel_of[rows[start]]), start + 1
            while stop < height and rows[stop] < panels.first[target + 1]:
                stop += 1
            triple = advance(triples, 3 * end[target] * step)
            triple[0], triple[1], triple[2] = source, start, stop
            end[target] += 1
            flops[target] += step * width * (stop - start) * (2 * height - start - stop)
            start = stop
    return 0


def list_updates(panels: Panels, panel_of: Tensor) -> tuple[Updates, Tensor]:
    """The updates, and the flops of those that each panel receives."""
    count = len(panels.first) - 1
    counts, flops = empty(torch.int64, count).zero_(), empty(torch.int64, count).zero_()
    _list_updates(SERIAL, count, panels, panel_of, counts, integers(3), flops, 0)
    ptr = offsets(counts)
    triples = integers(3 * int(ptr[-1]))
    _list_updates(SERIAL, count, panels, panel_of, ptr.clone(), triples, flops, 1)
    return Updates(ptr, triples), flops


@Kernel
def _place_entries(
    task: Task, count: int, graph: Graph, panels: Panels, local: Pointer, entries: Entries, capacity: int
) -> int:
    """How many entries were placed, or -1 if one has no place."""
    placed = entries.ptr[0] = 0
    for panel in range(count):
        height, width = shape_of(panels, panel)
        rows = rows_of(panels, panel)
        for i in range(height):
            local[rows[i]] = i
        for j in range(width):
            for entry in range(graph.ptr[graph.order[rows[j]]], graph.ptr[graph.order[rows[j]] + 1]):
                row = graph.rank[graph.idx[entry]]
                if row >= rows[j]:
                    if placed == capacity or local[row] >= height or rows[local[row]] != row:
                        return -1
                    entries.source[placed], entries.place[placed] = entry, j * height + local[row]
                    placed += 1
        entries.ptr[panel + 1] = placed
    return placed


def place_entries(graph: Graph, panels: Panels) -> Entries:
    count, capacity = len(panels.first) - 1, (len(graph.idx) + graph.n) // 2
    entries = Entries(empty(torch.int64, count + 1), empty(torch.int64, capacity), integers(capacity))
    if _place_entries(SERIAL, count, graph, panels, integers(graph.n).zero_(), entries, capacity) < 0:
        raise ValueError("a Cholesky factor needs a symmetric pattern: store both triangles")
    return entries
