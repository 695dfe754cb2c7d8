"""Direct solves: factor once, and substitute for each right-hand side and each gradient."""

from typing import Any, Literal

import torch
from torch import Tensor

from sparsum._autograd.primitive import is_differentiated, is_traced
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, eager_only, values_of, wrap
from sparsum._torch import transforms_active
from sparsum.linalg import _checks as checks
from sparsum.linalg._direct import determinant, sampling
from sparsum.linalg._direct.batches import solve_batch
from sparsum.linalg._direct.factoring import Factoring


def as_scipy(pattern: Pattern, values: Tensor) -> Any:
    return wrap(pattern, values.detach()).to_scipy().tocsc()


class Factorization:
    """The factors of a matrix as it was when it was factored. Calling this solves, so it can precondition."""

    def __init__(self, matrix: SparseTensor, check_condition: bool, is_definite: bool) -> None:
        self._values = values = values_of(matrix).clone()
        self._factoring = Factoring(matrix._pattern, check_condition, is_definite)
        self._system = self._factoring.system()
        self._operand = checks.Operand(matrix._pattern.shape, values.dtype, values.device)
        # The factors themselves, for solves that nothing records.
        self._factors = None if transforms_active() or is_traced(values) else self._factoring.factors(values)
        if self._factors is None:
            self.solve(values.new_empty(matrix.shape[0], 0))

    @eager_only
    def solve(self, b: Tensor, *, trans: Literal["N", "T", "H"] = "N") -> Tensor:
        """x with `A @ x == b`, for b of shape (n,) or (n, k). `trans="T"` solves with A.T, and "H" with A.mH."""
        if trans not in ("N", "T", "H"):
            raise ValueError(f'trans must be "N", "T" or "H", not {trans!r}')
        b, flip = (
            b if type(b) is Tensor and b.layout is torch.strided else checks.dense_operand("solve", b),
            trans != "N",
        )
        checks.check_right_side(self._operand, b)
        if trans == "H":
            return self.solve(b.conj(), trans="T").conj_physical()
        if self._factors is None or is_differentiated(self._values, b) or is_traced(b):
            return self._system.solve(int(flip), self._values, b)
        if b.dim() == 1:
            return self._factors.solve(int(flip), b.unsqueeze(1)).squeeze(1)
        return self._factors.solve(int(flip), b)

    __call__ = solve

    @eager_only
    def logdet(self) -> Tensor:
        """`torch.logdet(A)`, from these factors. Its gradient is `inv(A).mH` on A's pattern."""
        return determinant.logdet(*determinant.slogdet(self._factoring, self._values))

    @eager_only
    def selected_inverse(self) -> SparseTensor:
        """The entries of `inv(A)` on A's pattern, with no dense inverse. Its diagonal holds a Gaussian's variances."""
        return wrap(self._factoring.pattern, determinant.selected_inverse(self._factoring, self._values))

    @eager_only
    def correlate(self, z: Tensor) -> Tensor:
        """Turn white noise into samples whose covariance is `inv(A)`, for a positive definite A.

        Args:
            z: Independent numbers of variance 1, of shape (n,) or (n, k), with A's dtype and device.
        """
        z = checks.dense_operand("correlate", z, "z")
        checks.check_right_side(self._operand, z, "z")
        return sampling.correlate(self._factoring, self._values, z)

    def __repr__(self) -> str:
        return f"Factorization(shape={self._operand.shape}, dtype={self._operand.dtype})"


@eager_only
def factorize(A: Tensor, *, check_condition: bool = True) -> Factorization:
    """Factor a square sparse matrix once: by Cholesky's method if it is positive definite, and otherwise by LU.

    Raises torch.linalg.LinAlgError if A is singular to the precision of its dtype.
    """
    return Factorization(checks.square_matrix("factorize", A), check_condition, is_definite=False)


@eager_only
def cholesky(A: Tensor, *, check_condition: bool = True) -> Factorization:
    """As `factorize`, for a matrix that must be symmetric or Hermitian, and positive definite.

    Raises torch.linalg.LinAlgError, which names a row, if it is not.
    """
    return Factorization(checks.square_matrix("cholesky", A), check_condition, is_definite=True)


@eager_only
def solve_from(A: SparseTensor, b: Tensor, left: bool, check_condition: bool = True) -> Tensor:
    """A X = B if `left`, and otherwise X A = B."""
    return solve_batch(A, b, left, lambda pattern: Factoring(pattern, check_condition).system())


@eager_only
def solve(A: Tensor, b: Tensor, *, check_condition: bool = True) -> Tensor:
    """x with `A @ x == b`, by sparse Cholesky or LU. Shapes are those of `torch.linalg.solve`, and x is dense.

    The gradients reuse the factors, and A's lies on its pattern. Raises torch.linalg.LinAlgError if A is singular
    to the precision of its dtype.
    """
    A, b = checks.square_matrix("solve", A, batched=True), checks.dense_operand("solve", b)
    if b.shape == A.shape[:-1] or b.shape == A.shape[-1:]:
        return solve_from(A, b.unsqueeze(-1), True, check_condition).squeeze(-1)
    return solve_from(A, b, True, check_condition)
