"""Algebraic multigrid as a preconditioner."""

from typing import Any, cast

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, eager_only
from sparsum.linalg import _checks as checks
from sparsum.linalg._approximate_inverse import ApproximateInverse, set_up
from sparsum.linalg._multigrid import nodes
from sparsum.linalg._multigrid.cycle import v_cycle
from sparsum.linalg._multigrid.hierarchy import Hierarchy, build_hierarchy
from sparsum.linalg._multigrid.matrices import Matrix
from sparsum.linalg._multigrid.unknowns import Unknowns

# A vector whose size is within this power of two of 1 stays far inside single precision's range through the cycle.
SAFE_EXPONENT = 40


class Multigrid(ApproximateInverse):
    """One V-cycle for a matrix as it was when `amg` saw it. It is symmetric and positive definite."""

    def __init__(self, matrix: SparseTensor, hierarchy: Hierarchy) -> None:
        super().__init__(matrix)
        self._hierarchy, self.shape = hierarchy, (hierarchy.unknowns.extent,) * 2

    @property
    def nbytes(self) -> int:
        """The bytes of its levels, less the index arrays that it shares with A."""
        return self._hierarchy.nbytes

    def _apply(self, b: Tensor, is_adjoint: bool = False) -> Tensor:
        scale, levels, solve_coarsest, dtype, unknowns, *_ = self._hierarchy
        if not unknowns.extent or 0 in b.shape[1:]:
            return b.clone()

        def cycled(x: Tensor) -> Tensor:
            return x.copy_(unknowns.own(v_cycle(levels, solve_coarsest, unknowns.padded(x, dtype)))).mul_(scale)

        scale = scale if b.dim() == 1 else scale[:, None]
        x = torch.mul(b, scale, out=arrays.empty(b.dtype, *b.shape, device=b.device))
        seen = x if len(x) else x.new_zeros(1, *x.shape[1:])
        low, high = seen.aminmax() if seen.numel() == len(seen) else seen.aminmax(dim=0)
        unit = unknowns.over_ranks(torch.maximum(high, -low), torch.maximum)
        if unit.log2().abs().max() < SAFE_EXPONENT:
            return cycled(x)
        # Each column is brought to a size of 1. One that is not finite gives NaN, and spares the others.
        unit = unit.clamp_(min=torch.finfo(b.dtype).tiny).where(unit.isfinite(), torch.nan)
        return cycled(x.div_(unit).nan_to_num_()).mul_(unit)

    def __repr__(self) -> str:
        sizes, method = self._hierarchy.sizes, self._hierarchy.method
        complexity = sum(entries for _, entries in sizes) / sizes[0][1] if sizes[0][1] else 1
        lines = [
            f"Multigrid(shape={self.shape}, dtype={self.dtype}, operator complexity {complexity:.2f})",
            f"{'level':>5} {'rows':>13} {'entries':>15}",
            *(f"{level:>5} {rows:>13,} {entries:>15,}" for level, (rows, entries) in enumerate(sizes)),
        ]
        return "\n".join(lines) + f"  {method}"


def modes_and_node_size(pattern: Pattern, near_null: Tensor | None, unknowns: Unknowns) -> tuple[Tensor, int]:
    """For this rank's rows."""
    if near_null is None:
        size = nodes.size_from_pattern(pattern, unknowns)
        return nodes.translations(pattern.shape[0], size, unknowns.start), size
    modes = near_null.detach().to(arrays.CPU, torch.float64)
    modes = modes if modes.dim() == 2 else modes[:, None]
    largest = unknowns.over_ranks(modes.abs().amax(0) if len(modes) else modes.sum(0), torch.maximum)
    if not largest.isfinite().all():
        raise checks.not_finite("near_null")
    if not largest.all():
        raise ValueError(f"column {int(largest.argmin())} of near_null is zero: leave it out")
    modes = modes / largest
    size = nodes.size_from_modes(modes, unknowns)
    return modes, nodes.size_from_pattern(pattern, unknowns) if size == 1 and modes.shape[1] > 1 else size


def whole_multigrid(matrix: SparseTensor, near_null: Tensor | None) -> Multigrid:
    A, rows = Matrix.of(matrix), matrix.shape[0]
    unknowns = Unknowns(rows)
    if not rows:
        return Multigrid(matrix, Hierarchy(A.values, [], torch.clone, A.values.dtype, unknowns, [(0, 0)], "empty", 0))
    modes, size = modes_and_node_size(A.pattern, near_null, unknowns)
    labels = torch.arange(rows, device=arrays.CPU) // size if size > 1 else None
    return Multigrid(matrix, build_hierarchy(A, modes, labels, unknowns))


def checked_near_null(modes: Any, rows: int) -> Any:
    if modes.ndim not in (1, 2) or len(modes) != rows or 0 in modes.shape[1:]:
        raise RuntimeError(f"near_null must have the shape ({rows},) or ({rows}, k), not {tuple(modes.shape)}")
    if modes.dtype.is_complex:
        raise RuntimeError(f"near_null must be real, not {modes.dtype}: pass its real and imaginary parts as columns")
    return modes


@eager_only
def amg(A: Any, *, near_null: Any = None) -> Multigrid:
    """An algebraic multigrid preconditioner, by smoothed aggregation, to pass as `M`. Printing it shows its levels.

    It suits diffusion, elasticity and graph Laplacians, where the iterations then hardly grow with the size.

    Args:
        A: A real sparse matrix that is symmetric and positive definite or semidefinite. It may be distributed.
        near_null: Of shape (n,) or (n, k): vectors that A, without its boundary conditions, takes to nearly zero.
            By default the constant. For elasticity, pass the rigid motions. Beside a distributed A it may be split.
    """
    if checks.is_distributed(A):
        from sparsum.linalg._split_preconditioners import of_distributed

        return cast(Multigrid, of_distributed("amg", A, near_null))
    matrix = checks.square_matrix("amg", A)
    checks.require_real_for_amg(matrix)
    if near_null is not None:
        near_null = checked_near_null(checks.dense_operand("amg", near_null, "near_null"), matrix.shape[0])
    return set_up("amg", matrix, lambda: whole_multigrid(matrix, near_null))
