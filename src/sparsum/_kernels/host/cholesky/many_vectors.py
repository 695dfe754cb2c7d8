"""A panel's part in a solve with k right-hand sides, which lie side by side in whole vectors."""

from sparsum._kernels.cpu.runtime.compiler import inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count
from sparsum._kernels.cpu.runtime.vectors import load, multiply_add, store, zero_vector
from sparsum._kernels.host.cholesky.product import LEAST_SIDE, Bench, Target, rounded, subtract_product

# Columns of a triangle that are solved by substitution between two products.
TRIANGLE_STEP = 8
# Rows below the triangle that one product takes.
ROW_STEP = LEAST_SIDE


@inline
def _substitute(own: Pointer, k: int, j: int, low: int, high: int, line: Pointer, step: int, lanes: Lanes) -> None:
    """Find unknown j from those between `low` and `high`, by the row or column of L at `line`."""
    scale, at = rounded(own, 1.0) / line[j * step], 0
    while at < k:
        total = load(own, j * k + at, lanes)
        for other in range(low, high):
            total = multiply_add(-line[other * step], load(own, other * k + at, lanes), total)
        store(own, j * k + at, multiply_add(scale, total, zero_vector(own, lanes)))
        at += lane_count(lanes)


@inline
def solve_triangle(block: Pointer, height: int, width: int, own: Pointer, k: int, bench: Bench) -> None:
    for j in range(width):
        if j and j % TRIANGLE_STEP == 0:
            size, target = min(TRIANGLE_STEP, width - j), Target(advance(own, j * k), bench.ramp, bench.ramp, k)
            subtract_product(target, k, size, j, own, k, advance(block, j), 1, height, size, bench)
        _substitute(own, k, j, j & -TRIANGLE_STEP, j, advance(block, j), height, bench.lanes)


@inline
def forward_many(block: Pointer, height: int, width: int, rows: Pointer, x: Pointer, k: int, bench: Bench) -> None:
    own = advance(x, rows[0] * k)
    solve_triangle(block, height, width, own, k, bench)
    for i in range(width, height, ROW_STEP):
        size, target = min(ROW_STEP, height - i), Target(x, bench.ramp, advance(rows, i), k)
        subtract_product(target, k, size, width, own, k, advance(block, i), 1, height, size, bench)


@out_of_line
def solve_transposed_triangle(block: Pointer, height: int, width: int, own: Pointer, k: int, bench: Bench) -> None:
    stop = width
    while stop:
        start = (stop - 1) & -TRIANGLE_STEP
        if stop < width:
            target, below = Target(advance(own, start * k), bench.ramp, bench.ramp, k), advance(own, stop * k)
            right = advance(block, start * height + stop)
            subtract_product(target, k, stop - start, width - stop, below, k, right, height, 1, width, bench)
        for j in range(stop - 1, start - 1, -1):
            _substitute(own, k, j, j + 1, stop, advance(block, j * height), 1, bench.lanes)
        stop = start


@inline
def backward_many(
    block: Pointer, height: int, width: int, rows: Pointer, x: Pointer, k: int, known: Pointer, bench: Bench
) -> None:
    own = advance(x, rows[0] * k)
    for i in range(width, height, ROW_STEP):
        size, target = min(ROW_STEP, height - i), Target(own, bench.ramp, bench.ramp, k)
        for row in range(size):
            for at in range(0, k, lane_count(bench.lanes)):
                store(known, row * k + at, load(x, rows[i + row] * k + at, bench.lanes))
        subtract_product(target, k, width, size, known, k, advance(block, i), height, 1, width, bench)
    solve_transposed_triangle(block, height, width, own, k, bench)
