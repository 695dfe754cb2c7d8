"""Kernels in Triton, for products with dense arrays and for segments. The portable ones do the rest."""

from sparsum._kernels.backend import Backend
from sparsum._kernels.cuda import kernels, schedule


class CudaBackend(Backend):
    sorts_to_scatter = True  # There are no floating-point atomics.
    strategies = schedule.STRATEGIES

    entry_dots = staticmethod(kernels.entry_dots)
    entry_sums = staticmethod(kernels.entry_sums)
    scatter_sum = staticmethod(kernels.scatter_sum)
    sddmm = staticmethod(kernels.sddmm)
    segment_reduce = staticmethod(kernels.segment_reduce)
    spmm = staticmethod(kernels.spmm)
    sum_runs = staticmethod(kernels.sum_runs)
