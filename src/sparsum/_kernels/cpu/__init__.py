"""Kernels in Numba, on PyTorch's thread pool."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.backend import Analysis, Backend, Bound, Compressed, Order
from sparsum._kernels.cpu.products import gathered, masked_spgemm, spgemm, spgemm_topk, tiles
from sparsum._kernels.cpu.products.analysis import CpuAnalysis, unanalysed_sddmm, unanalysed_spmm
from sparsum._kernels.cpu.runtime.operands import NATIVE
from sparsum._kernels.cpu.runtime.variants import once_worthwhile
from sparsum._kernels.cpu.structure import (
    assembly,
    best,
    coins,
    columns,
    keys,
    kronecker,
    lookups,
    merge,
    rows,
    segments,
    slices,
    sort,
    topk,
    transpose,
)
from sparsum._kernels.cpu.structure.coalesce import assemble_few, coalesce_few

_coalesce_few = once_worthwhile(coalesce_few, PORTABLE.coalesce)
_assemble_few = once_worthwhile(assemble_few, PORTABLE.assemble)


def _exact(kernel: Any) -> Any:
    """A kernel that gives its portable twin's bits, so the twin can stand in until compiling pays."""
    return staticmethod(once_worthwhile(kernel, getattr(Backend, kernel.__name__)))


class CpuBackend(Backend):
    def analyse(self, rows: Compressed, columns: int) -> Analysis:
        return CpuAnalysis(self, rows, columns)

    def coalesce(self, coords: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Order, Order]:
        if coords.shape[1] <= sort.MOST_FOR_ONE_BUCKET:
            return _coalesce_few(coords, shape, dtype)
        return super().coalesce(coords, shape, dtype)

    def assemble(
        self, coords: Tensor, values: Tensor, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor] | None:
        if coords.shape[1] <= sort.MOST_FOR_ONE_BUCKET and values.dtype in NATIVE:
            return _assemble_few(coords, values, shape, dtype)
        return super().assemble(coords, values, shape, dtype)

    def bind_sum_runs(self, values: Tensor, order: Order, ptr: Tensor) -> Bound:
        if order is not None and values.dtype in NATIVE:
            return assembly.bind_sum_runs(values, order, ptr)
        return super().bind_sum_runs(values, order, ptr)

    contract = staticmethod(tiles.contract)
    entry_dots = staticmethod(gathered.entry_dots)
    entry_sums = staticmethod(gathered.entry_sums)
    masked_spgemm = staticmethod(masked_spgemm.masked_spgemm)
    scatter_sum = staticmethod(segments.scatter_sum)
    sddmm = staticmethod(unanalysed_sddmm)
    segment_reduce = staticmethod(segments.segment_reduce)
    spgemm_values = staticmethod(spgemm.spgemm_values)
    spgemm = staticmethod(spgemm_topk.whole_or_topk)
    spmm = staticmethod(unanalysed_spmm)

    best_in_rows = _exact(best.best_in_rows)
    random_bits = _exact(coins.random_bits)
    throw_coins = _exact(coins.throw_coins)
    keep_entries = _exact(columns.keep_entries)
    take_columns = _exact(columns.take_columns)
    linearize = _exact(keys.linearize)
    unique_keys = _exact(keys.unique_keys)
    unravel = _exact(keys.unravel)
    kronecker = _exact(kronecker.kronecker)
    checked_index = _exact(lookups.checked_index)
    checked_lines = _exact(lookups.checked_lines)
    extents = _exact(lookups.extents)
    find_diagonal = _exact(lookups.find_diagonal)
    find_entries = _exact(lookups.find_entries)
    merge_add = _exact(merge.merge_add)
    merge = _exact(merge.merge)
    compress_rows = _exact(rows.compress_rows)
    expand_rows = _exact(rows.expand_rows)
    count_nonzero = _exact(segments.count_nonzero)
    densify = _exact(segments.densify)
    gather = _exact(segments.gather)
    scatter = _exact(segments.scatter)
    sum_runs = _exact(segments.sum_runs)
    slice_columns = _exact(slices.slice_columns)
    slice_rows = _exact(slices.slice_rows)
    stack_rows = _exact(slices.stack_rows)
    take_rows = _exact(slices.take_rows)
    take_triangle = _exact(slices.take_triangle)
    sort_keys = _exact(sort.sort_keys)
    sort_rows = _exact(sort.sort_rows)
    top_of_rows = _exact(topk.top_of_rows)
    transpose = _exact(transpose.transpose)
