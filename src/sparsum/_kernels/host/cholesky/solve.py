"""Solves with L and its transpose: up the tree of jobs and down again, in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, fetch_add
from sparsum._kernels.cpu.runtime.launch import Kernel, Width
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span
from sparsum._kernels.host.cholesky.many_vectors import ROW_STEP, backward_many, forward_many
from sparsum._kernels.host.cholesky.one_vector import backward_one, forward_one
from sparsum._kernels.host.cholesky.outboxes import Outboxes
from sparsum._kernels.host.cholesky.product import OVERRUN, Bench, own_bench, register_lanes
from sparsum._kernels.host.cholesky.schedule import YIELD, Board, Jobs, crew, publish, wait_for
from sparsum._kernels.host.cholesky.structure import Panels, shape_of
from sparsum._kernels.host.cholesky.symbolic import Symbolic

FORWARD, BACKWARD = 1, 2
# Right-hand sides in one launch: whole tiles on every CPU, and enough to repay streaming L. At most `LEAST_SIDE`.
VECTORS_AT_ONCE = 48
# A thread is woken for no fewer jobs than this.
JOBS_PER_WORKER = 3


class _Sweep(NamedTuple):
    """`b` and `out` have `columns` columns and rows `stride` apart. `x` is in L's order, with rows of k."""

    n: int
    order: Pointer
    panels: Panels
    jobs: Jobs
    boxes: Outboxes
    factor: Pointer
    directions: int
    b: Pointer
    out: Pointer
    columns: int
    stride: int
    x: Pointer
    k: int
    board: Board


@inline
def _read(sweep: _Sweep, job: int, k: int, columns: int) -> None:
    for member in range(sweep.jobs.ptr[job], sweep.jobs.ptr[job + 1]):
        panel = sweep.jobs.members[member]
        for row in range(sweep.panels.first[panel], sweep.panels.first[panel + 1]):
            for at in range(k):
                sweep.x[row * k + at] = sweep.b[sweep.order[row] * sweep.stride + at] if at < columns else 0


@inline
def _write(sweep: _Sweep, panel: int, k: int, columns: int) -> None:
    for row in range(sweep.panels.first[panel], sweep.panels.first[panel + 1]):
        for at in range(columns):
            sweep.out[sweep.order[row] * sweep.stride + at] = sweep.x[row * k + at]


@inline
def _go_up(sweep: _Sweep, job: int, k: int, columns: int, four: Lanes, bench: Bench | None) -> None:
    x, boxes, panels = sweep.x, sweep.boxes, sweep.panels
    copies = advance(x, sweep.n * k)
    for at in range(boxes.ptr[job] * k, boxes.ptr[job + 1] * k):
        copies[at] = 0
    for number in range(boxes.child_ptr[job], boxes.child_ptr[job + 1]):
        child = boxes.children[number]
        wait_for(sweep.board, child)
        for copy in range(boxes.ptr[child], boxes.ptr[child + 1]):
            for at in range(k):
                x[boxes.home[copy] * k + at] += copies[copy * k + at]
    for member in range(sweep.jobs.ptr[job], sweep.jobs.ptr[job + 1]):
        panel = sweep.jobs.members[member]
        height, width = shape_of(panels, panel)
        block, rows = advance(sweep.factor, panels.value_ptr[panel]), advance(boxes.rows, panels.row_ptr[panel])
        if four is not None:
            forward_one(block, height, width, rows, x, four)
        if bench is not None:
            forward_many(block, height, width, rows, x, k, bench)
        if sweep.directions == FORWARD:
            _write(sweep, panel, k, columns)


@inline
def _go_down(sweep: _Sweep, job: int, k: int, columns: int, four: Lanes, known: Pointer, bench: Bench | None) -> None:
    x, boxes, panels, jobs = sweep.x, sweep.boxes, sweep.panels, sweep.jobs
    wait_for(sweep.board, job if jobs.parent[job] == jobs.total else jobs.total + jobs.parent[job])
    for copy in range(boxes.ptr[job], boxes.ptr[job + 1]):
        for at in range(k):
            x[(sweep.n + copy) * k + at] = x[boxes.home[copy] * k + at]
    if sweep.directions == BACKWARD:
        wait_for(sweep.board, job)
    for member in range(jobs.ptr[job + 1] - 1, jobs.ptr[job] - 1, -1):
        panel = jobs.members[member]
        height, width = shape_of(panels, panel)
        block, rows = advance(sweep.factor, panels.value_ptr[panel]), advance(boxes.rows, panels.row_ptr[panel])
        if four is not None:
            backward_one(block, height, width, rows, x, four)
        if bench is not None:
            backward_many(block, height, width, rows, x, k, known, bench)
        _write(sweep, panel, k, columns)


@inline
def _take_jobs(sweep: _Sweep, k: int, columns: int, four: Lanes, known: Pointer, bench: Bench | None) -> None:
    """The first tickets are the jobs on the way up, and the others are the same jobs in reverse."""
    total, ticket = sweep.jobs.total, fetch_add(sweep.board.ticket, 0, 1)
    while ticket < (2 * total if sweep.directions & BACKWARD else total):
        if ticket < total:
            _read(sweep, ticket, k, columns)
            if sweep.directions & FORWARD:
                _go_up(sweep, ticket, k, columns, four, bench)
            publish(sweep.board.done, ticket, 1)
        else:
            job = 2 * total - 1 - ticket
            _go_down(sweep, job, k, columns, four, known, bench)
            publish(sweep.board.done, total + job, 1)
        ticket = fetch_add(sweep.board.ticket, 0, 1)


@Kernel
def _solve_one(task: Task, sweep: _Sweep, four: Lanes) -> int:
    _take_jobs(sweep, 1, 1, four, None, None)
    return 0


@Kernel
def _solve_many(task: Task, sweep: _Sweep, known: Pointer, benches: Bench) -> int:
    own = advance(known, task.worker * ROW_STEP * sweep.k)
    _take_jobs(sweep, sweep.k, sweep.columns, None, own, own_bench(benches, task.worker))
    return 0


def solve(symbolic: Symbolic, factor: Tensor, b: Tensor, directions: int) -> Tensor:
    """Apply the inverse of L, of its transpose, or of both, to a contiguous [n, k] in the matrix's own numbering."""
    (n, stride), dtype, jobs, boxes = b.shape, b.dtype, symbolic.solve_jobs, symbolic.outboxes
    out = empty(dtype, n, stride)
    team = max(1, min(torch.get_num_threads(), jobs.total // JOBS_PER_WORKER))
    for start in range(0, stride, VECTORS_AT_ONCE):
        scratch, columns = Scratch(), min(VECTORS_AT_ONCE, stride - start)
        k = 1 if columns == 1 else columns + -columns % register_lanes(dtype)
        board = Board(scratch.zeros(torch.int64, 1), scratch.zeros(torch.int64, 2 * jobs.total), YIELD)
        x = scratch.empty(dtype, (n + boxes.copies) * k + OVERRUN)
        given, found = (Span((part.data_ptr() + start * dtype.itemsize, dtype, part)) for part in (b, out))
        pattern = n, symbolic.graph.order, symbolic.panels, jobs, boxes
        sweep = _Sweep(*pattern, factor, directions, given, found, columns, stride, x, k, board)
        if columns == 1:
            _solve_one(crew(team), sweep, Width(4))
        else:
            known = scratch.empty(dtype, team * ROW_STEP * k)
            _solve_many(crew(team), sweep, known, symbolic.bench(scratch, dtype, team))
    return out
