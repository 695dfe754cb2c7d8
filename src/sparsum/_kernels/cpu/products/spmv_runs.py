"""Products of a vector with runs of rows that repeat the row above, which `analyse_for_spmv` has found."""

from typing import Any

from sparsum._kernels.cpu.products.spmv_analysis import BLOCK_ROWS, TILE_DEPTH
from sparsum._kernels.cpu.runtime.compiler import inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count
from sparsum._kernels.cpu.runtime.vectors import (
    add,
    blend,
    lane,
    lane_sums,
    load,
    load_indexed,
    load_tile,
    multiply,
    multiply_add,
    stencil_sums,
    store,
    zero_vector,
)


@inline
def _stencil_block(idx: Pointer, values: Pointer, x: Pointer, length: int, step: int, lanes: Lanes) -> Any:
    """The sums of the rows from `step` on, in a run whose first row `idx` and `values` point at.

    A lane takes a row, so x is read in vectors, and only the first row's indices at all.
    """
    values, x = advance(values, step * length), advance(x, step)
    even = odd = zero_vector(values, lanes)
    entry = length & (TILE_DEPTH - 1)
    if entry:
        _, second, third, fourth = load_tile(values, entry - TILE_DEPTH, length, lanes)
        even = multiply_add(fourth, load(x, idx[entry - 1], lanes), even)
        if entry > 1:
            odd = multiply_add(third, load(x, idx[entry - 2], lanes), odd)
        if entry > 2:
            even = multiply_add(second, load(x, idx[0], lanes), even)
    while entry < length:
        first, second, third, fourth = load_tile(values, entry, length, lanes)
        odd = multiply_add(first, load(x, idx[entry], lanes), odd)
        even = multiply_add(second, load(x, idx[entry + 1], lanes), even)
        odd = multiply_add(third, load(x, idx[entry + 2], lanes), odd)
        even = multiply_add(fourth, load(x, idx[entry + 3], lanes), even)
        entry += TILE_DEPTH
    return add(even, odd)


@inline
def _alike_rows(idx: Pointer, values: Pointer, x: Pointer, length: int, count: int, out: Pointer, lanes: Lanes) -> None:
    """Two or three rows with the same columns, which share the gathering of x."""
    second, third = advance(values, length), advance(values, (count - 1) * length)
    # The first block overlaps the next, and its repeated lanes are dropped.
    entry, nothing = ((length - 1) & (lane_count(lanes) - 1)) + 1, zero_vector(values, lanes)
    gathered = load_indexed(x, idx, 0, lanes)
    a = blend(multiply(load(values, 0, lanes), gathered), nothing, entry)
    b = blend(multiply(load(second, 0, lanes), gathered), nothing, entry)
    c = blend(multiply(load(third, 0, lanes), gathered), nothing, entry)
    while entry < length:
        gathered = load_indexed(x, idx, entry, lanes)
        a = multiply_add(load(values, entry, lanes), gathered, a)
        b = multiply_add(load(second, entry, lanes), gathered, b)
        c = multiply_add(load(third, entry, lanes), gathered, c)
        entry += lane_count(lanes)
    sums = lane_sums(a, b, c, c)
    out[0], out[1], out[count - 1] = lane(sums, 0), lane(sums, 1), lane(sums, 2)


@inline
def multiply_run(
    run: int,
    left: int,
    length: int,
    idx: Pointer,
    values: Pointer,
    x: Pointer,
    out: Pointer,
    depth: Lanes,
    lanes: Lanes,
) -> int:
    """Multiply up to `left` rows of a run, and return how many."""
    count = min(abs(run), left)
    if run > 0 and count >= BLOCK_ROWS:
        done = 0
        if depth is not None:
            while done < count and length == lane_count(depth):
                step = min(done, count - BLOCK_ROWS)
                own = advance(values, step * lane_count(depth))
                store(out, step, stencil_sums(own, idx, advance(x, step), depth, lanes))
                done += BLOCK_ROWS
        while done < count:
            step = min(done, count - BLOCK_ROWS)
            store(out, step, _stencil_block(idx, values, x, length, step, lanes))
            done += BLOCK_ROWS
        return count
    if run < 0 and count >= 2:
        count = 2 if count in (2, 4) else 3
        _alike_rows(idx, values, x, length, count, out, lanes)
        return count
    return 0
