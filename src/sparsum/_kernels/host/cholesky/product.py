"""The dense product that does nearly all the arithmetic, in register tiles that are scattered as they are finished."""

from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils

from sparsum._kernels.cpu.runtime.compiler import inline, out_of_line
from sparsum._kernels.cpu.runtime.host import register_bytes
from sparsum._kernels.cpu.runtime.intrinsics import I64, Lanes, Pointer, Typed, advance, intrinsic, lane_count, zero
from sparsum._kernels.cpu.runtime.launch import Width
from sparsum._kernels.cpu.runtime.vectors import (
    VectorType,
    _multiply_add,
    _read,
    _splat,
    _write,
    load,
    multiply_add,
    store,
)

# A tile is three vectors by four columns: twelve sums and their operands fill sixteen registers.
TILE_VECTORS, TILE_COLUMNS = 3, 4
# Loads run past a matrix's end by less than this many elements, whose products are dropped.
OVERRUN = 16
# A product of no more multiplications than this is not worth a tile.
SCALAR_PRODUCT = 24
# A strip of the left operand is copied together if more columns than this will read it.
PACK_FROM_COLUMNS = 12
# However narrow the panels, there is room for products of this depth and this many columns.
LEAST_SIDE = 96


class Target(NamedTuple):
    """Element (i, j) is values[rows[i] + columns[j] * stride]. Rows ascend."""

    values: Pointer
    rows: Pointer
    columns: Pointer
    stride: int


class Bench(NamedTuple):
    """Memory to pack operands in, the numbers 0, 1, 2..., and the widths of a register and of a tile's row."""

    memory: Pointer
    size: int
    ramp: Pointer
    lanes: Lanes
    four: Lanes


def register_lanes(dtype: torch.dtype) -> Width:
    return Width(register_bytes() // dtype.itemsize)


def packing_size(widest: int) -> int:
    """The elements that one thread needs for products whose depth and columns are at most `widest`."""
    side = max(LEAST_SIDE, widest + -widest % TILE_COLUMNS)
    return TILE_VECTORS * OVERRUN * (TILE_COLUMNS + side) + side * side


@inline
def own_bench(bench: Bench, worker: int) -> Bench:
    return Bench(advance(bench.memory, worker * bench.size), bench.size, bench.ramp, bench.lanes, bench.four)


@intrinsic
def rounded(typing: Any, pointer: Any, number: Any) -> Typed:
    """`number` in the type that `pointer` points at, so that a literal does not widen float32."""
    return pointer.dtype(pointer, pointer.dtype), lambda context, builder, signature, args: args[1]


@intrinsic
def _multiply_tile(typing: Any, tile: Any, a: Any, step: Any, b: Any, depth: Any, height: Any, lanes: Any) -> Typed:
    """tile[i, j] = the sum over k of a[i + k * step] * b[j + 4 * k], in as few vectors as hold `height` rows."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, left, stride, right, steps, rows, _ = args
        count, element, size = lanes.count, left.type.pointee, a.dtype.bitwidth // 8
        nothing = context.get_constant_null(VectorType(a.dtype, count))
        for vectors in range(1, TILE_VECTORS + 1):
            fits = builder.icmp_signed("<=", rows, I64(vectors * count))
            with builder.if_then(builder.and_(fits, builder.icmp_signed(">", rows, I64((vectors - 1) * count)))):
                places = [(v, j) for j in range(TILE_COLUMNS) for v in range(vectors)]
                sums = {place: cgutils.alloca_once_value(builder, nothing) for place in places}
                with cgutils.for_range(builder, steps) as loop:
                    strip = builder.gep(left, [builder.mul(loop.index, stride)])
                    row = builder.gep(right, [builder.mul(loop.index, I64(TILE_COLUMNS))])
                    parts = [
                        _read(builder, builder.gep(strip, [I64(v * count)]), element, count, size)
                        for v in range(vectors)
                    ]
                    for v, j in places:
                        factor = _splat(builder, builder.load(builder.gep(row, [I64(j)])), count)
                        builder.store(_multiply_add(builder, parts[v], factor, builder.load(sums[v, j])), sums[v, j])
                for v, j in places:
                    at = builder.gep(out, [I64((j * TILE_VECTORS + v) * count)])
                    _write(builder, at, builder.load(sums[v, j]), size)

    return types.void(tile, a, types.int64, b, types.int64, types.int64, lanes), generate


@inline
def _subtract_tile(c: Target, i: int, j: int, height: int, width: int, tile: Pointer, lanes: Lanes) -> None:
    count, rows, minus = lane_count(lanes), advance(c.rows, i), rounded(tile, -1.0)
    # The last column stands in for missing ones, which spares a loop.
    c0 = advance(c.values, c.columns[j] * c.stride)
    c1 = advance(c.values, c.columns[j + min(1, width - 1)] * c.stride)
    c2 = advance(c.values, c.columns[j + min(2, width - 1)] * c.stride)
    c3 = advance(c.values, c.columns[j + min(3, width - 1)] * c.stride)
    step, at = TILE_VECTORS * count, 0
    while at < height:
        row, part = rows[at], advance(tile, at)
        # All four are read before any is written, and the first is written last: a repeated column gets its own sum.
        if at + count <= height and rows[at + count - 1] - row == count - 1:
            v0 = multiply_add(minus, load(part, 0, lanes), load(c0, row, lanes))
            v1 = multiply_add(minus, load(part, step, lanes), load(c1, row, lanes))
            v2 = multiply_add(minus, load(part, 2 * step, lanes), load(c2, row, lanes))
            store(c3, row, multiply_add(minus, load(part, 3 * step, lanes), load(c3, row, lanes)))
            store(c2, row, v2)
            store(c1, row, v1)
            store(c0, row, v0)
            at += count
        else:
            x0, x1, x2 = c0[row] - part[0], c1[row] - part[step], c2[row] - part[2 * step]
            c3[row] -= part[3 * step]
            c2[row], c1[row], c0[row] = x2, x1, x0
            at += 1


@inline
def _pack_right(packed: Pointer, b: Pointer, b_j: int, b_k: int, n: int, depth: int, four: Lanes) -> None:
    j = 0
    while j < n:
        source, target = advance(b, j * b_j), advance(packed, j * depth)
        if b_j == 1:
            for k in range(depth):
                store(target, 4 * k, load(source, k * b_k, four))
        else:
            one, two, three = min(1, n - j - 1) * b_j, min(2, n - j - 1) * b_j, min(3, n - j - 1) * b_j
            for k in range(depth):
                row, out = advance(source, k * b_k), advance(target, 4 * k)
                out[0], out[1], out[2], out[3] = row[0], row[one], row[two], row[three]
        j += TILE_COLUMNS


@out_of_line
def subtract_product(
    c: Target, m: int, n: int, depth: int, a: Pointer, a_k: int, b: Pointer, b_j: int, b_k: int, band: int, bench: Bench
) -> None:
    """c[i, j] -= the sum over k of a[i + k * a_k] * b[j * b_j + k * b_k]. Where j > i + band, it may be left out."""
    if m * n * depth <= SCALAR_PRODUCT:
        for j in range(n):
            column, i = advance(c.values, c.columns[j] * c.stride), max(0, j - band)
            while i < m:
                total = zero(a)
                for k in range(depth):
                    total += a[i + k * a_k] * b[j * b_j + k * b_k]
                column[c.rows[i]] -= total
                i += 1
        return
    lanes, count = bench.lanes, lane_count(bench.lanes)
    tall, tile = TILE_VECTORS * count, bench.memory
    left = advance(tile, tall * TILE_COLUMNS)
    right, i = advance(left, tall * depth), 0
    _pack_right(right, b, b_j, b_k, n, depth, bench.four)
    while i < m:
        height, strip, step = min(tall, m - i), advance(a, i), a_k
        stop, j = min(n, i + height + band), 0
        if stop > PACK_FROM_COLUMNS and height == tall:
            for k in range(depth):
                for v in range(TILE_VECTORS):
                    store(left, k * tall + v * count, load(strip, k * a_k + v * count, lanes))
            strip, step = left, tall
        while j < stop:
            _multiply_tile(tile, strip, step, advance(right, j * depth), depth, height, lanes)
            _subtract_tile(c, i, j, height, n - j, tile, lanes)
            j += TILE_COLUMNS
        i += tall
