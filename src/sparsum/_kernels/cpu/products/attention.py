"""softmax(scale * Q K^T + bias) V over a pattern's entries, a few heads at a time.

Forward is one pass a row, which rescales its sums whenever a larger score comes. It keeps each row's largest score
and 1 / sum. Backward finds the weights again from those: by rows for the queries, and by columns for the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU, zeros
from sparsum._kernels.backend import Coins, Compressed, Fused
from sparsum._kernels.cpu.products.heads import (
    head_sums,
    inverse_or_zero,
    load_heads,
    no_heads,
    over_rows,
    softmax_step,
    store_heads,
    subtract,
)
from sparsum._kernels.cpu.products.operators import exp, splat
from sparsum._kernels.cpu.products.spmm import PREFETCH_FROM_BYTES
from sparsum._kernels.cpu.products.spmv import stored_at
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Width, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import WIDEST_STRIP_BYTES, flat
from sparsum._kernels.cpu.runtime.vectors import lane_sum, load, multiply, multiply_add, store, zero_vector
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows
from sparsum._torch import is_zero_tensor

# Each width is compiled by itself, and wider heads would take long to.
WIDEST_HEAD = 256
# Heads that share their exponentials and the shuffles of their dot products.
GROUPS = (4, 2, 1)
# Each entry reads several cache lines, so fewer are requested ahead than in SpMM.
LOOKAHEAD = 6
# What is kept of a row, for each head: its largest score, 1 / sum, and the result times its gradient.
LARGEST, INVERSE, OFFSET, STATISTICS = range(4)


class Heads(NamedTuple):
    data: Pointer
    head_stride: int
    row_stride: int
    width: Lanes


class Scores(NamedTuple):
    numbers: Pointer  # the scale, and the least finite number
    bias: Pointer
    coins: Pointer  # entries x heads
    statistics: Pointer  # rows x heads / group x STATISTICS x group
    heads: int
    group: Lanes
    limit: int  # the entry from which nothing is prefetched


@inline
def _row(x: Heads, head: int, row: int, s: Scores) -> Any:
    return load_heads(advance(x.data, head * x.head_stride + row * x.row_stride), x.head_stride, x.width, s.group)


@inline
def _write(x: Heads, head: int, row: int, vector: Any, s: Scores) -> None:
    store_heads(advance(x.data, head * x.head_stride + row * x.row_stride), x.head_stride, vector, s.group)


@inline
def _request(x: Heads, y: Heads, head: int, row: int, s: Scores) -> None:
    for k in range(lane_count(s.group)):
        prefetch(x.data, (head + k) * x.head_stride + row * x.row_stride, x.width)
        prefetch(y.data, (head + k) * y.head_stride + row * y.row_stride, y.width)


@inline
def _score(q: Any, k: Any, entry: int, bias: Pointer, s: Scores) -> Any:
    dots, scale = head_sums(multiply(q, k), s.group), splat(s.numbers, s.numbers[0], s.group)
    if bias is None:
        # Fused with what follows, the product would round otherwise than it did when the largest was found.
        return multiply_add(dots, scale, zero_vector(s.numbers, s.group))
    return multiply_add(dots, scale, splat(bias, bias[entry], s.group))


@inline
def _dropped(x: Any, head: int, entry: int, coins: Pointer, s: Scores) -> Any:
    if coins is None:
        return x
    return multiply(x, load(coins, entry * s.heads + head, s.group))


@inline
def _statistic(s: Scores, head: int, row: int, which: int) -> Pointer:
    return advance(s.statistics, (row * s.heads + head) * STATISTICS + which * lane_count(s.group))


@Kernel
def _attend(task: Task, a: Csr, q: Heads, k: Heads, v: Heads, s: Scores, out: Heads) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for head in range(0, s.heads, lane_count(s.group)):
        for row in range(first, last):
            query, sums, entry, stop = (
                _row(q, head, row, s),
                no_heads(v.data, v.width, s.group),
                widen(a.ptr[row]),
                a.ptr[row + 1],
            )
            largest, total = splat(s.numbers, s.numbers[1], s.group), zero_vector(s.numbers, s.group)
            while entry < stop:
                if entry < s.limit:
                    _request(k, v, head, a.idx[entry + LOOKAHEAD], s)
                score = _score(query, _row(k, head, a.idx[entry], s), entry, s.bias, s)
                largest, kept, weight = softmax_step(largest, score)
                term = multiply(
                    over_rows(_dropped(weight, head, entry, s.coins, s), v.width), _row(v, head, a.idx[entry], s)
                )
                total, sums = multiply_add(kept, total, weight), multiply_add(over_rows(kept, v.width), sums, term)
                entry += 1
            inverse = inverse_or_zero(total)
            _write(out, head, row, multiply(over_rows(inverse, v.width), sums), s)
            store(_statistic(s, head, row, LARGEST), 0, largest)
            store(_statistic(s, head, row, INVERSE), 0, inverse)
    return 0


@inline
def _weight_and_slope(query: Any, key: Any, given: Any, value: Any, head: int, row: int, entry: int, s: Scores) -> Any:
    """An entry's weight after dropout, and its score's gradient."""
    below = subtract(_score(query, key, entry, s.bias, s), load(_statistic(s, head, row, LARGEST), 0, s.group))
    weight = multiply(exp(below), load(_statistic(s, head, row, INVERSE), 0, s.group))
    pull = _dropped(head_sums(multiply(given, value), s.group), head, entry, s.coins, s)
    slope = multiply(weight, subtract(pull, load(_statistic(s, head, row, OFFSET), 0, s.group)))
    return _dropped(weight, head, entry, s.coins, s), slope


@Kernel
def _to_queries(
    task: Task,
    a: Csr,
    q: Heads,
    k: Heads,
    v: Heads,
    s: Scores,
    out: Heads,
    gradient: Heads,
    to_q: Heads,
    to_bias: Pointer,
) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for head in range(0, s.heads, lane_count(s.group)):
        for row in range(first, last):
            query, given, sums = _row(q, head, row, s), _row(gradient, head, row, s), no_heads(q.data, q.width, s.group)
            store(_statistic(s, head, row, OFFSET), 0, head_sums(multiply(given, _row(out, head, row, s)), s.group))
            entry, stop = widen(a.ptr[row]), a.ptr[row + 1]
            while entry < stop:
                if entry < s.limit:
                    _request(k, v, head, a.idx[entry + LOOKAHEAD], s)
                key, value = _row(k, head, a.idx[entry], s), _row(v, head, a.idx[entry], s)
                _, slope = _weight_and_slope(query, key, given, value, head, row, entry, s)
                sums = multiply_add(over_rows(slope, k.width), key, sums)
                if to_bias is not None:
                    to_bias[entry] += lane_sum(slope)
                entry += 1
            _write(to_q, head, row, multiply_add(s.numbers[0], sums, no_heads(q.data, q.width, s.group)), s)
    return 0


@Kernel
def _to_keys_and_values(
    task: Task, a: Csr, q: Heads, k: Heads, v: Heads, s: Scores, gradient: Heads, to_k: Heads, to_v: Heads
) -> int:
    """`a` is the transpose."""
    first, last = whole_rows(task, a.ptr, a.rows)
    for head in range(0, s.heads, lane_count(s.group)):
        for column in range(first, last):
            key, value = _row(k, head, column, s), _row(v, head, column, s)
            for_key, for_value = no_heads(k.data, k.width, s.group), no_heads(v.data, v.width, s.group)
            entry, stop = widen(a.ptr[column]), a.ptr[column + 1]
            while entry < stop:
                if entry < s.limit:
                    _request(q, gradient, head, a.idx[entry + LOOKAHEAD], s)
                    prefetch(_statistic(s, head, a.idx[entry + LOOKAHEAD], LARGEST), 0, s.group)
                row = a.idx[entry]
                query, given = _row(q, head, row, s), _row(gradient, head, row, s)
                weight, slope = _weight_and_slope(query, key, given, value, head, row, stored_at(a.order, entry), s)
                for_key = multiply_add(over_rows(slope, k.width), query, for_key)
                for_value = multiply_add(over_rows(weight, v.width), given, for_value)
                entry += 1
            _write(to_k, head, column, multiply_add(s.numbers[0], for_key, no_heads(k.data, k.width, s.group)), s)
            _write(to_v, head, column, for_value, s)
    return 0


def _heads(x: Tensor) -> Heads:
    x = x if x.stride(2) == 1 and not (x.is_neg() or is_zero_tensor(x)) else flat(x)
    return Heads(x, x.stride(0), x.stride(1), Width(x.shape[2]))


@functools.lru_cache(maxsize=16)
def _numbers(dtype: torch.dtype, scale: float) -> Tensor:
    return torch.tensor([scale, torch.finfo(dtype).min], dtype=dtype, device=CPU)


def attention(
    rows: Compressed,
    by_columns: Callable[[], Compressed],
    like: Tensor,
    widths: Sequence[int],
    scale: float,
    coins: Coins,
) -> Fused:
    (ptr, idx, _), dtype, heads = rows, like.dtype, like.shape[0]
    a, plan = Csr(len(ptr) - 1, ptr, idx), split((len(idx) + len(ptr)) * heads * (2 + sum(widths) // 8))
    group = next(
        g for g in GROUPS if g == 1 or (heads % g == 0 and g * max(widths) * dtype.itemsize <= WIDEST_STRIP_BYTES)
    )

    def scores(k: Tensor, bias: Sequence[Tensor], statistics: Tensor) -> Scores:
        limit = len(idx) - LOOKAHEAD if 2 * k.nbytes >= PREFETCH_FROM_BYTES else 0
        own_bias, own_coins = flat(bias[0]) if bias else None, coins() if coins else None
        return Scores(_numbers(dtype, scale), own_bias, own_coins, statistics, heads, Width(group), limit)

    def forward(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> tuple[Tensor, ...]:
        out, statistics = empty(dtype, heads, a.rows, widths[1]), empty(dtype, a.rows, heads * STATISTICS)
        _attend(plan, a, *map(_heads, (q, k, v)), scores(k, bias, statistics), _heads(out))
        return out, out, statistics

    def backward(wanted: Sequence[bool], gradient: Tensor, *saved: Tensor) -> list[Tensor | None]:
        q, k, v, *bias, out, statistics = saved
        # Several backward passes may share the saved statistics.
        operands, given = (*map(_heads, (q, k, v)), scores(k, bias, statistics.clone())), _heads(gradient)
        to_q, to_k, to_v = (empty(dtype, *x.shape) for x in (q, k, v))
        to_bias = [zeros(dtype, len(idx)) if wanted[3] else None for _ in bias]
        _to_queries(plan, a, *operands, _heads(out), given, _heads(to_q), *to_bias or [None])
        if not (wanted[1] or wanted[2]):
            return [to_q, None, None, *to_bias]
        columns = by_columns()
        order = columns.order if bias or coins else None
        _to_keys_and_values(
            plan, Csr(k.shape[1], columns.ptr, columns.idx, None, order), *operands, given, _heads(to_k), _heads(to_v)
        )
        return [to_q, to_k, to_v, *to_bias]

    return Fused(forward, backward)
