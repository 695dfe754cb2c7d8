"""Row pointers: cutting them into chunks of even work, and converting them to and from row numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, quotient, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Slot, Split, share, split
from sparsum._kernels.cpu.runtime.memory import allocator, empty
from sparsum._kernels.cpu.runtime.operands import HALVES

# A row costs about as much as this many entries, so runs of empty rows are shared out too.
ROW_COST = 2
# Long rows are summed in pieces of this many entries. That bounds rounding drift, and lets threads share a row.
PIECE = 2048

_address = Tensor.data_ptr


class Csr(NamedTuple):
    """A matrix as kernels take it. With an `order`, entry e has the value values[order[e]]."""

    rows: int
    ptr: Pointer
    idx: Pointer
    values: Pointer = None
    order: Pointer = None


@inline
def last_at_most(ptr: Pointer, rows: int, row_cost: int, target: int) -> int:
    """The last row in [0, rows] with ptr[row] + row * row_cost <= target."""
    low, high = 0, rows
    while low < high:
        middle = (low + high + 1) >> 1
        if ptr[middle] + middle * row_cost <= target:
            low = middle
        else:
            high = middle - 1
    return low


@inline
def first_at_least(idx: Pointer, low: int, high: int, column: int) -> int:
    """The first entry in [low, high) whose column is at least `column`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if idx[middle] < column:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def cut(ptr: Pointer, rows: int, chunk: int, chunks: int) -> tuple[int, int]:
    """The row and the entry where a chunk starts: at the start of a row, or of a piece of a long one."""
    target = quotient((ptr[rows] + rows * ROW_COST) * chunk, chunks)
    row = last_at_most(ptr, rows, ROW_COST, target)
    inside = target - row * ROW_COST - ptr[row]
    if inside >= PIECE:
        return row, ptr[row] + (min(inside, ptr[row + 1] - ptr[row] - 1) & -PIECE)
    return row, widen(ptr[row])


@inline
def chunk_bounds(task: Task, ptr: Pointer, rows: int, carries: Pointer) -> tuple[int, int, int, int]:
    """The row and entry where a task starts, and those where it ends. Without `carries`, no row is cut."""
    row, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    if carries is None:
        entry, end = widen(ptr[row]), widen(ptr[last])
    return row, entry, last, end


@inline
def whole_rows(task: Task, work: Pointer, rows: int) -> tuple[int, int]:
    """This task's rows, for kernels that cannot split one. `work` holds the work before each row."""
    start, stop = share(task, work[rows] + rows * ROW_COST)
    return last_at_most(work, rows, ROW_COST, start), last_at_most(work, rows, ROW_COST, stop)


@inline
def sum_before(counts: Pointer, chunk: int) -> int:
    total = 0
    while chunk:
        chunk -= 1
        total += counts[chunk]
    return total


@Kernel
def add_carries(task: Task, ptr: Pointer, rows: int, chunks: int, carries: Pointer, out: Pointer, width: int) -> int:
    """A chunk that ends inside a row leaves its part of that row in `carries`. Add those, in a fixed order."""
    for chunk in range(chunks):
        row, entry = cut(ptr, rows, chunk + 1, chunks)
        if entry > ptr[row]:
            for column in range(width):
                out[row * width + column] += carries[chunk * width + column]
    return 0


@Kernel
def accumulate(task: Task, counts: Pointer, rows: int) -> int:
    """Turn the counts in counts[1:] into row pointers, and return the last."""
    counts[0] = total = 0
    for row in range(1, rows + 1):
        counts[row] = total = total + counts[row]
    return total


@Kernel
def _expand_rows(task: Task, ptr: Pointer, rows: int, out: Pointer) -> int:
    first, entry = cut(ptr, rows, task.chunk, task.chunks)
    last, end = cut(ptr, rows, task.chunk + 1, task.chunks)
    for row in range(first, min(last + 1, rows)):
        stop = min(ptr[row + 1], end)
        while entry < stop:
            out[entry] = row
            entry += 1
    return 0


def expand_rows(ptr: Tensor, entries: int) -> Tensor:
    out, rows = empty(ptr.dtype, entries), ptr.shape[0] - 1
    _expand_rows(split(entries + rows), ptr, rows, out)
    return out


@Kernel
def _compress_rows(task: Task, rows: Pointer, entries: int, ptr: Pointer, count: int) -> int:
    # The position one past the last entry closes the trailing empty rows.
    start, stop = share(task, entries + 1)
    row = rows[start - 1] + 1 if start else 0
    for entry in range(start, stop):
        reached = rows[entry] if entry < entries else count
        while row <= reached:
            ptr[row] = entry
            row += 1
    return 0


def compress_rows(rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    ptr = empty(dtype, count + 1)
    _compress_rows(split(rows.shape[0]), rows, rows.shape[0], ptr, count)
    return ptr


def with_carries(
    launch: Callable[..., int], plan: Split, ptr: Tensor, dtype: torch.dtype, *shape: int
) -> Callable[..., Tensor]:
    """The function of tensors for a bound kernel whose slots are theirs, its result's, and `carries_slot(dtype)`."""
    allocate, width = allocator(dtype, *shape), shape[1] if len(shape) == 2 else 1
    may_cut_rows = plan.chunks > 1 and dtype not in HALVES

    def run(*operands: Tensor) -> Tensor:
        nonlocal may_cut_rows
        out = allocate()
        if not may_cut_rows and len(operands) == 2:  # A product, whose every step shows.
            launch(operands[0].data_ptr(), operands[1].data_ptr(), out.data_ptr(), 0)
            return out
        carries = empty(dtype, plan.chunks * width * may_cut_rows)
        if launch(*map(_address, operands), out.data_ptr(), carries.data_ptr()):
            add_carries(SERIAL, ptr, shape[0], plan.chunks, carries, out, width)
        else:
            may_cut_rows = False  # The cuts are the same on every run.
        return out

    return run


def carries_slot(dtype: torch.dtype) -> Slot | None:
    """The parts of a row of half floats could not be added after rounding, so those rows stay whole."""
    return None if dtype in HALVES else Slot(dtype)
