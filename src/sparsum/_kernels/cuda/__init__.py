"""Kernels in Triton, for products with dense arrays and for segments. The portable ones do the rest."""

from sparsum._kernels.backend import Analysis, Backend, Compressed
from sparsum._kernels.cuda import kernels, schedule
from sparsum._kernels.cuda.analysis import CudaAnalysis


class CudaBackend(Backend):
    sorts_to_scatter = True  # There are no floating-point atomics.
    strategies = schedule.STRATEGIES

    def analyse(self, rows: Compressed, columns: int) -> Analysis:
        return CudaAnalysis(self, rows, columns)

    entry_dots = staticmethod(kernels.entry_dots)
    entry_sums = staticmethod(kernels.entry_sums)
    scatter_sum = staticmethod(kernels.scatter_sum)
    sddmm = staticmethod(kernels.sddmm)
    segment_reduce = staticmethod(kernels.segment_reduce)
    spmm = staticmethod(kernels.spmm)
    sum_runs = staticmethod(kernels.sum_runs)
