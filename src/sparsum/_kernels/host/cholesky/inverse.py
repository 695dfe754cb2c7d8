"""The inverse Z on the factor's pattern, by Takahashi's recurrence (1973), a panel at a time from the root down.

For a panel's columns J and the rows R below them, Z[R, J] L[J, J] = -Z[R, R] L[R, J], and
Z[J, J] L[J, J] = inv(L[J, J])^T - Z[R, J]^T L[R, J]. Later panels hold all of Z[R, R].
It takes twice the factor's flops.
"""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, fetch_add, lane_count, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.scratch import Scratch, Words
from sparsum._kernels.host.cholesky.many_vectors import solve_transposed_triangle, solve_triangle
from sparsum._kernels.host.cholesky.product import LEAST_SIDE, OVERRUN, Bench, Target, own_bench, subtract_product
from sparsum._kernels.host.cholesky.schedule import YIELD, Board, Jobs, crew, publish, wait_for
from sparsum._kernels.host.cholesky.structure import Panels, count_below, panel_of_columns, rows_of, shape_of
from sparsum._kernels.host.cholesky.symbolic import LAUNCH_FLOPS, Symbolic
from sparsum._kernels.host.cholesky.tree import Graph

# Z[R, R] is gathered in squares of this side.
SIDE = LEAST_SIDE
# Finding one of A's entries among the panels, in the launcher's steps.
LOOKUP_COST = 20


class _Work(NamedTuple):
    """Each thread has `room` of `memory`, and `SIDE` of `places`."""

    panels: Panels
    panel_of: Pointer
    factor: Pointer
    inverse: Pointer
    memory: Pointer
    room: int
    places: Pointer
    board: Board


@inline
def _gather(
    work: _Work, rows: Pointer, m: int, columns: Pointer, n: int, square: Pointer, mirror: Pointer, places: Pointer
) -> None:
    """Z[rows, columns] and its transpose. On the diagonal they are one array, and the lower half fills both."""
    panel, is_diagonal = -1, rows[0] == columns[0]
    for j in range(n):
        first, is_new, panel = j * is_diagonal, work.panel_of[columns[j]] != panel, widen(work.panel_of[columns[j]])
        height, theirs = shape_of(work.panels, panel)[0], rows_of(work.panels, panel)
        if is_new:
            wait_for(work.board, panel)
            at = 0
            for i in range(first, m):
                if theirs[at] != rows[i]:
                    at += count_below(advance(theirs, at), height - at, rows[i])
                places[i] = at
                at += 1
        column = advance(work.inverse, work.panels.value_ptr[panel] + (columns[j] - theirs[0]) * height)
        for i in range(first, m):
            square[j * m + i] = mirror[i * n + j] = column[places[i]]


@inline
def _find_below(work: _Work, panel: int, below: Pointer, k: int, spare: Pointer, places: Pointer, bench: Bench) -> None:
    """Z[R, J] in columns of k. The panels nearest this one are needed last, so threads overlap along a chain."""
    height, width = shape_of(work.panels, panel)
    block = advance(work.factor, work.panels.value_ptr[panel])
    rows, under, count = advance(rows_of(work.panels, panel), width), advance(block, width), height - width
    for at in range(k * width):
        below[at] = 0
    for stop in range(count, 0, -SIDE):
        j = max(0, stop - SIDE)
        i, m, n = j, stop - j, stop - j
        while i < count:
            mirror = advance(spare, (i > j) * SIDE * SIDE)
            _gather(work, advance(rows, i), m, advance(rows, j), n, spare, mirror, places)
            target = Target(advance(below, i), bench.ramp, bench.ramp, k)
            subtract_product(target, m, width, n, spare, m, advance(under, j), height, 1, width, bench)
            if i > j:
                target = Target(advance(below, j), bench.ramp, bench.ramp, k)
                subtract_product(target, n, width, m, mirror, n, advance(under, i), height, 1, width, bench)
            i, m = i + m, SIDE
    solve_transposed_triangle(block, height, width, below, k, bench)


@out_of_line
def _invert_panel(work: _Work, panel: int, memory: Pointer, places: Pointer, bench: Bench) -> None:
    height, width = shape_of(work.panels, panel)
    block, out = advance(work.factor, work.panels.value_ptr[panel]), advance(work.inverse, work.panels.value_ptr[panel])
    lanes = lane_count(bench.lanes)
    wide, tall = (width + lanes - 1) & -lanes, (height - width + lanes - 1) & -lanes
    corner, below, spare = memory, advance(memory, wide * width), advance(memory, (wide + tall) * width)
    for at in range(wide * width):
        corner[at] = 0
    for j in range(width):
        corner[j * wide + j] = 1
    solve_triangle(block, height, width, corner, wide, bench)
    _find_below(work, panel, below, tall, spare, places, bench)
    for start in range(width, height, SIDE):
        size, target = min(SIDE, height - start), Target(corner, bench.ramp, bench.ramp, wide)
        for j in range(width):
            for i in range(size):
                out[j * height + start + i] = spare[i * width + j] = below[j * tall + start - width + i]
        subtract_product(target, width, width, size, spare, width, advance(block, start), height, 1, width, bench)
    solve_transposed_triangle(block, height, width, corner, wide, bench)
    for j in range(width):
        for i in range(j, width):
            out[j * height + i] = corner[j * wide + i]


@Kernel
def _invert_jobs(task: Task, work: _Work, jobs: Jobs, start: int, benches: Bench) -> int:
    """Take jobs backwards, down to `start`."""
    memory, places = advance(work.memory, task.worker * work.room), advance(work.places, task.worker * SIDE)
    job = fetch_add(work.board.ticket, 0, -1)
    while job >= start:
        for member in range(jobs.ptr[job + 1] - 1, jobs.ptr[job] - 1, -1):
            _invert_panel(work, jobs.members[member], memory, places, own_bench(benches, task.worker))
            publish(work.board.done, jobs.members[member], 1)
        job = fetch_add(work.board.ticket, 0, -1)
    return 0


@Kernel
def _pick_entries(task: Task, graph: Graph, panels: Panels, panel_of: Pointer, inverse: Pointer, out: Pointer) -> int:
    first, last = share(task, graph.n)
    for number in range(first, last):
        for entry in range(graph.ptr[graph.order[number]], graph.ptr[graph.order[number] + 1]):
            other = widen(graph.rank[graph.idx[entry]])
            row, column = max(number, other), min(number, other)
            height, rows = shape_of(panels, panel_of[column])[0], rows_of(panels, panel_of[column])
            place = (column - rows[0]) * height + count_below(rows, height, row)
            out[entry] = inverse[panels.value_ptr[panel_of[column]] + place]
    return 0


def selected_inverse(symbolic: Symbolic, factor: Tensor) -> Tensor:
    """The inverse at the entries of a real matrix, in their order."""
    dtype, panels, before, workers = factor.dtype, symbolic.panels, symbolic.work_before, symbolic.workers()
    inverse, done = empty(dtype, symbolic.stored), empty(torch.int64, len(panels.first)).zero_()
    panel_of, scratch, stop = panel_of_columns(panels.first), Scratch(), symbolic.jobs.total
    room = (len(symbolic.ramp) + 2 * OVERRUN + SIDE) * symbolic.widest + 2 * SIDE * SIDE + OVERRUN
    memory, places = scratch.empty(dtype, workers * room), scratch.empty(torch.int64, workers * SIDE)
    bench = symbolic.bench(scratch, dtype, workers)
    while stop:
        start = min(bisect_left(before, before[stop] - LAUNCH_FLOPS // 2), stop - 1)
        work = _Work(panels, panel_of, factor, inverse, memory, room, places, Board(Words([stop - 1]), done, YIELD))
        _invert_jobs(crew(workers), work, symbolic.jobs, start, bench)
        stop = start
    out = empty(dtype, len(symbolic.graph.idx))
    _pick_entries(split(LOOKUP_COST * len(out)), symbolic.graph, panels, panel_of, inverse, out)
    return out
