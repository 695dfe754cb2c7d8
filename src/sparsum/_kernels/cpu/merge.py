"""The union or intersection of two patterns, in O(entries + rows).

The first pass compares columns and notes in one byte where each entry comes from. The second only follows
those notes. Neither branches on the data, and chunks may end inside a row.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty, zeros
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import Pointer, advance, choose, keep_if, quotient
from sparsum._kernels.cpu.launch import Kernel, Split, split
from sparsum._kernels.cpu.operands import flat
from sparsum._kernels.cpu.rows import first_at_least

IN_A, IN_B, IN_BOTH = 1, 2, 3
# What the first pass records for each chunk: where it starts, and what it found.
ROW, A_ENTRY, B_ENTRY, NOTES, KEPT, FIELDS = range(6)
# The cost of merging one entry, in the launcher's steps.
ENTRY_COST = 2


@inline
def _cut(
    a_ptr: Pointer, a_idx: Pointer, b_ptr: Pointer, b_idx: Pointer, rows: int, chunk: int, chunks: int
) -> tuple[int, int, int]:
    """The row, and the entries of a and b, where a chunk starts. Equal columns are never parted."""
    target = quotient((a_ptr[rows] + b_ptr[rows] + rows) * chunk, chunks)
    row, high = 0, rows
    while row < high:
        middle = (row + high + 1) >> 1
        if a_ptr[middle] + b_ptr[middle] + middle <= target:
            row = middle
        else:
            high = middle - 1
    a, b = a_ptr[row] + 0, b_ptr[row] + 0
    inside = target - row - a - b
    if inside == 0:
        return row, a, b
    # Cut at a column of the longer side, in proportion.
    a_size, b_size = a_ptr[row + 1] - a, b_ptr[row + 1] - b
    longer = max(a_size, b_size)
    step = min(int(inside / (a_size + b_size) * longer), longer - 1)
    column = a_idx[a + step] if a_size >= b_size else b_idx[b + step]
    return row, first_at_least(a_idx, a, a + a_size, column), first_at_least(b_idx, b, b + b_size, column)


@Kernel
def _compare(
    task: Task,
    a_ptr: Pointer,
    a_idx: Pointer,
    b_ptr: Pointer,
    b_idx: Pointer,
    rows: int,
    intersect: int,
    notes: Pointer,
    ptr: Pointer,
    found: Pointer,
) -> int:
    """Leaves in `ptr` counts that start from the chunk's own first entry."""
    first, a, b = _cut(a_ptr, a_idx, b_ptr, b_idx, rows, task.chunk, task.chunks)
    last, a_end, b_end = _cut(a_ptr, a_idx, b_ptr, b_idx, rows, task.chunk + 1, task.chunks)
    record = advance(found, task.chunk * FIELDS)
    record[ROW], record[A_ENTRY], record[B_ENTRY] = first, a, b
    notes, count, before = advance(notes, a + b), 0, a + b
    for row in range(first, min(last + 1, rows)):
        a_stop, b_stop = min(a_ptr[row + 1], a_end), min(b_ptr[row + 1], b_end)
        while a < a_stop and b < b_stop:
            in_a, in_b = int(a_idx[a] <= b_idx[b]), int(b_idx[b] <= a_idx[a])
            notes[count] = in_a * IN_A + in_b * IN_B
            a, b, count = a + in_a, b + in_b, count + 1
        rest, side = a_stop - a + b_stop - b, IN_A if a < a_stop else IN_B
        for i in range(rest):
            notes[count + i] = side
        a, b, count = a_stop, b_stop, count + rest
        if row < last:
            ptr[row + 1] = a + b - before - count if intersect else count
    record[NOTES], record[KEPT] = count, a + b - before - count if intersect else count
    return record[KEPT]  # type: ignore[no-any-return]


@Kernel
def _follow(
    task: Task,
    a_idx: Pointer,
    b_idx: Pointer,
    intersect: int,
    notes: Pointer,
    found: Pointer,
    ptr: Pointer,
    idx: Pointer,
    from_a: Pointer,
    from_b: Pointer,
    a_values: Pointer,
    b_values: Pointer,
    sums: Pointer,
) -> int:
    """Writes either each entry's places in a and b, or the sum of its values."""
    at = 0
    for chunk in range(task.chunk):
        at += found[chunk * FIELDS + KEPT]
    record = advance(found, task.chunk * FIELDS)
    for row in range(record[ROW], record[FIELDS + ROW]):
        ptr[row + 1] += at
    a, b, end = record[A_ENTRY], record[B_ENTRY], at + record[KEPT]
    notes = advance(notes, a + b)
    while at < end:
        note, notes = notes[0], advance(notes, 1)
        in_a, in_b = note & IN_A, note >> 1
        idx[at] = choose(in_a, advance(a_idx, a), advance(b_idx, b))[0]
        if from_a is not None:
            from_a[at], from_b[at] = choose(in_a, a, -1), choose(in_b, b, -1)
        if sums is not None:
            # The absent side reads the other's value, which is always in bounds, and discards it.
            a_at, b_at = advance(a_values, a), advance(b_values, b)
            a_value, b_value = choose(in_a, a_at, b_at)[0], choose(in_b, b_at, a_at)[0]
            sums[at] = keep_if(in_a, a_value) + keep_if(in_b, b_value)
        a, b, at = a + in_a, b + in_b, at + (note == IN_BOTH or not intersect)
    return 0


def _first_pass(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, intersect: int
) -> tuple[Split, Tensor, Tensor, Tensor, Tensor]:
    rows, most = len(a_ptr) - 1, len(a_idx) + len(b_idx)
    plan = split((most + rows) * ENTRY_COST)
    notes, ptr, found = (
        empty(torch.int8, most),
        empty(a_ptr.dtype, rows + 1),
        zeros(torch.int64, plan.chunks + 1, FIELDS),
    )
    ptr[0], found[-1, ROW] = 0, rows
    entries = _compare(plan, a_ptr, a_idx, b_ptr, b_idx, rows, intersect, notes, ptr, found)
    return plan, notes, found, ptr, empty(a_idx.dtype, entries)


def merge(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, columns: int, intersect: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plan, notes, found, ptr, idx = _first_pass(a_ptr, a_idx, b_ptr, b_idx, int(intersect))
    from_a, from_b = empty(idx.dtype, len(idx)), empty(idx.dtype, len(idx))
    _follow(plan, a_idx, b_idx, int(intersect), notes, found, ptr, idx, from_a, from_b, None, None, None)
    return ptr, idx, from_a, from_b


def merge_add(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    plan, notes, found, ptr, idx = _first_pass(a_ptr, a_idx, b_ptr, b_idx, 0)
    sums = empty(a_values.dtype, len(idx))
    _follow(plan, a_idx, b_idx, 0, notes, found, ptr, idx, None, None, flat(a_values), flat(b_values), sums)
    return ptr, idx, sums
