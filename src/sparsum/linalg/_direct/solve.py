"""Direct solves: factor once, and substitute for each right-hand side and each gradient."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

from sparsum._ops.product.matmul import block_diagonal
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, eager_only, values_of, wrap
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import Solver, System
from sparsum.linalg._direct.lu import LU, check_size, singular
from sparsum.linalg._layout import Layout


def as_scipy(pattern: Pattern, values: Tensor) -> Any:
    return wrap(pattern, values.detach()).to_scipy().tocsc()


def _factor(pattern: Pattern, is_triangular: bool, values: Tensor) -> Solver:
    size = pattern.shape[0]
    if pattern.nnz < size:
        raise singular(f"it has {size} rows but only {pattern.nnz} entries")
    if size == 0:
        return lambda flip, b, is_derivative: b.clone()
    check_size(size, pattern.nnz, values.element_size())  # Before the copies that LU is given.
    factors = LU(as_scipy(pattern, values), is_triangular)

    def substitute(flip: int, b: Tensor, is_derivative: bool) -> Tensor:
        x = torch.empty_like(b, memory_format=torch.contiguous_format)
        return x.copy_(torch.from_numpy(factors.solve(flip, b.numpy(force=True)))) if b.numel() else x

    return substitute


def _system(pattern: Pattern, is_triangular: bool = False) -> System:
    return System(Layout(pattern), functools.partial(_factor, pattern, is_triangular))


class Factorization:
    """The LU factors of a matrix as it was when `factorize` saw it. Calling this solves, so it can precondition."""

    def __init__(self, matrix: SparseTensor) -> None:
        self._matrix, self._values = matrix.detach(), values_of(matrix).clone()
        self._system = _system(matrix._pattern)
        self.solve(torch.empty(matrix.shape[0], 0, dtype=matrix.dtype, device=matrix.device))

    @eager_only
    def solve(self, b: Tensor, *, trans: Literal["N", "T", "H"] = "N") -> Tensor:
        """x with `A @ x == b`, for b of shape (n,) or (n, k). `trans="T"` solves with A.T, and "H" with A.mH."""
        if trans not in ("N", "T", "H"):
            raise ValueError(f'trans must be "N", "T" or "H", not {trans!r}')
        b = checks.dense_operand("solve", b)
        checks.check_right_side(self._matrix, b)
        if trans == "H":
            return self._system.solve(1, self._values, b.conj()).conj_physical()
        return self._system.solve(int(trans == "T"), self._values, b)

    __call__ = solve

    def __repr__(self) -> str:
        return f"Factorization(shape={tuple(self._matrix.shape)}, dtype={self._matrix.dtype})"


@eager_only
def factorize(A: Tensor) -> Factorization:
    """Factor a square sparse matrix once, for many calls of `.solve(b, trans="N")` and for their gradients.

    Raises torch.linalg.LinAlgError if A is singular to the precision of its dtype.
    """
    return Factorization(checks.square_matrix("factorize", A))


def solve_batch(A: SparseTensor, b: Tensor, left: bool = True, is_triangular: bool = False) -> Tensor:
    """A X = B, or X A = B, with torch's broadcasting. A batch of matrices is solved as the blocks of one."""
    checks.check_like(A, b, "b")
    size = A.shape[-1]
    if b.dim() < 2 or b.shape[-2 if left else -1] != size:
        raise RuntimeError(
            f"the right-hand side must have {size} {'rows' if left else 'columns'} to match A, "
            f"but has the shape {tuple(b.shape)}"
        )
    b = b if left else b.mT
    if A.dim() == 2:
        columns = b.movedim(-2, 0)
        x = _system(A._pattern, is_triangular).solve(int(not left), values_of(A), columns.flatten(1))
        x = x.view(columns.shape).movedim(0, -2)
    else:
        batch = torch.broadcast_shapes(A.shape[:-2], b.shape[:-2])
        blocks, b = A.expand(*batch, -1, -1).flatten(0, -3), b.expand(*batch, -1, -1)
        assert isinstance(blocks, SparseTensor)
        whole = block_diagonal(blocks)
        x = _system(whole._pattern, is_triangular).solve(int(not left), values_of(whole), b.flatten(0, -2))
        x = x.view(b.shape)
    return x if left else x.mT


@eager_only
def solve(A: Tensor, b: Tensor) -> Tensor:
    """x with `A @ x == b`, by sparse LU. Shapes are those of `torch.linalg.solve`, and x is dense.

    The gradients reuse the factors, and A's lies on its pattern. Raises torch.linalg.LinAlgError if A is singular
    to the precision of its dtype.
    """
    A, b = checks.square_matrix("solve", A, batched=True), checks.dense_operand("solve", b)
    if b.shape == A.shape[:-1] or b.shape == A.shape[-1:]:
        return solve_batch(A, b.unsqueeze(-1)).squeeze(-1)
    return solve_batch(A, b)
