"""C[i] = sum over the entries (i, k) of A[i, k] * B[k], by Gustavson's method: count, scan, fill.

Scratch memory is O(columns) a thread, and rows are shared out by their multiplications.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import copy, empty, index_dtype_for, require_memory, zeros
from sparsum._kernels.cpu.accumulators import (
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
from sparsum._kernels.cpu.compiler import Task
from sparsum._kernels.cpu.intrinsics import Lanes, Pointer, advance, copy_items, keep_if, zero
from sparsum._kernels.cpu.launch import SERIAL, Kernel, Split, Width, split
from sparsum._kernels.cpu.operands import NATIVE, by_native_parts, flat
from sparsum._kernels.cpu.repeats import NO_REPEAT, find_shifts, shift_of
from sparsum._kernels.cpu.rows import accumulate, whole_rows
from sparsum._kernels.cpu.scratch import MOST_KEPT_BYTES, scratch

# The cost of one multiplication with its bookkeeping, in the launcher's steps.
PRODUCT_COST = 2
# Columns ranked at once: two AVX2 registers of int32.
RANKED = Width(16)
# Words between two threads' scratch arrays, which keep them off each other's cache lines.
PADDING = 32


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
    first, last = whole_rows(task, work, rows)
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
            k = a_idx[entry]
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
def _close_gaps(task: Task, work: Pointer, rows: int, ptr: Pointer, source: Pointer, out: Pointer) -> int:
    first, last = whole_rows(task, work, rows)
    copy_items(advance(out, ptr[first]), advance(source, work[first]), ptr[last] - ptr[first])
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
) -> int:
    sums = advance(sums, task.worker * stride)
    first, last = whole_rows(task, work, rows)
    for row in range(first, last):
        add_rows(a_ptr[row] + 0, a_ptr[row + 1] + 0, a_idx, a_values, b_ptr, b_idx, b_values, sums)
        for at in range(ptr[row], ptr[row + 1]):
            values[at], sums[idx[at]] = sums[idx[at]], zero(sums)
    return 0


def _share_out(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, *shifts: Tensor | None) -> tuple[Split, Tensor, bool]:
    """The split, the multiplications before each row, and whether any row is heavy."""
    rows = len(a_ptr) - 1
    work = empty(torch.int64, rows + 1)
    work[0] = 0
    heavy = _count_products(split(len(a_idx) + rows), a_ptr, rows, a_idx, b_ptr, work, *shifts)
    return split(accumulate(SERIAL, work, rows + 1) * PRODUCT_COST + rows), work, heavy > 0


def spgemm(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = a_values.dtype
    if dtype not in NATIVE:
        ptr, idx, _ = spgemm(
            a_ptr, a_idx, zeros(NATIVE[0], len(a_idx)), b_ptr, b_idx, zeros(NATIVE[0], len(b_idx)), columns
        )
        return ptr, idx, spgemm_values(ptr, idx, a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns)
    shifts = empty(torch.int8, rows := len(a_ptr) - 1)
    plan, work, any_heavy = _share_out(a_ptr, a_idx, b_ptr, find_shifts(b_ptr, b_idx), shifts)
    inner, packed, span = (len(b_ptr) - 1, len(b_idx), columns // 64 + PADDING) if any_heavy else (0, 0, 0)
    b_ends, words, masks = empty(b_ptr.dtype, inner), empty(b_idx.dtype, packed), empty(torch.int64, packed)
    _pack(split(packed + inner), b_ptr, inner, b_idx, b_ends, words, masks)
    stride = 2 * LIST_SIZE + columns + PADDING
    bitmap, seen = (
        zeros(torch.int64, plan.workers, 4, span),
        zeros(index_dtype_for(rows, columns), plan.workers, stride),
    )
    symbolic = (work, shifts, rows, a_ptr, a_idx, b_ptr, b_idx, b_ends, words, masks, bitmap, span, seen, stride)
    numeric = (
        flat(a_values),
        flat(b_values),
        zeros(dtype, plan.workers, stride),
        empty(seen.dtype, *seen.shape),
        RANKED,
    )
    counts = empty(torch.int64, rows + 1)
    counts[0] = 0
    most = int(work[-1])
    if is_small := most * (8 + dtype.itemsize) <= MOST_KEPT_BYTES:
        # Where scratch memory holds one entry for every multiplication, the rows need not be counted first.
        spread_out = scratch(most, index_dtype_for(most, rows + 1, columns), dtype)
        _multiply(plan, *symbolic, counts, work, *spread_out, *numeric)
    else:
        _multiply(plan, *symbolic, counts, *[None] * 7, RANKED)
    entries = accumulate(SERIAL, counts, rows + 1)
    index_dtype = index_dtype_for(entries, rows + 1, columns)
    require_memory(
        entries * (index_dtype.itemsize + dtype.itemsize), counts.device, f"a product with {entries:,} entries"
    )
    ptr, idx, values = copy(counts, index_dtype), empty(index_dtype, entries), empty(dtype, entries)
    if is_small:
        for source, out in zip(spread_out, (idx, values), strict=True):
            _close_gaps(plan, work, rows, ptr, source, out)
    else:
        _multiply(plan, *symbolic, counts, ptr, idx, values, *numeric)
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
    (plan, work, _), rows = _share_out(a_ptr, a_idx, b_ptr, None, None), len(a_ptr) - 1

    def product(a_values: Tensor, b_values: Tensor) -> Tensor:
        sums, values = zeros(a_values.dtype, plan.workers, columns + PADDING), empty(a_values.dtype, len(idx))
        operands = (a_ptr, a_idx, flat(a_values), b_ptr, b_idx, flat(b_values))
        _refill(plan, work, rows, *operands, sums, columns + PADDING, ptr, idx, values)
        return values

    return by_native_parts(product, a_values, b_values)
