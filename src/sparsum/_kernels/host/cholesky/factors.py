"""A finished factor, and what can be asked of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsum._kernels.host.cholesky.complex_pairs import complex_rows, complex_values, paired_rows, paired_values
from sparsum._kernels.host.cholesky.inverse import selected_inverse
from sparsum._kernels.host.cholesky.numeric import NotDefiniteError, factor_values
from sparsum._kernels.host.cholesky.solve import BACKWARD, FORWARD, solve
from sparsum._kernels.host.cholesky.symbolic import Symbolic

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(frozen=True, eq=False)
class Factor:
    """L with P A P^T = L L^H. `values` are the panels of the real matrix that is A or stands for it."""

    symbolic: Symbolic
    dtype: torch.dtype
    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def _real(self) -> Symbolic:
        return self.symbolic.paired if self.dtype.is_complex else self.symbolic

    def _sweep(self, b: Tensor, directions: int) -> Tensor:
        if b.ndim != 2 or b.shape[0] != self.symbolic.n or b.dtype != self.dtype or not b.is_cpu:
            raise ValueError(
                f"expected [{self.symbolic.n}, k] of {self.dtype} on the CPU, "
                f"not {list(b.shape)} of {b.dtype} on {b.device}"
            )
        if self.dtype.is_complex:
            return complex_rows(solve(self._real, self.values, paired_rows(b), directions))
        return solve(self.symbolic, self.values, b.resolve_neg().contiguous(), directions)

    def solve(self, b: Tensor) -> Tensor:
        return self._sweep(b, FORWARD | BACKWARD)

    def correlate(self, z: Tensor) -> Tensor:
        """P^T L^-H P z, whose covariance is inv(A) if z is white noise."""
        return self._sweep(z, BACKWARD)

    def correlate_adjoint(self, y: Tensor) -> Tensor:
        return self._sweep(y, FORWARD)

    def diagonal(self) -> Tensor:
        """L's diagonal, which is real, in A's numbering."""
        return self.values.index_select(0, self._real.diagonal_places[:: 1 + self.dtype.is_complex])

    def selected_inverse(self) -> Tensor:
        """inv(A) at A's entries, in their order. While it runs, it takes as much memory again as the factor."""
        inverse = selected_inverse(self._real, self.values)
        return complex_values(self.symbolic.graph, inverse) if self.dtype.is_complex else inverse


def factor(symbolic: Symbolic, values: Tensor, progress: Callable[[float], object] | None = None) -> Factor:
    """Factor the Hermitian matrix with these values. `progress` hears the fraction done after each launch."""
    if values.shape != symbolic.graph.idx.shape or values.dtype not in _DTYPES or not values.is_cpu:
        raise ValueError(
            f"expected {len(symbolic.graph.idx)} values of single or double precision on the CPU, "
            f"not {list(values.shape)} of {values.dtype} on {values.device}"
        )
    values = values.detach()
    if not values.is_complex():
        return Factor(symbolic, values.dtype, factor_values(symbolic, values.resolve_neg().contiguous(), progress))
    try:
        panels = factor_values(symbolic.paired, paired_values(symbolic.graph, values), progress)
    except NotDefiniteError as error:
        raise NotDefiniteError(error.row // 2) from None
    return Factor(symbolic, values.dtype, panels)
