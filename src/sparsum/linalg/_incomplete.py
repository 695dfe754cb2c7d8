"""Incomplete factors without fill, as a preconditioner: ILU(0), which for a Hermitian matrix is IC(0)."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._ops.create.generate import diags
from sparsum._tensor import SparseTensor, eager_only, values_of
from sparsum.linalg import _checks as checks
from sparsum.linalg._approximate_inverse import ApproximateInverse, set_up
from sparsum.linalg._layout import noise

# Where elimination breaks down, these shares of each row's size are added to the diagonal in turn, after Manteuffel.
# The last makes the diagonal dominant, and then it cannot.
SHIFTS = (0, 1e-3, 4e-3, 0.016, 0.064, 0.25, 2)
# A matrix is Hermitian if it differs from its adjoint by no more than this many roundings of the diagonal.
ROUNDINGS = 64
# Substitution can grow exponentially. Factors are unstable if both M A and A M stretch a vector by more than this.
MOST_GROWTH = 1e4


class Factors(NamedTuple):
    """L D U. The triangles are CSR arrays without their unit diagonals."""

    lower: tuple[Tensor, Tensor, Tensor]
    inverse_pivots: Tensor
    upper: tuple[Tensor, Tensor, Tensor]

    def solve(self, b: Tensor, transposed: bool = False) -> Tensor:
        from sparsum._kernels.host.triangular import solve_triangular

        first, second = (self.upper, self.lower) if transposed else (self.lower, self.upper)
        x = solve_triangular(*first, b, upper=transposed, unit=True, transposed=transposed)
        x.mul_(self.inverse_pivots if b.dim() == 1 else self.inverse_pivots[:, None])
        return solve_triangular(*second, x, upper=not transposed, unit=True, transposed=transposed)


def _arrays(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    ptr, idx = matrix._pattern.arrays
    return ptr, idx, values_of(matrix)


def _factors(A: Any, addition: Tensor, least: Tensor, is_definite: bool) -> Factors | None:
    from sparsum._kernels.host.incomplete import eliminate

    work = (A + diags(addition)).tocsr()
    inverse_pivots = eliminate(*_arrays(work), least, is_definite)
    if inverse_pivots is None or not (values_of(work).isfinite().all() and inverse_pivots.isfinite().all()):
        return None
    return Factors(_arrays(work.tril(-1)), inverse_pivots, _arrays(work.triu(1)))


def _is_stable(A: Any, factors: Factors) -> bool:
    """One product is blind to the units of the rows, and the other to those of the columns."""
    probe = noise(A.shape[0], 0).to(A.dtype)
    return bool(
        factors.solve(A @ probe).abs().max() < MOST_GROWTH or (A @ factors.solve(probe)).abs().max() < MOST_GROWTH
    )


def _factor(A: Any) -> tuple[Factors, bool, float]:
    """The factors, whether they are Cholesky's, and the shift that they needed."""
    sizes, diagonal = A.abs(), A.diagonal()
    eps, sums = torch.finfo(A.dtype).eps, sizes @ torch.ones_like(diagonal.real)
    # An empty row, as of a graph's isolated node, gets a pivot in the units of the largest.
    filler = torch.where(sums == 0, float(sums.max()) or 1, sums.new_zeros(()))
    diagonal = diagonal + filler
    is_definite = bool((diagonal.real > 0).all())
    if is_definite:
        roots, adjoint = diagonal.real.sqrt(), A.mH
        is_definite = bool(((A - adjoint).abs() @ roots.reciprocal() <= ROUNDINGS * eps * roots).all())
    if is_definite:
        A, steps = A / 2 + adjoint / 2, sizes @ roots.reciprocal() * roots
    else:
        steps = sums * torch.where(diagonal == 0, 1, diagonal.sgn())
    for shift in SHIFTS:
        # A pivot must keep half its digits through the cancellation.
        addition = (filler + shift * steps).to(A.dtype)
        factors = _factors(A, addition, eps**0.5 * diagonal.abs(), is_definite)
        if factors and (is_definite or shift == SHIFTS[-1] or _is_stable(A, factors)):
            return factors, is_definite, shift
    raise checks.LinAlgError(f"the incomplete factors leave the range of {A.dtype}: scale the matrix")


class IncompleteFactors(ApproximateInverse):
    """Those of a matrix as it was when `ilu` saw it. They are kept and applied on the host."""

    def __init__(self, matrix: SparseTensor) -> None:
        super().__init__(matrix)
        A = matrix.detach().to(CPU)
        assert isinstance(A, SparseTensor)
        if not values_of(A).isfinite().all():
            raise checks.not_finite("A")
        found: tuple[Factors | None, bool, float] = _factor(A.tocsr()) if A.shape[0] else (None, True, 0)
        self._factors, self._is_cholesky, self._shift = found

    def _apply(self, b: Tensor, is_adjoint: bool = False) -> Tensor:
        if self._factors is None or not b.numel():
            return b.clone()
        if is_adjoint and not self._is_cholesky:
            return self._factors.solve(b.to(CPU).conj(), transposed=True).conj_physical().to(b)
        return self._factors.solve(b.to(CPU)).to(b)

    def __repr__(self) -> str:
        kind = "Cholesky" if self._is_cholesky else "LU"
        return f"IncompleteFactors({kind}, shape={self.shape}, dtype={self.dtype}, shift={self._shift})"


@eager_only
def ilu(A: Any) -> IncompleteFactors:
    """Incomplete LU factors on A's own pattern, to pass as `M`, for what multigrid does not suit.

    A Hermitian matrix with a positive diagonal gets incomplete Cholesky factors, which `cg` can use.
    If elimination breaks down, it starts again with a larger diagonal.

    Args:
        A: A square sparse matrix, real or complex. If it is distributed, each rank factors its diagonal block.
    """
    if checks.is_distributed(A):
        from sparsum.linalg._split_preconditioners import of_distributed

        return cast(IncompleteFactors, of_distributed("ilu", A))
    matrix = checks.square_matrix("ilu", A)
    return set_up("ilu", matrix, lambda: IncompleteFactors(matrix))
