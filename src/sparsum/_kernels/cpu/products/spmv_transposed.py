"""y[j] = sum over the entries (i, j) of A[i, j] * x[i], straight from the rows: each thread adds into a table."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import allocator
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, cut
from sparsum._kernels.cpu.structure.segments import add_tables


@Kernel
def _scatter_rows(task: Task, a: Csr, x: Pointer, tables: Pointer, columns: int) -> int:
    table = advance(tables, task.chunk * columns)
    for column in range(columns):
        table[column] = 0
    row, entry = cut(a.ptr, a.rows, task.chunk, task.chunks)
    _, end = cut(a.ptr, a.rows, task.chunk + 1, task.chunks)
    while entry < end:
        stop, scale = min(widen(a.ptr[row + 1]), end), widen(x[row])
        for i in range(entry, stop):
            table[a.idx[i]] += scale * a.values[i]
        row, entry = row + 1, stop
    return 0


def bind_transposed_spmv(rows: Compressed, dtype: torch.dtype, shape: tuple[int, ...]) -> Callable[..., Tensor]:
    """A function of flat values and a flat x, whose result has `shape`."""
    # The tables are 64 bits wide, since any one column may receive millions of terms.
    (ptr, idx, _), columns, wide = rows, shape[0], torch.float64 if dtype.is_floating_point else torch.int64
    plan, slot, allocate = split_with_tables(len(idx), columns), Slot(dtype), allocator(dtype, *shape)
    scatter = _scatter_rows.bind(plan, Csr(len(ptr) - 1, ptr, idx, slot), slot, Slot(wide), columns)
    total = add_tables.bind(split(columns), Slot(wide), plan.chunks, columns, slot)

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        tables, out = Scratch().empty(wide, plan.chunks * columns), allocate()
        scatter(values.data_ptr(), x.data_ptr(), tables.address)
        total(tables.address, out.data_ptr())
        return out

    return multiply
