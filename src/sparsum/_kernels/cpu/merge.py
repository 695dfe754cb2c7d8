"""The union or intersection of two patterns, in O(entries + rows).

Each chunk merges into scratch memory, at the offset that it would have if no column were shared, and the parts are
then copied together. That is faster than counting first. The merge has no branch on the data, and chunks may end
inside a row.
"""

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.compiler import Task, inline
from sparsum._kernels.cpu.intrinsics import Pointer, advance, choose, copy_items, keep_if, quotient, zero
from sparsum._kernels.cpu.launch import Kernel, split
from sparsum._kernels.cpu.operands import flat
from sparsum._kernels.cpu.rows import first_at_least
from sparsum._kernels.cpu.scratch import scratch

# What each chunk records: its first row, where its part starts in the scratch arrays, and the part's length.
ROW, START, KEPT, FIELDS = range(4)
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


@inline
def _emit(
    column: int,
    in_a: int,
    in_b: int,
    a: int,
    b: int,
    intersect: int,
    a_values: Pointer,
    b_values: Pointer,
    idx: Pointer,
    first_out: Pointer,
    second_out: Pointer,
    at: int,
) -> int:
    idx[at] = column
    if second_out is not None:
        first_out[at], second_out[at] = choose(in_a, a, -1), choose(in_b, b, -1)
        at += (in_a & in_b) | (intersect ^ 1)
    if a_values is not None:
        first_out[at] = keep_if(in_a, a_values[a]) + keep_if(in_b, b_values[b])
        at += 1
    return at


@Kernel
def _merge(
    task: Task,
    a_ptr: Pointer,
    a_idx: Pointer,
    b_ptr: Pointer,
    b_idx: Pointer,
    rows: int,
    intersect: int,
    ptr: Pointer,
    parts: Pointer,
    a_values: Pointer,
    b_values: Pointer,
    idx: Pointer,
    first_out: Pointer,
    second_out: Pointer,
) -> int:
    """With values, `first_out` gets their sums. Without, the two outputs get each entry's places in a and b."""
    row, a, b = _cut(a_ptr, a_idx, b_ptr, b_idx, rows, task.chunk, task.chunks)
    last, a_end, b_end = _cut(a_ptr, a_idx, b_ptr, b_idx, rows, task.chunk + 1, task.chunks)
    part, start, at = advance(parts, task.chunk * FIELDS), a + b, a + b
    part[ROW], part[START], outline = row, start, 0
    while row < min(last + 1, rows):
        a_stop, b_stop = min(a_ptr[row + 1], a_end), min(b_ptr[row + 1], b_end)
        if a < a_stop and b < b_stop:
            before, outline = outline, (a_stop - a) + ((b_stop - b) << 20) + ((a_idx[a] - b_idx[b]) << 40)
            while outline == before and a < a_stop and b < b_stop:
                a_column, b_column = a_idx[a], b_idx[b]
                if a_column < b_column:
                    at, a = (
                        _emit(a_column, 1, 0, a, b, intersect, a_values, b_values, idx, first_out, second_out, at),
                        a + 1,
                    )
                elif b_column < a_column:
                    at, b = (
                        _emit(b_column, 0, 1, a, b, intersect, a_values, b_values, idx, first_out, second_out, at),
                        b + 1,
                    )
                else:
                    at = _emit(a_column, 1, 1, a, b, intersect, a_values, b_values, idx, first_out, second_out, at)
                    a, b = a + 1, b + 1
        while a < a_stop and b < b_stop:
            a_column, b_column = a_idx[a], b_idx[b]
            in_a, in_b = int(a_column <= b_column), int(b_column <= a_column)
            at = _emit(
                min(a_column, b_column), in_a, in_b, a, b, intersect, a_values, b_values, idx, first_out, second_out, at
            )
            a, b = a + in_a, b + in_b
        in_a = a < a_stop
        rest, rest_stop, rest_idx = choose(in_a, a, b), choose(in_a, a_stop, b_stop), choose(in_a, a_idx, b_idx)
        while rest < rest_stop and not intersect:
            idx[at] = rest_idx[rest]
            if second_out is not None:
                first_out[at], second_out[at] = choose(in_a, rest, -1), choose(in_a, -1, rest)
            if a_values is not None:
                first_out[at] = choose(in_a, a_values, b_values)[rest] + zero(a_values)  # As -0.0 + 0.0 is 0.0.
            rest, at = rest + 1, at + 1
        row, a, b = row + 1, a_stop, b_stop
        if row <= last:
            ptr[row] = at - start
    part[KEPT] = at - start
    return at - start


@Kernel
def _join_parts(task: Task, parts: Pointer, source: Pointer, out: Pointer, ptr: Pointer) -> int:
    """Copy a chunk's part to its place. With `ptr`, shift the chunk's row pointers there too."""
    part, at = advance(parts, task.chunk * FIELDS), 0
    for chunk in range(task.chunk):
        at += parts[chunk * FIELDS + KEPT]
    copy_items(advance(out, at), advance(source, part[START]), part[KEPT])
    if ptr is not None:
        for row in range(part[ROW], part[FIELDS + ROW]):
            ptr[row + 1] += at
    return 0


def _merged(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, intersect: bool, values: tuple[Tensor, Tensor] | None
) -> list[Tensor]:
    """ptr, idx, and either the sums or the two arrays of places."""
    rows, most = len(a_ptr) - 1, len(a_idx) + len(b_idx)
    plan = split((most + rows) * ENTRY_COST)
    ptr, parts = empty(a_ptr.dtype, rows + 1), empty(torch.int64, plan.chunks + 1, FIELDS)
    ptr[0], parts[-1, ROW] = 0, rows
    dtypes = [a_idx.dtype, values[0].dtype] if values else [a_idx.dtype] * 3
    temporary = scratch(most, *dtypes)
    arrays = (*values, *temporary, None) if values else (None, None, *temporary)
    entries = _merge(plan, a_ptr, a_idx, b_ptr, b_idx, rows, int(intersect), ptr, parts, *arrays)
    results = [empty(dtype, entries) for dtype in dtypes]
    for source, result in zip(temporary, results, strict=True):
        _join_parts(plan, parts, source, result, ptr if result is results[0] else None)
    return [ptr, *results]


def merge(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, columns: int, intersect: bool
) -> tuple[Tensor, ...]:
    return tuple(_merged(a_ptr, a_idx, b_ptr, b_idx, intersect, None))


def merge_add(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, ...]:
    return tuple(_merged(a_ptr, a_idx, b_ptr, b_idx, False, (flat(a_values), flat(b_values))))
