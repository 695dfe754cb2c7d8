"""Kernels in Numba, on PyTorch's thread pool. The portable back end states their contracts."""

from sparsum._kernels.cpu.products.gathered import entry_dots, entry_sums
from sparsum._kernels.cpu.products.masked_spgemm import masked_spgemm
from sparsum._kernels.cpu.products.sddmm import sddmm
from sparsum._kernels.cpu.products.spgemm import spgemm, spgemm_values
from sparsum._kernels.cpu.products.spmm import spmm
from sparsum._kernels.cpu.products.spmm_argmax import spmm_argmax
from sparsum._kernels.cpu.products.spmv_analysis import row_notes
from sparsum._kernels.cpu.products.tiles import contract
from sparsum._kernels.cpu.structure.keys import linearize, unique_keys, unravel
from sparsum._kernels.cpu.structure.merge import merge, merge_add
from sparsum._kernels.cpu.structure.rows import compress_rows, expand_rows
from sparsum._kernels.cpu.structure.segments import gather, scatter, scatter_sum, segment_reduce
from sparsum._kernels.cpu.structure.slices import slice_columns, take_rows
from sparsum._kernels.cpu.structure.sort import sort_keys
from sparsum._kernels.cpu.structure.transpose import transpose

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
