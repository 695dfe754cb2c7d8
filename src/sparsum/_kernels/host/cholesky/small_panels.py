"""The left-looking supernodal factorisation (Ng and Peyton 1993).

A panel takes its entries of A, subtracts the updates of earlier panels in a fixed order, and is factored. It waits for
each source only when it comes to it, so that threads overlap even along a chain of panels.
"""

import math
from typing import Any, NamedTuple

from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    Typed,
    advance,
    call_llvm,
    fetch_add,
    intrinsic,
    lane_count,
    widen,
)
from sparsum._kernels.cpu.runtime.launch import Kernel
from sparsum._kernels.cpu.runtime.vectors import load, multiply_add, store, zero_vector
from sparsum._kernels.host.cholesky.product import (
    TILE_COLUMNS,
    Bench,
    Target,
    own_bench,
    rounded,
    subtract_product,
)
from sparsum._kernels.host.cholesky.schedule import Board, Jobs, publish, wait_for
from sparsum._kernels.host.cholesky.structure import Entries, Panels, Updates, rows_of, shape_of

# What a finished panel publishes. One whose own pivot fails publishes that column's number, less n.
FACTORED, ABANDONED = 1, 2


class Work(NamedTuple):
    """Each thread has `maps_size` of `maps`: the place in its panel of each of n rows, and then of a source's rows."""

    n: int
    panels: Panels
    updates: Updates
    entries: Entries
    values: Pointer
    factor: Pointer
    maps: Pointer
    maps_size: int
    board: Board


@intrinsic
def _square_root(typing: Any, x: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.{args[0].type.intrinsic_name}", args[0].type, args[0])

    return x(x), generate


@inline
def _finish_column(block: Pointer, height: int, start: int, j: int, lanes: Lanes) -> bool:
    """Subtract the columns from `start`, at most three, from column j, and scale it. False if its pivot fails."""
    column, nothing = advance(block, j * height), rounded(block, 0.0)
    # Column j stands in for those that are missing, with a factor of 0.
    a, b = advance(block, start * height), advance(block, min(start + 1, j) * height)
    c = advance(block, min(start + 2, j) * height)
    x, y, z = a[j] if start < j else nothing, b[j] if start + 1 < j else nothing, c[j] if start + 2 < j else nothing
    pivot = column[j] - x * x - y * y - z * z
    if not 0 < pivot < math.inf:
        return False
    column[j] = root = _square_root(pivot)
    scale, i = rounded(block, 1.0) / root, j + 1
    while i + lane_count(lanes) <= height:
        total = multiply_add(-x, load(a, i, lanes), load(column, i, lanes))
        total = multiply_add(-z, load(c, i, lanes), multiply_add(-y, load(b, i, lanes), total))
        store(column, i, multiply_add(scale, total, zero_vector(block, lanes)))
        i += lane_count(lanes)
    for last in range(i, min(height, i + lane_count(lanes) - 1)):
        column[last] = (column[last] - x * a[last] - y * b[last] - z * c[last]) * scale
    return True


@inline
def _factor_block(block: Pointer, height: int, width: int, bench: Bench) -> int:
    """The number of columns before the first failure. It is the recursion by halves, unrolled."""
    for j in range(width):
        if j and j % TILE_COLUMNS == 0:
            half = j & -j
            left = advance(block, (j - half) * height + j)
            right = Target(advance(block, j * height + j), bench.ramp, bench.ramp, height)
            subtract_product(right, height - j, min(half, width - j), half, left, height, left, 1, height, 0, bench)
        if not _finish_column(block, height, j & -TILE_COLUMNS, j, bench.lanes):
            return j
    return width


@inline
def subtract_update(work: Work, panel: int, triple: Pointer, low: int, high: int, local: Pointer, bench: Bench) -> None:
    """Subtract from a panel what the source's rows from `low` to `high` give."""
    source, start, stop = widen(triple[0]), widen(triple[1]), min(widen(triple[2]), high)
    height, width = shape_of(work.panels, source)
    rows, places = rows_of(work.panels, source), advance(local, work.n)
    if low > start:
        for i in range(start, stop):
            places[i] = local[rows[i]]
    for i in range(low, high):
        places[i] = local[rows[i]]
    block = advance(work.factor, work.panels.value_ptr[source])
    into, stride = advance(work.factor, work.panels.value_ptr[panel]), shape_of(work.panels, panel)[0]
    target = Target(into, advance(places, low), advance(places, start), stride)
    left, right = advance(block, low), advance(block, start)
    subtract_product(target, high - low, stop - start, width, left, height, right, 1, height, low - start, bench)


@out_of_line
def _factor_panel(work: Work, panel: int, local: Pointer, bench: Bench) -> int:
    height, width = shape_of(work.panels, panel)
    block, rows = advance(work.factor, work.panels.value_ptr[panel]), rows_of(work.panels, panel)
    for at in range(height * width):
        block[at] = 0
    for entry in range(work.entries.ptr[panel], work.entries.ptr[panel + 1]):
        block[work.entries.place[entry]] = work.values[work.entries.source[entry]]
    if work.updates.ptr[panel] < work.updates.ptr[panel + 1]:
        for i in range(height):
            local[rows[i]] = i
    for update in range(work.updates.ptr[panel], work.updates.ptr[panel + 1]):
        triple = advance(work.updates.triples, 3 * update)
        if wait_for(work.board, triple[0]) != FACTORED:
            return ABANDONED
        subtract_update(work, panel, triple, triple[1], shape_of(work.panels, triple[0])[0], local, bench)
    good = _factor_block(block, height, width, bench)
    return FACTORED if good == width else work.panels.first[panel] + good - work.n


@Kernel
def factor_jobs(task: Task, work: Work, jobs: Jobs, stop: int, benches: Bench) -> int:
    """Take jobs until `stop`, and count the panels that fail."""
    bench, local = own_bench(benches, task.worker), advance(work.maps, task.worker * work.maps_size)
    failures, job = 0, fetch_add(work.board.ticket, 0, 1)
    while job < stop:
        for member in range(jobs.ptr[job], jobs.ptr[job + 1]):
            outcome = _factor_panel(work, jobs.members[member], local, bench)
            publish(work.board.done, jobs.members[member], outcome)
            failures += outcome != FACTORED
        job = fetch_add(work.board.ticket, 0, 1)
    return failures
