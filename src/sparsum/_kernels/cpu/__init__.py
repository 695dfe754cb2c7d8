"""Kernels in Numba, on PyTorch's thread pool. The portable back end states their contracts."""

from sparsum._kernels.cpu.gathered import entry_dots, entry_sums
from sparsum._kernels.cpu.keys import linearize, unique_keys, unravel
from sparsum._kernels.cpu.masked_spgemm import masked_spgemm
from sparsum._kernels.cpu.merge import merge, merge_add
from sparsum._kernels.cpu.row_notes import row_notes
from sparsum._kernels.cpu.rows import compress_rows, expand_rows
from sparsum._kernels.cpu.sddmm import sddmm
from sparsum._kernels.cpu.segments import gather, scatter, scatter_sum, segment_reduce
from sparsum._kernels.cpu.slices import slice_columns, take_rows
from sparsum._kernels.cpu.sort import sort_keys
from sparsum._kernels.cpu.spgemm import spgemm, spgemm_values
from sparsum._kernels.cpu.spmm import spmm
from sparsum._kernels.cpu.spmm_argmax import spmm_argmax
from sparsum._kernels.cpu.tiles import contract
from sparsum._kernels.cpu.transpose import transpose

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
