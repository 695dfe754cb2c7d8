"""Binding the CPU's products to a pattern: all is decided here, so that a warm call allocates and launches."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import CPU, require_memory
from sparsum._kernels.backend import Analysis, Backend, Bound, Coins, Compressed, Fused
from sparsum._kernels.cpu.products.attention import WIDEST_HEAD, attention
from sparsum._kernels.cpu.products.operators import compiled
from sparsum._kernels.cpu.products.panels import bind_sddmm_by_panels, bind_spmm_by_panels, panel_width
from sparsum._kernels.cpu.products.sddmm import bind_sddmm
from sparsum._kernels.cpu.products.spmm import bind_spmm, described, preparation_for
from sparsum._kernels.cpu.products.spmm_log import log_spmm, log_spmm_gradients
from sparsum._kernels.cpu.products.spmm_winners import winning_spmm
from sparsum._kernels.cpu.products.spmv import bind_row_sums, bind_spmv
from sparsum._kernels.cpu.products.spmv_analysis import NOTHING_FOUND, SpmvAnalysis, analyse_for_spmv
from sparsum._kernels.cpu.products.spmv_transposed import ROWS_IN_A_PIECE, bind_transposed_spmv
from sparsum._kernels.cpu.runtime.operands import IN_PLACE, by_native_parts, flat, flattening, native, prepared
from sparsum._kernels.cpu.runtime.variants import once_worthwhile
from sparsum._kernels.cpu.structure.segments import gather
from sparsum._kernels.semirings import LOG, MAX_PLUS, Semiring, for_dtype

# On a smaller matrix, a special SpMV gains too little to repay looking for runs.
FEWEST_TO_ANALYSE = 1 << 14
# A table over the columns repays clearing and reading it where a piece of rows has this many entries a column.
SHORTEST_COLUMN_TO_SCATTER = 4
# Values that outgrow a core's cache stall a wide product when read through an order, and are put in order first.
GATHER_FROM_BYTES, GATHER_FROM_WIDTH = 2 << 20, 32


def _by_parts(bind: Callable[[Tensor, Tensor], Bound], a: Tensor, b: Tensor) -> Bound:
    """For a dtype that has no kernel."""
    run = prepared(bind(*(flat(native(x.real if x.is_complex() else x)) for x in (a, b))), flat, flat)
    return functools.partial(by_native_parts, run)


def _through_order(bind: Callable[[bool], Bound], order: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return bind(True)(values, dense)


def _after_gathering(bind: Callable[[bool], Bound], order: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return bind(False)(PORTABLE.gather(values, order), dense)


# Reading the values through their order takes a variant of its own, and gives the same bits.
_in_order = once_worthwhile(_through_order, _after_gathering)


class CpuAnalysis(Analysis):
    def __init__(self, backend: Backend, rows: Compressed, columns: int, is_kept: bool = True) -> None:
        super().__init__(backend, rows, columns)
        self._entries, self._height = rows.idx.shape[0], rows.ptr.shape[0] - 1
        self._for_spmv: SpmvAnalysis | None = None if is_kept and self._entries >= FEWEST_TO_ANALYSE else NOTHING_FOUND
        self.nbytes = self._height  # What SpMV finds takes a byte a row.

    def spmm(self, values: Tensor, dense: Tensor, ring: Semiring | None = None) -> Bound:
        (ptr, idx, order), dtype, shape = self.rows, values.dtype, (self._height, *dense.shape[1:])
        width = shape[1] if len(shape) == 2 else 1
        require_memory(self._height * width * dtype.itemsize, CPU)
        if width == 0:
            return Analysis(PORTABLE, self.rows, self.columns).spmm(values, dense)
        if ring is LOG:
            return functools.partial(log_spmm, self.rows, self.spmm(values, dense, MAX_PLUS))
        number = compiled(ring := for_dtype(ring, dtype))
        if dtype in (torch.complex64, torch.complex128):
            return self._complex_spmm(dense, shape)
        if dtype not in IN_PLACE and not ring:
            return _by_parts(self.spmm, values, dense)
        if width > 1 and not ring and (lanes := panel_width(self._entries, dense)):
            return bind_spmm_by_panels(self.rows, width, lanes, by_columns=False)
        if width == 1:
            self._for_spmv = self._for_spmv or analyse_for_spmv(ptr, idx, order is None)
            prepare, bind = (
                flattening(dense),
                functools.partial(bind_spmv, dtype=dtype, shape=shape, found=self._for_spmv, ring=number),
            )
        else:
            prepare = preparation_for(self._entries, dense)
            bind = functools.partial(bind_spmm, x=described(dense, prepare, self._entries)._replace(ring=number))
        if order is None:
            return prepared(bind(self.rows), flattening(values), prepare)
        if values.nbytes >= GATHER_FROM_BYTES and width >= GATHER_FROM_WIDTH:
            run = bind(Compressed(ptr, idx, None))
            return prepared(run, functools.partial(gather, index=order), prepare)
        either = functools.cache(lambda has_order: bind(Compressed(ptr, idx, order if has_order else None)))
        return prepared(functools.partial(_in_order, either, order), flattening(values), prepare)

    def _complex_spmm(self, dense: Tensor, shape: tuple[int, ...]) -> Bound:
        def in_pairs(x: Tensor) -> Tensor:
            return torch.view_as_real(flat(x)).view(len(x), 2 * math.prod(x.shape[1:]))

        run = bind_spmm(self.rows, described(in_pairs(dense), flat, self._entries)._replace(pairs=1))
        # Not a view, which autograd would not let the caller write to.
        return lambda values, dense: dense.new_empty(0).set_(
            run(flat(values), in_pairs(dense)).untyped_storage(), 0, shape
        )

    def spmm_by_columns(self, values: Tensor, dense: Tensor) -> Bound:
        if dense.dim() == 2 and values.dtype in IN_PLACE and (lanes := panel_width(self._entries, dense)):
            require_memory(self._height * dense.shape[1] * dense.itemsize, CPU)
            return bind_spmm_by_panels(self.rows, dense.shape[1], lanes, by_columns=True)
        return self.spmm(values, dense)

    def fused_spmm(self, ring: Semiring, by_columns: Callable[[], Compressed]) -> Fused | None:
        if ring is not LOG:
            return winning_spmm(self.rows, ring)

        def forward(values: Tensor, dense: Tensor) -> tuple[Tensor, ...]:
            return (out := self.spmm(values, dense, LOG)(values, dense)), out

        return Fused(forward, lambda *given: log_spmm_gradients(by_columns(), *given))

    def fused_attention(
        self, by_columns: Callable[[], Compressed], like: Tensor, widths: Sequence[int], scale: float, coins: Coins
    ) -> Fused | None:
        if not all(0 < width <= WIDEST_HEAD for width in widths):
            return None
        return attention(self.rows, by_columns, like, widths, scale, coins)

    def transposed_spmm(self, values: Tensor, dense: Tensor) -> Bound | None:
        if dense.numel() != self._height or not self._height or values.dtype not in IN_PLACE:
            return None
        pieces = 1 + self._height // ROWS_IN_A_PIECE
        if self._entries < max(FEWEST_TO_ANALYSE, SHORTEST_COLUMN_TO_SCATTER * pieces * self.columns):
            return None
        run = bind_transposed_spmv(self.rows, dense.dtype, (self.columns, *dense.shape[1:]))
        return prepared(run, flattening(values), flattening(dense))

    def sddmm(self, left: Tensor, right: Tensor) -> Bound:
        if left.shape[1] == 0:
            return Analysis(PORTABLE, self.rows, self.columns).sddmm(left, right)
        if left.dtype in IN_PLACE and (lanes := panel_width(self._entries, right)):
            return bind_sddmm_by_panels(self.rows, right, lanes)
        return bind_sddmm(self.rows, left, right) if left.dtype in IN_PLACE else _by_parts(self.sddmm, left, right)

    def sum_rows(self, values: Tensor) -> Bound:
        if values.dtype not in IN_PLACE:
            return super().sum_rows(values)
        return prepared(bind_row_sums(self.rows.ptr, self._entries, values.dtype), flattening(values))


def _for_one_call(ptr: Tensor, idx: Tensor, order: Tensor | None, dense: Tensor) -> CpuAnalysis:
    return CpuAnalysis(PORTABLE, Compressed(ptr, idx, order), dense.shape[0], is_kept=False)


def unanalysed_spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, ring: Semiring | None = None
) -> Tensor:
    return _for_one_call(ptr, idx, order, dense).spmm(values, dense, ring)(values, dense)


def unanalysed_sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _for_one_call(ptr, idx, None, right).sddmm(left, right)(left, right)
