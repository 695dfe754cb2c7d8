"""The pattern of a Kronecker product. Row (i, k) is row k of B once for each entry of row i of A, so it is sorted."""

from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import quotient, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.structure.rows import ROW_COST, Csr


@Kernel
def _kronecker(task: Task, a: Csr, b: Csr, b_columns: int, out: Csr) -> int:
    """The values of `out` are its entries' sources."""
    (row, stop), b_entries = share(task, out.rows), widen(b.ptr[b.rows])
    i = quotient(row, max(1, b.rows))
    k = row - i * b.rows
    while row < stop:
        out.ptr[row] = at = a.ptr[i] * b_entries + (a.ptr[i + 1] - a.ptr[i]) * b.ptr[k]
        for outer in range(a.ptr[i], a.ptr[i + 1]):
            inner = widen(b.ptr[k])
            while inner < b.ptr[k + 1]:
                out.idx[at], out.values[at] = a.idx[outer] * b_columns + b.idx[inner], outer * b_entries + inner
                inner, at = inner + 1, at + 1
        row, i, k = (row + 1, i, k + 1) if k + 1 < b.rows else (row + 1, i + 1, 0)
    if task.chunk == 0:
        out.ptr[out.rows] = a.ptr[a.rows] * b_entries
    return 0


def kronecker(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, b_columns: int) -> tuple[Tensor, ...]:
    a, b, dtype = Csr(len(a_ptr) - 1, a_ptr, a_idx), Csr(len(b_ptr) - 1, b_ptr, b_idx), a_ptr.dtype
    rows, entries = a.rows * b.rows, len(a_idx) * len(b_idx)
    out = Csr(rows, empty(dtype, rows + 1), empty(dtype, entries), empty(dtype, entries))
    _kronecker(split(entries + ROW_COST * rows), a, b, b_columns, out)
    return out.ptr, out.idx, out.values
