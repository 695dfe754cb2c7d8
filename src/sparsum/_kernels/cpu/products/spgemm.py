"""C[i] = sum over the entries (i, k) of A[i, k] * B[k], by Gustavson's method: count, scan, fill.

Scratch memory is O(columns) a thread, and rows are shared out by their multiplications.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU, empty, index_dtype_for, require_memory, zeros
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
from sparsum._kernels.cpu.products.repeats import NO_REPEAT, find_shifts, shift_of
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, copy_items, keep_if, prefetch, zero
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Split, Width, split
from sparsum._kernels.cpu.runtime.operands import NATIVE, by_native_parts, flat
from sparsum._kernels.cpu.runtime.scratch import MOST_KEPT_BYTES, Scratch, Span
from sparsum._kernels.cpu.structure.rows import accumulate, whole_rows

# The cost of one multiplication with its bookkeeping, in the launcher's steps.
PRODUCT_COST = 2
# Columns ranked at once: two AVX2 registers of int32.
RANKED = Width(16)
# Words between two threads' scratch arrays, which keep them off each other's cache lines.
PADDING = 32
# The rows of B are read in no order, so each is requested this many entries of A early.
ROWS_AHEAD = 4
# A float32 sum of more terms than this drifts further than a blocked GEMM's, so such rows are summed again in float64.
LONGEST_IN_FLOAT32 = 512


@Kernel
def _count_products(
    task: Task,
    a_ptr: Pointer,
    rows: int,
    a_idx: Pointer,
    b_ptr: Pointer,
    work: Pointer,
    b_shifts: Pointer,
    shifts: Pointer,
) -> int:
    """Returns the number of heavy rows. With `shifts`, also finds the product's rows that repeat the row above."""
    (first, last), heavy = whole_rows(task, a_ptr, rows), 0
    for row in range(first, last):
        products, entry = 0, a_ptr[row] + 0
        while entry < a_ptr[row + 1]:
            products += b_ptr[a_idx[entry] + 1] - b_ptr[a_idx[entry]] + 1
            entry += 1
        work[row + 1] = products
        heavy += products > LIGHT_ROW
        if shifts is not None:
            shift = shift_of(a_ptr, a_idx, row)
            if shift == 1:  # Each row of B gives way to the next, so all of those must repeat alike.
                shift = b_shifts[a_idx[entry - 1]] + 0
                while entry > a_ptr[row] and b_shifts[a_idx[entry - 1]] == shift:
                    entry -= 1
                shift = shift if entry == a_ptr[row] else NO_REPEAT
            shifts[row] = shift
    return heavy


@Kernel
def _pack(task: Task, ptr: Pointer, rows: int, idx: Pointer, ends: Pointer, words: Pointer, masks: Pointer) -> int:
    """Row k's columns as (word, mask) pairs, at [ptr[k], ends[k])."""
    first, last = whole_rows(task, ptr, rows)
    for row in range(first, last):
        at, word, mask = ptr[row] - 1, -1, 0
        for entry in range(ptr[row], ptr[row + 1]):
            same = int(idx[entry] >> 6 == word)
            word, mask = idx[entry] >> 6, keep_if(same, mask) | 1 << (idx[entry] & 63)
            at += 1 - same
            words[at], masks[at] = word, mask
        ends[row] = at + 1
    return 0


@Kernel
def _multiply(
    task: Task,
    work: Pointer,
    shifts: Pointer,
    rows: int,
    a_ptr: Pointer,
    a_idx: Pointer,
    b_ptr: Pointer,
    b_idx: Pointer,
    b_ends: Pointer,
    words: Pointer,
    masks: Pointer,
    bitmap: Pointer,
    span: int,
    seen: Pointer,
    stride: int,
    counts: Pointer,
    starts: Pointer,
    idx: Pointer,
    values: Pointer,
    a_values: Pointer,
    b_values: Pointer,
    sums: Pointer,
    spare: Pointer,
    lanes: Lanes,
) -> int:
    """Count each row's columns. With `sums`, also write a chunk's rows one after another, from its first's start."""
    bitmap, listed = advance(bitmap, task.worker * 4 * span), advance(seen, task.worker * stride)
    seen = advance(listed, 2 * LIST_SIZE)
    (first, last), final = whole_rows(task, work, rows), a_ptr[rows] - 1
    if sums is not None:
        own_sums, at = advance(sums, task.worker * stride), starts[first] + 0
        own_spare = advance(spare, task.worker * stride)
    for row in range(first, last):
        count, entry, stop = 0, a_ptr[row] + 0, a_ptr[row + 1] + 0
        if row > first and shifts[row] != NO_REPEAT:
            counts[row + 1] = count = counts[row]
            if sums is not None:
                add_rows(entry, stop, a_idx, a_values, b_ptr, b_idx, b_values, own_sums)
                write_shifted(count, shifts[row], own_sums, advance(idx, at), advance(values, at))
                at += count
            continue
        is_light = work[row + 1] - work[row] <= LIGHT_ROW
        while entry < stop:
            k, later = a_idx[entry], b_ptr[a_idx[min(entry + ROWS_AHEAD, final)]]
            prefetch(b_idx, later, lanes)
            if sums is not None:
                prefetch(b_values, later, lanes)
            start, end = b_ptr[k] + 0, b_ptr[k + 1] + 0
            if not is_light:
                count = mark_words(start, b_ends[k] + 0, words, masks, bitmap, span, count)
                if sums is not None:
                    add_row(a_values[entry], start, end, b_idx, b_values, own_sums)
            elif sums is None:
                count = list_columns(start, end, b_idx, seen, row + 1, listed, count, 0, None, None)
            else:
                # This pass stamps differently, so the table is never cleared.
                count = list_columns(
                    start, end, b_idx, seen, -row - 1, listed, count, a_values[entry], b_values, own_sums
                )
            entry += 1
        if sums is None:
            count = count if is_light else count_marked(bitmap, span, count)
        else:
            if is_light:
                write_listed(listed, count, own_sums, advance(idx, at), advance(values, at), lanes)
            else:
                count = write_marked(bitmap, span, count, own_spare, own_sums, advance(idx, at), advance(values, at))
            at += count
        counts[row + 1] = count
    return 0


@Kernel
def _close_gaps(
    task: Task,
    work: Pointer,
    rows: int,
    starts: Pointer,
    idx: Pointer,
    values: Pointer,
    ptr: Pointer,
    out_idx: Pointer,
    out: Pointer,
) -> int:
    first, last = whole_rows(task, work, rows)
    start, count = starts[first], starts[last] - starts[first]
    copy_items(advance(out_idx, start), advance(idx, work[first]), count)
    copy_items(advance(out, start), advance(values, work[first]), count)
    for row in range(first, last + (task.chunk == task.chunks - 1)):
        ptr[row] = starts[row]
    return 0


@Kernel
def _refill(
    task: Task,
    work: Pointer,
    rows: int,
    a_ptr: Pointer,
    a_idx: Pointer,
    a_values: Pointer,
    b_ptr: Pointer,
    b_idx: Pointer,
    b_values: Pointer,
    sums: Pointer,
    stride: int,
    ptr: Pointer,
    idx: Pointer,
    values: Pointer,
    shortest: int,
) -> int:
    """Write the values of the rows in which A has at least `shortest` entries."""
    sums = advance(sums, task.worker * stride)
    first, last = whole_rows(task, work, rows)
    for row in range(first, last):
        if a_ptr[row + 1] - a_ptr[row] < shortest:
            continue
        add_rows(a_ptr[row] + 0, a_ptr[row + 1] + 0, a_idx, a_values, b_ptr, b_idx, b_values, sums)
        for at in range(ptr[row], ptr[row + 1]):
            values[at], sums[idx[at]] = sums[idx[at]], zero(sums)
    return 0


def _share_out(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, room: Scratch, *shifts: Span | None
) -> tuple[Split, Span, int, bool]:
    """The split, the multiplications before each row and in all, and whether any row is heavy."""
    work = room.empty(torch.int64, (rows := a_ptr.numel() - 1) + 1)
    heavy = _count_products(split(a_idx.numel() + rows), a_ptr, rows, a_idx, b_ptr, work, *shifts)
    total = accumulate(SERIAL, work, rows)
    return split(total * PRODUCT_COST + rows), work, total, heavy > 0


def _resum_long_rows(
    plan: Split, work: Span, operands: tuple[Tensor, ...], columns: int, ptr: Tensor, idx: Tensor, values: Tensor
) -> None:
    a_ptr, a_idx = operands[:2]
    if values.dtype == torch.float32 and len(a_idx) > LONGEST_IN_FLOAT32 and a_ptr.diff().max() > LONGEST_IN_FLOAT32:
        sums = zeros(torch.float64, plan.workers, stride := columns + PADDING)
        _refill(plan, work, len(ptr) - 1, *operands, sums, stride, ptr, idx, values, LONGEST_IN_FLOAT32 + 1)


def spgemm(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = a_values.dtype
    if dtype not in NATIVE:
        ptr, idx, _ = spgemm(
            a_ptr, a_idx, zeros(NATIVE[0], len(a_idx)), b_ptr, b_idx, zeros(NATIVE[0], len(b_idx)), columns
        )
        return ptr, idx, spgemm_values(ptr, idx, a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns)
    room, rows = Scratch(), a_ptr.numel() - 1
    shifts = room.empty(torch.int8, rows)
    plan, work, most, any_heavy = _share_out(a_ptr, a_idx, b_ptr, room, find_shifts(b_ptr, b_idx, room), shifts)
    inner, packed, span = (b_ptr.numel() - 1, b_idx.numel(), columns // 64 + PADDING) if any_heavy else (0, 0, 0)
    packed_b = room.empty(b_ptr.dtype, inner), room.empty(b_idx.dtype, packed), room.empty(torch.int64, packed)
    if any_heavy:
        _pack(split(packed + inner), b_ptr, inner, b_idx, *packed_b)
    tables = plan.workers * (stride := 2 * LIST_SIZE + columns + PADDING)
    bitmap, seen = room.zeros(torch.int64, plan.workers * 4 * span), room.zeros(index_dtype_for(rows, columns), tables)
    counts = room.empty(torch.int64, rows + 1)
    symbolic = (work, shifts, rows, a_ptr, a_idx, b_ptr, b_idx, *packed_b, bitmap, span, seen, stride, counts)
    numeric = (
        flat(a_values),
        flat(b_values),
        room.zeros(dtype, tables),
        room.empty(seen.dtype, tables * any_heavy),
        RANKED,
    )
    if is_small := most * (8 + dtype.itemsize) <= MOST_KEPT_BYTES:
        # Where scratch memory holds one entry for every multiplication, the rows need not be counted first.
        spread_out = room.empty(index_dtype_for(most, rows + 1, columns), most), room.empty(dtype, most)
        _multiply(plan, *symbolic, work, *spread_out, *numeric)
    else:
        _multiply(plan, *symbolic, *[None] * 7, RANKED)
    entries = accumulate(SERIAL, counts, rows)
    index_dtype = index_dtype_for(entries, rows + 1, columns)
    require_memory(entries * (index_dtype.itemsize + dtype.itemsize), CPU, f"a product with {entries:,} entries")
    ptr, idx, values = empty(index_dtype, rows + 1), empty(index_dtype, entries), empty(dtype, entries)
    if is_small:
        _close_gaps(plan, work, rows, counts, *spread_out, ptr, idx, values)
    else:
        ptr.copy_(counts.as_tensor(rows + 1))
        _multiply(plan, *symbolic, ptr, idx, values, *numeric)
    if any_heavy:
        _resum_long_rows(plan, work, (a_ptr, a_idx, numeric[0], b_ptr, b_idx, numeric[1]), columns, ptr, idx, values)
    return ptr, idx, values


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
    (plan, work, *_), rows = _share_out(a_ptr, a_idx, b_ptr, Scratch(), None, None), len(a_ptr) - 1

    def product(a_values: Tensor, b_values: Tensor) -> Tensor:
        sums, values = zeros(a_values.dtype, plan.workers, columns + PADDING), empty(a_values.dtype, len(idx))
        operands = (a_ptr, a_idx, flat(a_values), b_ptr, b_idx, flat(b_values))
        _refill(plan, work, rows, *operands, sums, columns + PADDING, ptr, idx, values, 0)
        _resum_long_rows(plan, work, operands, columns, ptr, idx, values)
        return values

    return by_native_parts(product, a_values, b_values)
