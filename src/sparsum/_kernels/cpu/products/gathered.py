"""Products of up to four dense factors gathered at a list of entries, with no entries x width buffer."""

from typing import Any

from torch import Tensor

from sparsum._kernels import portable
from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.products.spmm import dense_work
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    add,
    advance,
    blend,
    lane_count,
    lane_sum,
    load,
    multiply,
    multiply_add,
    store,
    zero_vector,
)
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split
from sparsum._kernels.cpu.runtime.operands import flat, native, strip_width
from sparsum._kernels.cpu.structure.rows import PIECE, add_carries, cut
from sparsum._kernels.portable.contractions import Factors

MOST_FACTORS = 4
# Each factor's strip is live at once beside the sum, so strips are half as wide as SpMM's.
WIDEST_STRIP_BYTES = 128


@inline
def _row(index: Pointer, entry: int) -> int:
    if index is None:
        return entry
    return index[entry] + 0  # type: ignore[no-any-return]


@inline
def _strip(
    index: Pointer, factor: Pointer, heads: int, width: int, entry: int, head: int, at: int, lanes: Lanes
) -> Any:
    """`heads` is the factor's own number, which is 1 if one head stands for all."""
    return load(factor, (_row(index, entry) * heads + min(head, heads - 1)) * width + at, lanes)


@inline
def _times(
    product: Any, index: Pointer, factor: Pointer, heads: int, width: int, entry: int, head: int, at: int, lanes: Lanes
) -> Any:
    if factor is None:
        return product
    return multiply(product, _strip(index, factor, heads, width, entry, head, at, lanes))


@Kernel
def _entry_dots(
    task: Task,
    entries: int,
    heads: int,
    width: int,
    out: Pointer,
    lanes: Lanes,
    *factors: Any,
) -> int:
    a_index, a, a_heads, b_index, b, b_heads, c_index, c, c_heads, d_index, d, d_heads = factors
    entry, stop = share(task, entries)
    while entry < stop:
        head = 0
        while head < heads:
            total, covered = zero_vector(out, lanes), 0
            while covered < width:
                at = min(covered, width - lane_count(lanes))
                product = _strip(b_index, b, b_heads, width, entry, head, at, lanes)
                product = _times(product, c_index, c, c_heads, width, entry, head, at, lanes)
                product = _times(product, d_index, d, d_heads, width, entry, head, at, lanes)
                whole = multiply_add(_strip(a_index, a, a_heads, width, entry, head, at, lanes), product, total)
                # The last strip overlaps the one before, so its repeated lanes are dropped.
                total = whole if at == covered else blend(total, whole, covered - at)
                covered += lane_count(lanes)
            out[entry * heads + head] = lane_sum(total)
            head += 1
        entry += 1
    return 0


@Kernel
def _entry_sums(
    task: Task,
    ptr: Pointer,
    rows: int,
    order: Pointer,
    heads: int,
    width: int,
    weights: Pointer,
    weight_heads: int,
    out: Pointer,
    carries: Pointer,
    lanes: Lanes,
    *factors: Any,
) -> int:
    a_index, a, a_heads, b_index, b, b_heads, c_index, c, c_heads = factors
    row, start = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    carried = int(end > ptr[last])
    while row < last + carried:
        stop, head = min(ptr[row + 1], end), 0
        target = advance(out, row * heads * width) if row < last else advance(carries, task.chunk * heads * width)
        while head < heads:
            covered, own = 0, advance(weights, min(head, weight_heads - 1))
            while covered < width:
                at, total, place = min(covered, width - lane_count(lanes)), zero_vector(out, lanes), start
                while place < stop:
                    piece, piece_end = zero_vector(out, lanes), min(place + PIECE, stop)
                    while place < piece_end:
                        entry, place = _row(order, place), place + 1
                        product = _strip(a_index, a, a_heads, width, entry, head, at, lanes)
                        product = _times(product, b_index, b, b_heads, width, entry, head, at, lanes)
                        product = _times(product, c_index, c, c_heads, width, entry, head, at, lanes)
                        piece = multiply_add(own[entry * weight_heads], product, piece)
                    total = add(total, piece)
                store(target, head * width + at, total)
                covered += lane_count(lanes)
            head += 1
        row, start = row + 1, stop
    return carried


def _arguments(factors: Factors, slots: int) -> list[Any]:
    given = [part for index, factor in factors for part in (index, flat(native(factor)), factor.shape[1])]
    return given + [None, None, 0] * (slots - len(factors))


def entry_dots(entries: int, heads: int, factors: Factors) -> Tensor:
    like = factors[0][1]
    if like.is_complex() or like.shape[2] == 0:
        return portable.entry_dots(entries, heads, factors)
    arguments, width = _arguments(factors, MOST_FACTORS), like.shape[2]
    out = empty(arguments[1].dtype, entries, heads)
    plan, lanes = split(dense_work(entries * heads, width)), strip_width(width, out.dtype, WIDEST_STRIP_BYTES)
    _entry_dots(plan, entries, heads, width, out, lanes, *arguments)
    return out.to(like.dtype)


def entry_sums(ptr: Tensor, order: Tensor | None, heads: int, weights: Tensor, factors: Factors) -> Tensor:
    rows, width = len(ptr) - 1, factors[0][1].shape[2]
    if weights.is_complex() or width == 0:
        return portable.entry_sums(ptr, order, heads, weights, factors)
    own = flat(native(weights))
    plan, lanes = split(dense_work((len(own) + rows) * heads, width)), strip_width(width, own.dtype, WIDEST_STRIP_BYTES)
    out, carries = empty(own.dtype, rows, heads, width), empty(own.dtype, plan.chunks, heads, width)
    arguments = _arguments(factors, MOST_FACTORS - 1)
    if _entry_sums(plan, ptr, rows, order, heads, width, own, own.shape[1], out, carries, lanes, *arguments):
        add_carries(SERIAL, ptr, rows, plan.chunks, carries, out, heads * width)
    return out.to(weights.dtype)
