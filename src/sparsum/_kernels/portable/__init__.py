"""Kernels in plain torch: any device and dtype, and the reference for the other back ends."""

from sparsum._kernels.portable.contractions import contract, entry_dots, entry_sums
from sparsum._kernels.portable.products import (
    masked_spgemm,
    row_notes,
    sddmm,
    spgemm,
    spgemm_values,
    spmm,
    spmm_argmax,
)
from sparsum._kernels.portable.segments import gather, scatter, scatter_sum, segment_reduce
from sparsum._kernels.portable.slices import slice_columns, take_rows
from sparsum._kernels.portable.structure import (
    compress_rows,
    expand_rows,
    linearize,
    merge,
    merge_add,
    sort_keys,
    transpose,
    unique_keys,
    unravel,
)

__all__ = [
    "compress_rows",
    "contract",
    "entry_dots",
    "entry_sums",
    "expand_rows",
    "gather",
    "linearize",
    "masked_spgemm",
    "merge",
    "merge_add",
    "row_notes",
    "scatter",
    "scatter_sum",
    "sddmm",
    "segment_reduce",
    "slice_columns",
    "sort_keys",
    "spgemm",
    "spgemm_values",
    "spmm",
    "spmm_argmax",
    "take_rows",
    "transpose",
    "unique_keys",
    "unravel",
]
