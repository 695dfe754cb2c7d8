"""y[j] = sum over the entries (i, j) of A[i, j] * x[i], straight from the rows: each thread adds into a table."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import allocator
from sparsum._kernels.cpu.runtime.operands import HALVES
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, cut
from sparsum._kernels.cpu.structure.segments import add_tables

# A column's terms that are added one after another in the values' own precision.
ROWS_IN_A_PIECE = 512


@inline
def _add_row(a: Csr, scale: float, entry: int, stop: int, sums: Pointer) -> None:
    # A row's columns differ, so four can be read before any is written, and no load waits for a store.
    while entry + 4 <= stop:
        i, j, k, m = a.idx[entry], a.idx[entry + 1], a.idx[entry + 2], a.idx[entry + 3]
        v, w = sums[i] + scale * a.values[entry], sums[j] + scale * a.values[entry + 1]
        x, y = sums[k] + scale * a.values[entry + 2], sums[m] + scale * a.values[entry + 3]
        sums[i], sums[j], sums[k], sums[m], entry = v, w, x, y, entry + 4
    while entry < stop:
        sums[a.idx[entry]] += scale * a.values[entry]
        entry += 1


@Kernel
def _scatter_rows(task: Task, a: Csr, x: Pointer, tables: Pointer, pieces: Pointer, columns: int) -> int:
    """Rows are added up a piece at a time, which bounds rounding drift, and the pieces in a wider table."""
    table, sums = advance(tables, task.chunk * columns), advance(pieces, task.chunk * columns)
    for column in range(columns):
        table[column], sums[column] = 0, 0
    row, entry = cut(a.ptr, a.rows, task.chunk, task.chunks)
    _, end = cut(a.ptr, a.rows, task.chunk + 1, task.chunks)
    while entry < end:
        last = row + ROWS_IN_A_PIECE
        while entry < end and row < last:
            stop = min(widen(a.ptr[row + 1]), end)
            _add_row(a, x[row], entry, stop, sums)
            row, entry = row + 1, stop
        for column in range(columns):
            table[column], sums[column] = table[column] + sums[column], 0
    return 0


def bind_transposed_spmv(rows: Compressed, dtype: torch.dtype, shape: tuple[int, ...]) -> Callable[..., Tensor]:
    """A function of flat values and a flat x, whose result has `shape`."""
    # The tables are 64 bits wide, since any one column may receive millions of terms.
    (ptr, idx, _), columns, wide = rows, shape[0], torch.float64 if dtype.is_floating_point else torch.int64
    own = torch.float32 if dtype in HALVES else dtype
    plan, slot, allocate = split_with_tables(len(idx), columns), Slot(dtype), allocator(dtype, *shape)
    scatter = _scatter_rows.bind(plan, Csr(len(ptr) - 1, ptr, idx, slot), slot, Slot(wide), Slot(own), columns)
    total = add_tables.bind(split(columns), Slot(wide), plan.chunks, columns, slot)

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        room, out = Scratch(), allocate()
        tables, pieces = room.empty(wide, plan.chunks * columns), room.empty(own, plan.chunks * columns)
        scatter(values.data_ptr(), x.data_ptr(), tables.address, pieces.address)
        total(tables.address, out.data_ptr())
        return out

    return multiply
