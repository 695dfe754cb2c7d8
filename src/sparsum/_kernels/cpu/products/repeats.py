"""Rows that repeat the row above: in the same columns, as in finite elements, or one further on, as in stencils."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span
from sparsum._kernels.cpu.structure.rows import whole_rows

NO_REPEAT = -1


@inline
def shift_of(ptr: Pointer, idx: Pointer, row: int) -> int:
    """0 or 1 if a row's columns are those of the row above plus that much, and otherwise NO_REPEAT."""
    entry, stop = widen(ptr[row]), widen(ptr[row + 1])
    length = stop - entry
    if row == 0 or length == 0 or length != entry - ptr[row - 1]:
        return NO_REPEAT
    shift = idx[entry] - idx[entry - length]
    while entry < stop and idx[entry] - idx[entry - length] == shift:
        entry += 1
    return shift if entry == stop and 0 <= shift <= 1 else NO_REPEAT


@Kernel
def _find_shifts(task: Task, ptr: Pointer, rows: int, idx: Pointer, shifts: Pointer) -> int:
    first, last = whole_rows(task, ptr, rows)
    for row in range(first, last):
        shifts[row] = shift_of(ptr, idx, row)
    return 0


def find_shifts(ptr: Tensor, idx: Tensor, room: Scratch) -> Span:
    shifts = room.empty(torch.int8, rows := ptr.numel() - 1)
    _find_shifts(split(idx.numel() + rows), ptr, rows, idx, shifts)
    return shifts
