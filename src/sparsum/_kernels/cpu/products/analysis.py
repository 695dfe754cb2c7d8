"""The kernels that a pattern keeps bound, so that a warm call checks its operands, allocates and launches."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import CPU, require_memory, zeros
from sparsum._kernels.backend import Analysis, Backend, Compressed
from sparsum._kernels.cpu.products.sddmm import bind_sddmm
from sparsum._kernels.cpu.products.spmm import aligned_for, bind_spmm
from sparsum._kernels.cpu.products.spmv import bind_row_sums, bind_spmv
from sparsum._kernels.cpu.products.spmv_analysis import NOTHING_FOUND, SpmvAnalysis, analyse_for_spmv
from sparsum._kernels.cpu.products.spmv_transposed import bind_transposed_spmv
from sparsum._kernels.cpu.runtime.operands import IN_PLACE, by_native_parts, flat, with_flat_rows
from sparsum._kernels.cpu.runtime.variants import once_worthwhile

# On a smaller matrix, a special SpMV gains too little to repay looking for runs.
FEWEST_TO_ANALYSE = 1 << 14
# A table over the columns repays clearing and reading it where the mean column is at least this long.
SHORTEST_COLUMN_TO_SCATTER = 16
# Batches of every size would otherwise add a binding each.
MOST_BOUND = 32


class CpuAnalysis(Analysis):
    def __init__(self, backend: Backend, rows: Compressed, columns: int, is_kept: bool = True) -> None:
        super().__init__(backend, rows, columns)
        self._entries, self._height = rows.idx.shape[0], rows.ptr.shape[0] - 1
        self._bound: dict[Hashable, Callable[..., Tensor]] = {}
        self._for_spmv: SpmvAnalysis | None = None if is_kept and self._entries >= FEWEST_TO_ANALYSE else NOTHING_FOUND
        self.nbytes = self._height  # What SpMV finds takes a byte a row.

    def _keep(self, key: Hashable, bound: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A key holds all that a binding depends on: the kernel, its operands' layouts, and the thread count."""
        if len(self._bound) >= MOST_BOUND:
            self._bound.clear()
        self._bound[key] = bound
        return bound

    def _bind_spmm(self, rows: Compressed, like: Tensor) -> Callable[..., Tensor]:
        if like.dim() == 2 and like.shape[1] > 1:
            return bind_spmm(rows, like)
        if self._for_spmv is None:
            self._for_spmv = analyse_for_spmv(rows.ptr, rows.idx, self.rows.order is None)
        return bind_spmv(rows, like.dtype, (self._height, *like.shape[1:]), self._for_spmv)

    def _multiply(self, values: Tensor, dense: Tensor, is_gathered: bool = False) -> Tensor:
        key = "spmm", is_gathered, dense.dtype, dense.shape, dense.stride(), torch.get_num_threads()
        if (bound := self._bound.get(key)) is None:
            bound = self._keep(
                key, self._bind_spmm(self.rows._replace(order=None) if is_gathered else self.rows, dense)
            )
        return bound(values, dense)

    def _gather_and_multiply(self, values: Tensor, dense: Tensor, is_gathered: bool = False) -> Tensor:
        assert self.rows.order is not None
        return self._multiply(PORTABLE.gather(values, self.rows.order), dense, is_gathered=True)

    # Reading the values through their order takes a variant of its own, and gives the same bits.
    _multiply_in_order = once_worthwhile(_multiply, _gather_and_multiply)

    def spmm(self, values: Tensor, dense: Tensor) -> Tensor:
        if values.dtype not in IN_PLACE:
            return by_native_parts(self.spmm, values, dense)
        if dense.dim() == 1 or (width := dense.shape[1]) == 1:
            dense = flat(dense)
        elif width:
            if dense.stride(1) != 1:  # It will be copied, and the result may be the larger of the two.
                require_memory(self._height * width * dense.itemsize, CPU)
            dense = aligned_for(self._entries, dense)
        else:
            return zeros(values.dtype, self._height, 0)
        return (self._multiply if self.rows.order is None else self._multiply_in_order)(flat(values), dense)

    def transposed_spmm(self, values: Tensor, dense: Tensor) -> Tensor | None:
        if dense.numel() != self._height or not self._height or values.dtype not in IN_PLACE:
            return None
        if self._entries < max(FEWEST_TO_ANALYSE, SHORTEST_COLUMN_TO_SCATTER * self.columns):
            return None
        key = "transposed spmv", dense.dtype, dense.dim(), torch.get_num_threads()
        if (bound := self._bound.get(key)) is None:
            bound = self._keep(key, bind_transposed_spmv(self.rows, dense.dtype, (self.columns, *dense.shape[1:])))
        return bound(flat(values), flat(dense))

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype not in IN_PLACE:
            return by_native_parts(self.sddmm, left, right)
        if left.shape[1] == 0:
            return zeros(left.dtype, self._entries)
        left, right = with_flat_rows(left), aligned_for(self._entries, right)
        key = "sddmm", left.dtype, right.shape, left.stride(), right.stride(), torch.get_num_threads()
        return (self._bound.get(key) or self._keep(key, bind_sddmm(self.rows, left, right)))(left, right)

    def sum_rows(self, values: Tensor) -> Tensor:
        if values.dtype not in IN_PLACE:
            return super().sum_rows(values)
        key = "row sums", values.dtype, torch.get_num_threads()
        bound = self._bound.get(key) or self._keep(key, bind_row_sums(self.rows.ptr, self._entries, values.dtype))
        return bound(flat(values))


def _for_one_call(ptr: Tensor, idx: Tensor, order: Tensor | None, dense: Tensor) -> CpuAnalysis:
    return CpuAnalysis(PORTABLE, Compressed(ptr, idx, order), len(dense), is_kept=False)


def unanalysed_spmm(ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor) -> Tensor:
    return _for_one_call(ptr, idx, order, dense).spmm(values, dense)


def unanalysed_sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _for_one_call(ptr, idx, None, right).sddmm(left, right)
