"""Algebraic multigrid as a preconditioner."""

from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._tensor import SparseTensor, eager_only
from sparsum.linalg import _checks as checks
from sparsum.linalg._approximate_inverse import ApproximateInverse, set_up
from sparsum.linalg._multigrid import nodes
from sparsum.linalg._multigrid.cycle import v_cycle
from sparsum.linalg._multigrid.hierarchy import Hierarchy, build_hierarchy
from sparsum.linalg._multigrid.matrices import Matrix

# A vector whose size is within this power of two of 1 stays far inside single precision's range through the cycle.
SAFE_EXPONENT = 40


class Multigrid(ApproximateInverse):
    """One V-cycle for a matrix as it was when `amg` saw it. It is symmetric and positive definite."""

    def __init__(self, matrix: SparseTensor, near_null: Tensor | None) -> None:
        super().__init__(matrix)
        self._hierarchy = _hierarchy(Matrix.of(matrix), near_null)

    @property
    def nbytes(self) -> int:
        """The bytes of its levels, less the index arrays that it shares with A."""
        return self._hierarchy.nbytes

    def _apply(self, b: Tensor, is_adjoint: bool = False) -> Tensor:
        if not b.numel():
            return b.clone()
        scale, levels, solve_coarsest, dtype, *_ = self._hierarchy
        scale = scale if b.dim() == 1 else scale[:, None]
        x = torch.mul(b, scale, out=arrays.empty(b.dtype, *b.shape, device=b.device))
        low, high = x.aminmax() if x.numel() == len(x) else x.aminmax(dim=0)
        unit = torch.maximum(high, -low)
        if unit.log2().abs().max() < SAFE_EXPONENT:
            return x.copy_(v_cycle(levels, solve_coarsest, arrays.copy(x, dtype))).mul_(scale)
        # Each column is brought to a size of 1. One that is not finite gives NaN, and spares the others.
        unit = unit.clamp_(min=torch.finfo(b.dtype).tiny).where(unit.isfinite(), torch.nan)
        rounded = arrays.copy(x.div_(unit).nan_to_num_(), dtype)
        return x.copy_(v_cycle(levels, solve_coarsest, rounded)).mul_(scale).mul_(unit)

    def __repr__(self) -> str:
        sizes, method = self._hierarchy.sizes, self._hierarchy.method
        complexity = sum(entries for _, entries in sizes) / sizes[0][1] if sizes[0][1] else 1
        lines = [
            f"Multigrid(shape={self.shape}, dtype={self.dtype}, operator complexity {complexity:.2f})",
            f"{'level':>5} {'rows':>13} {'entries':>15}",
            *(f"{level:>5} {rows:>13,} {entries:>15,}" for level, (rows, entries) in enumerate(sizes)),
        ]
        return "\n".join(lines) + f"  {method}"


def _hierarchy(A: Matrix, near_null: Tensor | None) -> Hierarchy:
    rows = A.shape[0]
    if not rows:
        return Hierarchy(A.values, [], torch.clone, A.values.dtype, [(0, 0)], "empty", 0)
    if near_null is None:
        size = nodes.size_from_pattern(A.pattern)
        modes = nodes.translations(rows, size)
    else:
        modes = near_null.detach().to(arrays.CPU, torch.float64).reshape(rows, -1)
        if not modes.isfinite().all():
            raise checks.not_finite("near_null")
        if not (largest := modes.abs().amax(0)).all():
            raise ValueError(f"column {int(largest.argmin())} of near_null is zero: leave it out")
        modes = modes / largest
        size = nodes.size_from_modes(modes)
        if size == 1 and modes.shape[1] > 1:
            size = nodes.size_from_pattern(A.pattern)
    return build_hierarchy(A, modes, torch.arange(rows, device=arrays.CPU) // size if size > 1 else None)


def _checked_near_null(near_null: Any, rows: int) -> Tensor:
    modes = checks.dense_operand("amg", near_null, "near_null")
    if modes.dim() not in (1, 2) or len(modes) != rows or 0 in modes.shape[1:]:
        raise RuntimeError(f"near_null must have the shape ({rows},) or ({rows}, k), not {tuple(modes.shape)}")
    if modes.is_complex():
        raise RuntimeError(f"near_null must be real, not {modes.dtype}: pass its real and imaginary parts as columns")
    return modes


@eager_only
def amg(A: Tensor, *, near_null: Tensor | None = None) -> Multigrid:
    """An algebraic multigrid preconditioner, by smoothed aggregation, to pass as `M`. Printing it shows its levels.

    It suits diffusion, elasticity and graph Laplacians, where the iterations then hardly grow with the size.

    Args:
        A: A real sparse matrix that is symmetric and positive definite or semidefinite.
        near_null: Of shape (n,) or (n, k): vectors that A, without its boundary conditions, takes to nearly zero.
            By default the constant. For elasticity, pass the rigid motions.
    """
    matrix = checks.square_matrix("amg", A)
    if matrix.is_complex():
        raise NotImplementedError(f'amg needs a real matrix, but A is {matrix.dtype}: use M="ilu"')
    modes = None if near_null is None else _checked_near_null(near_null, matrix.shape[0])
    return set_up("amg", matrix, lambda: Multigrid(matrix, modes))
