"""The union or intersection of two patterns, in O(entries + rows).

Each chunk merges into scratch memory, at the offset that it would have if no column were shared, and the parts are
then copied together. That is faster than counting first. Chunks may end inside a row. A row with the outline of the
one above is likely to merge as that did, so it runs on branches, which the CPU predicts. Other rows run without.
"""

from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, copy_items, keep_if, quotient, widen, zero
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, split
from sparsum._kernels.cpu.runtime.memory import cut_down, empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, first_at_least

# What each chunk records: its first and last rows, where its part starts in the scratch arrays, and the part's length.
ROW, LAST, START, KEPT, FIELDS = range(5)
# The cost of merging one entry, in the launcher's steps.
ENTRY_COST = 2
# Fewer entries than this are merged by one thread straight into the result, in less time than two launches take.
FEWEST_TO_SHARE = 1 << 17


@inline
def _cut(first: Csr, second: Csr, chunk: int, chunks: int) -> tuple[int, int, int]:
    """The row, and the entries of a and b, where a chunk starts. Equal columns are never parted."""
    a_ptr, a_idx, b_ptr, b_idx, rows = first.ptr, first.idx, second.ptr, second.idx, first.rows
    target = quotient((a_ptr[rows] + b_ptr[rows] + rows) * chunk, chunks)
    row, high = 0, rows
    while row < high:
        middle = (row + high + 1) >> 1
        if a_ptr[middle] + b_ptr[middle] + middle <= target:
            row = middle
        else:
            high = middle - 1
    a, b = widen(a_ptr[row]), widen(b_ptr[row])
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
    in_a: int, in_b: int, a: int, b: int, a_values: Pointer, b_values: Pointer, first: Pointer, second: Pointer, at: int
) -> None:
    if second is not None:
        first[at], second[at] = choose(in_a, a, -1), choose(in_b, b, -1)
    if a_values is not None:
        first[at] = keep_if(in_a, a_values[a]) + keep_if(in_b, b_values[b])


@out_of_line
def _add_alike_rows(first: Csr, second: Csr, row: int, last: int, out: Csr, at: int, start: int) -> tuple[int, int]:
    """Add whole rows while they are as long as the one above. So few variables all stay in registers."""
    a, b, nothing = widen(first.ptr[row]), widen(second.ptr[row]), zero(out.values)
    length = a + b - first.ptr[row - 1] - second.ptr[row - 1]
    while row < last and first.ptr[row + 1] - a + second.ptr[row + 1] - b == length:
        a_stop, b_stop, row = widen(first.ptr[row + 1]), widen(second.ptr[row + 1]), row + 1
        while a < a_stop and b < b_stop:
            column, other = first.idx[a], second.idx[b]
            if column < other:
                total, a = first.values[a] + nothing, a + 1
            elif other < column:
                column, total, b = other, second.values[b] + nothing, b + 1
            else:
                total, a, b = first.values[a] + second.values[b], a + 1, b + 1
            out.idx[at], out.values[at], at = column, total, at + 1
        while a < a_stop:
            out.idx[at], out.values[at], at, a = first.idx[a], first.values[a] + nothing, at + 1, a + 1
        while b < b_stop:
            out.idx[at], out.values[at], at, b = second.idx[b], second.values[b] + nothing, at + 1, b + 1
        out.ptr[row] = at - start
    return row, at


@Kernel
def _merge(
    task: Task,
    first: Csr,
    second: Csr,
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
    a_ptr, a_idx, b_ptr, b_idx, rows = first.ptr, first.idx, second.ptr, second.idx, first.rows
    row, a, b = _cut(first, second, task.chunk, task.chunks)
    last, a_end, b_end = _cut(first, second, task.chunk + 1, task.chunks)
    part, start, at = advance(parts, task.chunk * FIELDS), a + b, a + b
    part[ROW], part[LAST], part[START], outline, before = row, last, start, 0, -1
    if task.chunk == 0:
        ptr[0] = 0
    a_last, b_last = a_ptr[rows] - 1, b_ptr[rows] - 1
    keeps_lone = 1 if second_out is None else intersect ^ 1
    while row < min(last + 1, rows):
        a_stop, b_stop = min(a_ptr[row + 1], a_end), min(b_ptr[row + 1], b_end)
        if a < a_stop and b < b_stop:
            a_column, b_column = a_idx[a], b_idx[b]
            before, outline = outline, (a_stop - a) + ((b_stop - b) << 20) + ((a_column - b_column) << 40)
            # The next columns are read a step early, so that no comparison waits for a load.
            a_early, b_early = min(a_stop, a_last) if outline != before else 0, min(b_stop, b_last)
            while a < a_early and b < b_early:
                in_a, in_b = int(a_column <= b_column), int(b_column <= a_column)
                _emit(in_a, in_b, a, b, a_values, b_values, first_out, second_out, at)
                idx[at], at = min(a_column, b_column), at + ((in_a & in_b) | keeps_lone)
                a_column, b_column = choose(in_a, a_idx[a + 1], a_column), choose(in_b, b_idx[b + 1], b_column)
                a, b = a + in_a, b + in_b
            while a < a_stop and b < b_stop:
                a_column, b_column = a_idx[a], b_idx[b]
                if a_column < b_column:
                    _emit(1, 0, a, b, a_values, b_values, first_out, second_out, at)
                    idx[at], at, a = a_column, at + keeps_lone, a + 1
                elif b_column < a_column:
                    _emit(0, 1, a, b, a_values, b_values, first_out, second_out, at)
                    idx[at], at, b = b_column, at + keeps_lone, b + 1
                else:
                    _emit(1, 1, a, b, a_values, b_values, first_out, second_out, at)
                    idx[at], at, a, b = a_column, at + 1, a + 1, b + 1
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
        if a_values is not None:  # noqa: SIM102  Numba drops a branch only if it is tested alone.
            if outline == before and row < last:
                sides = Csr(rows, a_ptr, a_idx, a_values, None), Csr(rows, b_ptr, b_idx, b_values, None)
                row, at = _add_alike_rows(
                    sides[0], sides[1], row, last, Csr(rows, ptr, idx, first_out, None), at, start
                )
                a, b = widen(a_ptr[row]), widen(b_ptr[row])
    part[KEPT] = at - start
    return at - start


@Kernel
def _join_parts(
    task: Task,
    parts: Pointer,
    ptr: Pointer,
    idx: Pointer,
    out_idx: Pointer,
    first: Pointer,
    out_first: Pointer,
    second: Pointer,
    out_second: Pointer,
) -> int:
    """Copy a chunk's parts to their place, and shift its row pointers there."""
    part, at = advance(parts, task.chunk * FIELDS), 0
    for chunk in range(task.chunk):
        at += parts[chunk * FIELDS + KEPT]
    copy_items(advance(out_idx, at), advance(idx, part[START]), part[KEPT])
    copy_items(advance(out_first, at), advance(first, part[START]), part[KEPT])
    if second is not None:
        copy_items(advance(out_second, at), advance(second, part[START]), part[KEPT])
    for row in range(part[ROW], part[LAST]):
        ptr[row + 1] += at
    return 0


def _merged(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, intersect: bool, values: tuple[Tensor, Tensor] | None
) -> list[Tensor]:
    """ptr, idx, and either the sums or the two arrays of places."""
    rows, most, room = a_ptr.numel() - 1, a_idx.numel() + b_idx.numel(), Scratch()
    plan = SERIAL if (is_small := most + rows < FEWEST_TO_SHARE) else split((most + rows) * ENTRY_COST)
    ptr, parts = empty(a_ptr.dtype, rows + 1), room.empty(torch.int64, plan.chunks * FIELDS)
    dtypes = [a_idx.dtype, values[0].dtype] if values else [a_idx.dtype] * 3
    temporary: list[Any] = [(empty if is_small else room.empty)(dtype, most) for dtype in dtypes]
    arrays = (*values, *temporary, None) if values else (None, None, *temporary)
    entries = _merge(plan, Csr(rows, a_ptr, a_idx), Csr(rows, b_ptr, b_idx), int(intersect), ptr, parts, *arrays)
    if is_small:
        return [ptr, *[cut_down(array, entries) for array in temporary]]
    results = [empty(dtype, entries) for dtype in dtypes]
    copies = [array for pair in zip(temporary, results, strict=True) for array in pair]
    _join_parts(plan, parts, ptr, *copies, *[None] * (6 - len(copies)))
    return [ptr, *results]


def merge(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, columns: int, intersect: bool
) -> tuple[Tensor, ...]:
    return tuple(_merged(a_ptr, a_idx, b_ptr, b_idx, intersect, None))


def merge_add(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, ...]:
    return tuple(_merged(a_ptr, a_idx, b_ptr, b_idx, False, (flat(a_values), flat(b_values))))
