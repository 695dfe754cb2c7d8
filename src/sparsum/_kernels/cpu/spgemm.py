"""C[i] = sum over the entries (i, k) of A[i, k] * B[k], by Gustavson's method: count, scan, fill.

A row's columns are collected in a bitmap, 64 at a time, from a copy of B packed the same way. Reading the bitmap
gives them in order, so nothing is sorted. Two summary levels above it let the reader skip its empty stretches.
Scratch memory is O(columns) a thread, and rows are shared out by their multiplications.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty, index_dtype_for, require_memory, zeros
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import Pointer, advance, count_bits, keep_if, lowest_bit, zero
from sparsum._kernels.cpu.launch import SERIAL, Kernel, Split, share, split
from sparsum._kernels.cpu.operands import NATIVE, by_native_parts, flat
from sparsum._kernels.cpu.rows import ROW_COST, accumulate, last_at_most

# The cost of one multiplication with its bookkeeping, in the launcher's steps.
PRODUCT_COST = 2
# Words between two threads' scratch arrays, which keep them off each other's cache lines.
PADDING = 32


@inline
def _rows_of(task: Task, work: Pointer, rows: int) -> tuple[int, int]:
    start, stop = share(task, work[rows] + rows * ROW_COST)
    return last_at_most(work, rows, ROW_COST, start), last_at_most(work, rows, ROW_COST, stop)


@Kernel
def _count_products(task: Task, a_ptr: Pointer, rows: int, a_idx: Pointer, b_ptr: Pointer, work: Pointer) -> int:
    first, last = _rows_of(task, a_ptr, rows)
    for row in range(first, last):
        products, entry = 0, a_ptr[row] + 0
        while entry < a_ptr[row + 1]:
            products += b_ptr[a_idx[entry] + 1] - b_ptr[a_idx[entry]] + 1
            entry += 1
        work[row + 1] = products
    return 0


@Kernel
def _pack(task: Task, ptr: Pointer, rows: int, idx: Pointer, ends: Pointer, words: Pointer, masks: Pointer) -> int:
    """Row k's columns as (word, mask) pairs, at [ptr[k], ends[k])."""
    first, last = _rows_of(task, ptr, rows)
    for row in range(first, last):
        at, word, mask = ptr[row] - 1, -1, 0
        for entry in range(ptr[row], ptr[row + 1]):
            same = int(idx[entry] >> 6 == word)
            word, mask = idx[entry] >> 6, keep_if(same, mask) | 1 << (idx[entry] & 63)
            at += 1 - same
            words[at], masks[at] = word, mask
        ends[row] = at + 1
    return 0


@inline
def _mark(start: int, stop: int, words: Pointer, masks: Pointer, bitmap: Pointer, touched: Pointer, count: int) -> int:
    """Set one packed row's bits, and list the words that were empty until now."""
    while start < stop:
        word = words[start]
        before = bitmap[word]
        bitmap[word], touched[count] = before | masks[start], word
        start, count = start + 1, count + (before == 0)
    return count


@inline
def _add_row(scale: float, start: int, stop: int, idx: Pointer, values: Pointer, sums: Pointer) -> None:
    while start < stop:
        sums[idx[start]] += scale * values[start]
        start += 1


@Kernel
def _count_columns(
    task: Task,
    work: Pointer,
    rows: int,
    a_ptr: Pointer,
    a_idx: Pointer,
    b_ptr: Pointer,
    b_ends: Pointer,
    words: Pointer,
    masks: Pointer,
    scratch: Pointer,
    span: int,
    counts: Pointer,
) -> int:
    bitmap = advance(scratch, task.worker * 4 * span)
    touched = advance(bitmap, span)
    first, last = _rows_of(task, work, rows)
    for row in range(first, last):
        count = 0
        for entry in range(a_ptr[row], a_ptr[row + 1]):
            k = a_idx[entry]
            count = _mark(b_ptr[k] + 0, b_ends[k] + 0, words, masks, bitmap, touched, count)
        columns = 0
        while count:
            count -= 1
            columns += count_bits(bitmap[touched[count]])
            bitmap[touched[count]] = 0
        counts[row + 1] = columns
    return 0


@Kernel
def _fill(
    task: Task,
    work: Pointer,
    rows: int,
    a_ptr: Pointer,
    a_idx: Pointer,
    b_ptr: Pointer,
    b_ends: Pointer,
    words: Pointer,
    masks: Pointer,
    scratch: Pointer,
    span: int,
    a_values: Pointer,
    b_idx: Pointer,
    b_values: Pointer,
    sums: Pointer,
    stride: int,
    ptr: Pointer,
    idx: Pointer,
    values: Pointer,
) -> int:
    bitmap, sums = advance(scratch, task.worker * 4 * span), advance(sums, task.worker * stride)
    touched, summary, top = advance(bitmap, span), advance(bitmap, 2 * span), advance(bitmap, 3 * span)
    first, last = _rows_of(task, work, rows)
    for row in range(first, last):
        count = 0
        for entry in range(a_ptr[row], a_ptr[row + 1]):
            k = a_idx[entry]
            count = _mark(b_ptr[k] + 0, b_ends[k] + 0, words, masks, bitmap, touched, count)
            _add_row(a_values[entry], b_ptr[k] + 0, b_ptr[k + 1] + 0, b_idx, b_values, sums)
        block = span
        while count:
            count -= 1
            word = touched[count]
            summary[word >> 6] |= 1 << (word & 63)
            top[word >> 12] |= 1 << ((word >> 6) & 63)
            block = min(block, word >> 12)
        at, end = ptr[row] + 0, ptr[row + 1]
        while at < end:
            groups, top[block] = top[block], 0
            while groups:
                group, groups = (block << 6) + lowest_bit(groups), groups & (groups - 1)
                present, summary[group] = summary[group], 0
                while present:
                    word, present = (group << 6) + lowest_bit(present), present & (present - 1)
                    bits, bitmap[word] = bitmap[word], 0
                    while bits:
                        column, bits = (word << 6) + lowest_bit(bits), bits & (bits - 1)
                        idx[at], values[at], sums[column] = column, sums[column], zero(sums)
                        at += 1
            block += 1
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
    first, last = _rows_of(task, work, rows)
    for row in range(first, last):
        for entry in range(a_ptr[row], a_ptr[row + 1]):
            k = a_idx[entry]
            _add_row(a_values[entry], b_ptr[k] + 0, b_ptr[k + 1] + 0, b_idx, b_values, sums)
        for at in range(ptr[row], ptr[row + 1]):
            values[at], sums[idx[at]] = sums[idx[at]], zero(sums)
    return 0


def _share_out(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor) -> tuple[Split, Tensor, int]:
    """The split, the multiplications before each row, and the number of rows."""
    rows = len(a_ptr) - 1
    work = empty(torch.int64, rows + 1)
    work[0] = 0
    _count_products(split(len(a_idx) + rows), a_ptr, rows, a_idx, b_ptr, work)
    return split(accumulate(SERIAL, work, rows + 1) * PRODUCT_COST + rows), work, rows


def spgemm(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = a_values.dtype
    if dtype not in NATIVE:
        ptr, idx, _ = spgemm(
            a_ptr, a_idx, zeros(NATIVE[0], len(a_idx)), b_ptr, b_idx, zeros(NATIVE[0], len(b_idx)), columns
        )
        return ptr, idx, spgemm_values(ptr, idx, a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns)
    plan, work, rows = _share_out(a_ptr, a_idx, b_ptr)
    inner, b_entries = len(b_ptr) - 1, len(b_idx)
    b_ends, words, masks = empty(b_ptr.dtype, inner), empty(b_idx.dtype, b_entries), empty(torch.int64, b_entries)
    _pack(split(b_entries + inner), b_ptr, inner, b_idx, b_ends, words, masks)
    span = columns // 64 + PADDING
    symbolic = (work, rows, a_ptr, a_idx, b_ptr, b_ends, words, masks, zeros(torch.int64, plan.workers, 4, span), span)
    counts = empty(torch.int64, rows + 1)
    counts[0] = 0
    _count_columns(plan, *symbolic, counts)
    entries = accumulate(SERIAL, counts, rows + 1)
    index_dtype = index_dtype_for(entries, rows + 1, columns)
    require_memory(
        entries * (index_dtype.itemsize + dtype.itemsize), counts.device, f"a product with {entries:,} entries"
    )
    ptr, idx, values = counts.to(index_dtype), empty(index_dtype, entries), empty(dtype, entries)
    sums = zeros(dtype, plan.workers, columns + PADDING)
    _fill(plan, *symbolic, flat(a_values), b_idx, flat(b_values), sums, columns + PADDING, ptr, idx, values)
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
    plan, work, rows = _share_out(a_ptr, a_idx, b_ptr)

    def product(a_values: Tensor, b_values: Tensor) -> Tensor:
        sums, values = zeros(a_values.dtype, plan.workers, columns + PADDING), empty(a_values.dtype, len(idx))
        operands = (a_ptr, a_idx, flat(a_values), b_ptr, b_idx, flat(b_values))
        _refill(plan, work, rows, *operands, sums, columns + PADDING, ptr, idx, values)
        return values

    return by_native_parts(product, a_values, b_values)
