"""C[i] = sum over the entries (i, k) of A[i, k] * B[k], by Gustavson's method: count, scan, fill.

Scratch memory is O(columns) a thread, and rows are shared out by their multiplications.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU, index_dtype_for, require_memory, zeros
from sparsum._kernels.cpu.products.accumulators import (
    LIGHT_ROW,
    LIST_SIZE,
    add_row,
    add_rows,
    count_marked,
    list_columns,
    mark_words,
    write_listed,
    write_marked,
    write_shifted,
)
from sparsum._kernels.cpu.products.operators import Ring, compiled
from sparsum._kernels.cpu.products.repeats import NO_REPEAT, find_shifts, shift_of
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, copy_items, keep_if, prefetch, widen, zero
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Split, Width, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import NATIVE, by_native_parts, flat
from sparsum._kernels.cpu.runtime.scratch import MOST_KEPT_BYTES, Scratch, Span, Words
from sparsum._kernels.cpu.structure.rows import Csr, accumulate, whole_rows
from sparsum._kernels.semirings import OR_AND, Semiring

# The cost of one multiplication with its bookkeeping, in the launcher's steps.
PRODUCT_COST = 2
# Columns ranked at once: two AVX2 registers of int32.
RANKED = Width(16)
# Words between two threads' scratch arrays, which keep them off each other's cache lines.
PADDING = 32
# The rows of B are read in no order, so each is requested this many entries of A early.
ROWS_AHEAD = 4
# A float32 sum of more terms drifts further than a blocked GEMM's, so a product that has one is summed in float64.
LONGEST_IN_FLOAT32 = 512


class Work(NamedTuple):
    """For each row of the product: the multiplications before it, and its shift if it repeats the row above."""

    before: Pointer
    shifts: Pointer


class Packed(NamedTuple):
    """Row k of B as (word, mask) pairs of a bitmap, at [ptr[k], ends[k])."""

    ends: Pointer
    words: Pointer
    masks: Pointer


class Tables(NamedTuple):
    """Each worker's accumulators: a bitmap of `span` words a level, and a list and stamps, `stride` apart."""

    bitmaps: Pointer
    span: int
    lists: Pointer
    stride: int


@inline
def _shift_of_product(a: Csr, b_shifts: Pointer, row: int) -> int:
    shift = shift_of(a.ptr, a.idx, row)
    if shift != 1:
        return shift
    # This row reads the rows of B below those that the last one read, so all of them must have one shift.
    entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
    shift = widen(b_shifts[a.idx[entry]])
    while entry < stop and b_shifts[a.idx[entry]] == shift:
        entry += 1
    return shift if entry == stop else NO_REPEAT


@Kernel
def _count_products(task: Task, a: Csr, b_ptr: Pointer, b_shifts: Pointer, work: Work, longest: Pointer) -> int:
    """Returns the number of heavy rows, and notes each chunk's longest row of A."""
    (first, last), heavy, most = whole_rows(task, a.ptr, a.rows), 0, 0
    for row in range(first, last):
        products, entry, stop = 0, widen(a.ptr[row]), widen(a.ptr[row + 1])
        most = max(most, stop - entry)
        while entry < stop:
            products += b_ptr[a.idx[entry] + 1] - b_ptr[a.idx[entry]] + 1
            entry += 1
        work.before[row + 1] = products
        heavy += products > LIGHT_ROW
        if b_shifts is not None:
            work.shifts[row] = _shift_of_product(a, b_shifts, row)
    longest[task.chunk] = most
    return heavy


@Kernel
def _pack(task: Task, b: Csr, packed: Packed) -> int:
    first, last = whole_rows(task, b.ptr, b.rows)
    for row in range(first, last):
        at, word, mask = b.ptr[row] - 1, -1, 0
        for entry in range(b.ptr[row], b.ptr[row + 1]):
            same = int(b.idx[entry] >> 6 == word)
            word, mask = b.idx[entry] >> 6, keep_if(same, mask) | 1 << (b.idx[entry] & 63)
            at += 1 - same
            packed.words[at], packed.masks[at] = word, mask
        packed.ends[row] = at + 1
    return 0


@inline
def _own(tables: Tables, worker: int) -> tuple[Pointer, Pointer, Pointer]:
    """A worker's bitmap, list and stamps."""
    listed = advance(tables.lists, worker * tables.stride)
    return advance(tables.bitmaps, worker * 4 * tables.span), listed, advance(listed, 2 * LIST_SIZE)


@inline
def start_ahead(a: Csr, b: Csr, entry: int, final: int, lanes: Lanes) -> int:
    """Where the row of B starts that a later entry reads. That pointer was requested as early again."""
    prefetch(b.ptr, a.idx[min(entry + 2 * ROWS_AHEAD, final)], lanes)
    return widen(b.ptr[a.idx[min(entry + ROWS_AHEAD, final)]])  # type: ignore[no-any-return]


@inline
def _request_packed(packed: Packed, start: int, lanes: Lanes) -> None:
    prefetch(packed.words, start, lanes)
    prefetch(packed.masks, start, lanes)


@Kernel
def _count(
    task: Task, a: Csr, b: Csr, packed: Packed, work: Work, tables: Tables, counts: Pointer, lanes: Lanes
) -> int:
    """The number of columns in each row of the product, at counts[row + 1]."""
    bitmap, listed, seen = _own(tables, task.worker)
    (first, last), final = whole_rows(task, work.before, a.rows), a.ptr[a.rows] - 1
    for row in range(first, last):
        if row > first and work.shifts[row] != NO_REPEAT:
            counts[row + 1] = counts[row]
            continue
        count, is_light = 0, work.before[row + 1] - work.before[row] <= LIGHT_ROW
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            k = a.idx[entry]
            later = start_ahead(a, b, entry, final, lanes)
            if is_light:
                prefetch(b.idx, later, lanes)
                count = list_columns(b.ptr[k], b.ptr[k + 1], b.idx, seen, row + 1, listed, count, 0, None, None, None)
            else:
                _request_packed(packed, later, lanes)
                count = mark_words(b.ptr[k], packed.ends[k], packed.words, packed.masks, bitmap, tables.span, count)
        counts[row + 1] = count if is_light else count_marked(bitmap, tables.span, count)
    return 0


@Kernel
def _fill(
    task: Task,
    a: Csr,
    b: Csr,
    packed: Packed,
    work: Work,
    tables: Tables,
    counts: Pointer,
    out: Csr,
    sums: Pointer,
    spare: Pointer,
    lanes: Lanes,
    ring: Ring,
) -> int:
    """Write a chunk's rows one after another, from its first's pointer in `out`, and count them."""
    bitmap, listed, seen = _own(tables, task.worker)
    sums, spare = advance(sums, task.worker * tables.stride), advance(spare, task.worker * tables.stride)
    (first, last), final = whole_rows(task, work.before, a.rows), a.ptr[a.rows] - 1
    count, idx, values = 0, advance(out.idx, out.ptr[first]), advance(out.values, out.ptr[first])
    for row in range(first, last):
        entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
        if row > first and work.shifts[row] != NO_REPEAT:
            add_rows(entry, stop, a.idx, a.values, b.ptr, b.idx, b.values, sums, ring)
            write_shifted(count, work.shifts[row], sums, idx, values, ring)
        else:
            count, is_light = 0, work.before[row + 1] - work.before[row] <= LIGHT_ROW
            while entry < stop:
                k, later = a.idx[entry], start_ahead(a, b, entry, final, lanes)
                prefetch(b.idx, later, lanes)
                prefetch(b.values, later, lanes)
                start, end, scale = b.ptr[k], b.ptr[k + 1], a.values[entry]
                if is_light:  # Its stamps differ from those of the count, so the table is never cleared.
                    count = list_columns(start, end, b.idx, seen, -row - 1, listed, count, scale, b.values, sums, ring)
                else:
                    _request_packed(packed, later, lanes)
                    count = mark_words(start, packed.ends[k], packed.words, packed.masks, bitmap, tables.span, count)
                    add_row(scale, start, end, b.idx, b.values, sums, ring)
                entry += 1
            if is_light:
                write_listed(listed, count, sums, idx, values, lanes, ring)
            else:
                count = write_marked(bitmap, tables.span, count, spare, sums, idx, values, ring)
        counts[row + 1], idx, values = count, advance(idx, count), advance(values, count)
    return 0


@Kernel
def close_gaps(task: Task, before: Pointer, spread: Csr, starts: Pointer, out: Csr) -> int:
    first, last = whole_rows(task, before, spread.rows)
    start, count = starts[first], starts[last] - starts[first]
    copy_items(advance(out.idx, start), advance(spread.idx, spread.ptr[first]), count)
    copy_items(advance(out.values, start), advance(spread.values, spread.ptr[first]), count)
    for row in range(first, last + (task.chunk == task.chunks - 1)):
        out.ptr[row] = starts[row]
    return 0


@Kernel
def _refill(task: Task, a: Csr, b: Csr, before: Pointer, out: Csr, sums: Pointer, stride: int) -> int:
    sums = advance(sums, task.worker * stride)
    first, last = whole_rows(task, before, a.rows)
    for row in range(first, last):
        add_rows(a.ptr[row], a.ptr[row + 1], a.idx, a.values, b.ptr, b.idx, b.values, sums, None)
        for at in range(out.ptr[row], out.ptr[row + 1]):
            out.values[at], sums[out.idx[at]] = sums[out.idx[at]], zero(sums)
    return 0


class _Shares(NamedTuple):
    plan: Split
    work: Work
    products: int
    has_heavy_row: bool
    longest_row: int


def share_out(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_shifts: Span | None, room: Scratch) -> _Shares:
    rows = a_ptr.numel() - 1
    work, plan = Work(room.empty(torch.int64, rows + 1), room.empty(torch.int8, rows)), split(a_idx.numel() + rows)
    heavy = _count_products(plan, Csr(rows, a_ptr, a_idx), b_ptr, b_shifts, work, longest := Words([0] * plan.chunks))
    total = accumulate(SERIAL, work.before, rows)
    return _Shares(split(total * PRODUCT_COST + rows), work, total, heavy > 0, max(longest.numbers))


def summed_in(dtype: torch.dtype, shares: _Shares, ring: Semiring | None = None) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 and not ring and shares.longest_row > LONGEST_IN_FLOAT32 else dtype


def empty_sums(room: Scratch, dtype: torch.dtype, size: int, ring: Semiring | None) -> Span:
    sums = room.zeros(dtype, size)
    if ring and dtype != torch.bool:
        sums.as_tensor(size).fill_(ring.identity)
    return sums


def spgemm(
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
    ring: Semiring | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = a_values.dtype
    if dtype not in NATIVE and not ring:
        ptr, idx, _ = spgemm(
            a_ptr, a_idx, zeros(NATIVE[0], len(a_idx)), b_ptr, b_idx, zeros(NATIVE[0], len(b_idx)), columns, None
        )
        return ptr, idx, spgemm_values(ptr, idx, a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns)
    room, rows = Scratch(), a_ptr.numel() - 1
    a, b = Csr(rows, a_ptr, a_idx, flat(a_values)), Csr(b_ptr.numel() - 1, b_ptr, b_idx, flat(b_values))
    plan, work, most, is_heavy, _ = shares = share_out(a_ptr, a_idx, b_ptr, find_shifts(b_ptr, b_idx, room), room)
    inner, pairs, span = (b.rows, b_idx.numel(), columns // 64 + PADDING) if is_heavy else (0, 0, 0)
    packed = Packed(room.empty(b_ptr.dtype, inner), room.empty(b_idx.dtype, pairs), room.empty(torch.int64, pairs))
    if is_heavy:
        _pack(split(pairs + inner), Csr(inner, b_ptr, b_idx), packed)
    size, narrow = plan.workers * (stride := 2 * LIST_SIZE + columns + PADDING), index_dtype_for(rows, columns)
    tables = Tables(room.zeros(torch.int64, plan.workers * 4 * span), span, room.zeros(narrow, size), stride)
    counts, sums, spare = (
        room.empty(torch.int64, rows + 1),
        empty_sums(room, summed_in(dtype, shares, ring), size, ring),
        room.empty(narrow, size * is_heavy),
    )
    if is_small := most * (8 + dtype.itemsize) <= MOST_KEPT_BYTES:
        # Where scratch memory holds one entry for every multiplication, the rows need not be counted first.
        spread = Csr(
            rows, work.before, room.empty(index_dtype_for(most, rows + 1, columns), most), room.empty(dtype, most)
        )
        _fill(plan, a, b, packed, work, tables, counts, spread, sums, spare, RANKED, compiled(ring))
    else:
        _count(plan, a, b, packed, work, tables, counts, RANKED)
    entries = accumulate(SERIAL, counts, rows)
    index_dtype = index_dtype_for(entries, rows + 1, columns)
    require_memory(entries * (index_dtype.itemsize + dtype.itemsize), CPU, f"a product with {entries:,} entries")
    out = Csr(rows, empty(index_dtype, rows + 1), empty(index_dtype, entries), empty(dtype, entries))
    if is_small:
        close_gaps(plan, work.before, spread, counts, out)
    else:
        out.ptr.copy_(counts.as_tensor(rows + 1))
        # The counts are int64 as `spread`'s pointers are, so both routes take one variant.
        _fill(
            plan,
            a,
            b,
            packed,
            work,
            tables,
            room.empty(torch.int64, rows + 1),
            out._replace(ptr=counts),
            sums,
            spare,
            RANKED,
            compiled(ring),
        )
    return out.ptr, out.idx, out.values


def spgemm_values(
    ptr: Tensor,
    idx: Tensor,
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
) -> Tensor:
    if a_values.dtype == torch.bool:
        return spgemm(a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns, OR_AND)[2]
    shares, rows, stride = share_out(a_ptr, a_idx, b_ptr, None, Scratch()), len(a_ptr) - 1, columns + PADDING

    def product(a_values: Tensor, b_values: Tensor) -> Tensor:
        a, b = Csr(rows, a_ptr, a_idx, flat(a_values)), Csr(len(b_ptr) - 1, b_ptr, b_idx, flat(b_values))
        sums, values = (
            zeros(summed_in(a_values.dtype, shares), shares.plan.workers, stride),
            empty(a_values.dtype, len(idx)),
        )
        _refill(shares.plan, a, b, shares.work.before, Csr(rows, ptr, idx, values), sums, stride)
        return values

    return by_native_parts(product, a_values, b_values)
