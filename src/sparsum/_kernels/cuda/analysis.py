"""Products that are bound to a pattern once, so that a later call costs the host only its launches."""

import functools
from collections.abc import Callable, Hashable

from torch import Tensor

from sparsum._kernels.backend import Analysis, Bound
from sparsum._kernels.cuda import kernels, schedule
from sparsum._kernels.cuda.factors import ACCUMULATORS, VECTOR_BYTES, is_stored
from sparsum._kernels.semirings import LOG, Semiring


def _has_kernel(a: Tensor, b: Tensor) -> bool:
    return a.dtype in ACCUMULATORS and is_stored(a) and is_stored(b)


def _for_each_alignment(bind: Callable[[Tensor, Tensor], Bound]) -> Bound:
    """Operands of one layout may still lie anywhere, and a kernel is compiled for whether they are aligned."""
    variants: dict[Hashable, Bound] = {}

    def run(a: Tensor, b: Tensor) -> Tensor:
        key = not a.data_ptr() % VECTOR_BYTES, not b.data_ptr() % VECTOR_BYTES, schedule.forced
        if (bound := variants.get(key)) is None:
            bound = variants[key] = bind(a, b)
        return bound(a, b)

    return run


class CudaAnalysis(Analysis):
    def spmm(self, values: Tensor, dense: Tensor, ring: Semiring | None = None) -> Bound:
        if ring is LOG or not _has_kernel(values, dense):
            return super().spmm(values, dense, ring)
        return _for_each_alignment(functools.partial(kernels.bind_spmm, self.rows, ring))

    def sddmm(self, left: Tensor, right: Tensor) -> Bound:
        if not _has_kernel(left, right):
            return super().sddmm(left, right)
        return _for_each_alignment(functools.partial(kernels.bind_sddmm, self.rows.ptr, self.rows.idx))
