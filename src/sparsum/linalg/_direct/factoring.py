"""Chooses the factors: Cholesky's where the matrix is positive definite, and otherwise LU."""

import torch
from torch import Tensor

from sparsum._pattern import Pattern
from sparsum.linalg._adjoint import Solver, System
from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._direct.cholesky import Cholesky, NoCholeskyError
from sparsum.linalg._direct.factors import Factors
from sparsum.linalg._direct.matrix import Matrix, empty_lines, singular
from sparsum.linalg._direct.superlu import SuperLU
from sparsum.linalg._layout import Layout


class _OfNoRows(Factors):
    entries = 0

    def substitute(self, flip: int, b: Tensor) -> Tensor:
        return torch.empty_like(b)

    def slogdet(self) -> tuple[complex, float]:
        return 1, 0.0


def factors_of(pattern: Pattern, values: Tensor, check_condition: bool = True, is_definite: bool = False) -> Factors:
    """Outside autograd. Raises LinAlgError for a singular matrix, and with `is_definite` for any that needs LU."""
    if pattern.nnz < pattern.shape[0]:  # Its rows may be too many to point at.
        raise singular(str(empty_lines(pattern, values))) if values.isfinite().all() else not_finite("A")
    matrix = Matrix(pattern, values)
    if not matrix.size:
        return _OfNoRows(matrix, check_condition)
    try:
        return Cholesky(matrix, check_condition)
    except NoCholeskyError as error:
        reason = str(error)
    try:
        if is_definite:
            raise LinAlgError(f"cholesky cannot factor A, which {reason}")
        return SuperLU(matrix, check_condition)
    except LinAlgError:
        if evidence := empty_lines(pattern, values):
            raise singular(evidence) from None
        raise


class Factoring:
    """Factors values on one pattern at their first use, which is below any torch.func transform, and keeps the last.

    Values that it has seen must not change. Under vmap it sees each sample's in turn.
    """

    def __init__(self, pattern: Pattern, check_condition: bool = True, is_definite: bool = False) -> None:
        self.pattern, self._options = pattern, (check_condition, is_definite)
        self._last: tuple[Tensor, Factors] | None = None

    def factors(self, values: Tensor) -> Factors:
        last = self._last
        if last is None or last[0].data_ptr() != values.data_ptr():
            values = values.detach()
            self._last = last = values, factors_of(self.pattern, values, *self._options)
        return last[1]

    def _solver(self, values: Tensor) -> Solver:
        return self.factors(values).solve

    def system(self) -> System:
        return System(Layout(self.pattern), self._solver)
