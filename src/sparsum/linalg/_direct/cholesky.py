"""P A P.T = L L.mH, for a matrix that is positive definite, and Hermitian but for rounding."""

import math
from functools import cached_property

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels.arrays import CPU, require_memory
from sparsum._torch import without_autocast
from sparsum.linalg._direct.factors import ROUNDINGS, Factors, Solution
from sparsum.linalg._direct.matrix import WITHOUT_FACTORS, Matrix, on_host
from sparsum.linalg._direct.progress import progress
from sparsum.linalg._direct.superlu import SuperLU

# A[i, j] and A[j, i] may differ by this many roundings of sqrt(A[i, i] A[j, j]). That root bounds the terms that
# assembly or B.T @ D @ B sums into either, however they cancel.
MOST_ASYMMETRY = 64
# Where a pivot should be zero, rounding leaves up to a few times n epsilon of its diagonal element.
ROUNDINGS_A_ROW = 16


class NoCholeskyError(Exception):
    """The message says where the matrix is not Hermitian or not definite."""


def _not_definite(row: int, evidence: str) -> Exception:
    return NoCholeskyError(
        f"is not positive definite: in row {row}, {evidence}. Add a multiple of ss.eye to it, or use factorize"
    )


def _hermitian_values(matrix: Matrix) -> tuple[Tensor, bool]:
    """Its values on the closure of its pattern, and whether rounding has left them short of Hermitian."""
    from sparsum._kernels.host.residuals import asymmetry

    diagonal = matrix.stored.diagonal
    if not diagonal.amin().item() > 0:
        row = int((diagonal <= 0).nonzero()[0])
        raise _not_definite(row, f"the diagonal holds {diagonal[row]:.3g}")
    ptr, idx, mirror, source = matrix.structure.closure
    values = gather(matrix.stored.values, source, fill=0)
    digits = round(-math.log2(MOST_ASYMMETRY * torch.finfo(matrix.dtype).eps))
    is_inexact, entry = asymmetry(ptr, idx, values, mirror, diagonal, digits)
    if entry is not None:
        i, j = int((ptr <= entry).sum()) - 1, int(idx[entry])
        own, facing = values[[entry, int(mirror[entry])]].tolist()[:: -1 if matrix.major else 1]
        clash = ", which is not real" if i == j else f" but A[{j}, {i}] is {facing}"
        raise NoCholeskyError(
            f"is not {'Hermitian' if values.is_complex() else 'symmetric'}: in row {i}, A[{i}, {j}] is {own}{clash}. "
            "Pass (A + A.mH) / 2, or use factorize"
        )
    return values, is_inexact


class Cholesky(Factors):
    """The factor of a matrix that has at least one row. It is that of the stored lines, so of conj(A) for CSC."""

    def __init__(self, matrix: Matrix, check_condition: bool) -> None:
        super().__init__(matrix, check_condition)
        values, self._is_inexact = _hermitian_values(matrix)
        if not (self._is_inexact or values.is_complex()):
            matrix.note_symmetric()
        from sparsum._kernels.host.cholesky import NotDefiniteError, factor

        symbolic = matrix.structure.symbolic()
        self.entries, self._flops, nbytes = (
            2 * symbolic.factor_entries,
            symbolic.flops,
            symbolic.peak_bytes(matrix.dtype),
        )
        try:
            require_memory(nbytes, CPU)
        except MemoryError:
            raise MemoryError(
                f"the Cholesky factor of a matrix with {matrix.size:,} rows would have {symbolic.factor_entries:,} "
                f"entries and need {nbytes:,} bytes, which is more than this machine has. {WITHOUT_FACTORS}"
            ) from None
        try:
            with without_autocast(), progress("factoring", self._flops) as report:
                self._factor = factor(symbolic, values, report)
        except NotDefiniteError as error:
            raise _not_definite(error.row, "elimination met a pivot that is not positive") from None
        if check_condition and self._has_weak_pivot():
            self.check_condition()

    def _has_weak_pivot(self) -> bool:
        pivots, diagonal = self._factor.diagonal().double().square(), self.matrix.stored.diagonal
        rounding = ROUNDINGS_A_ROW * self.eps
        # The roundings of a stiff region can add up to a pivot that looks sound in a soft one.
        if pivots.amin().item() < rounding * diagonal.sum().item():
            return True
        return bool(pivots.div_(diagonal).amin().item() < math.sqrt(self.eps) + rounding * self.matrix.size)

    def substitute(self, flip: int, b: Tensor) -> Tensor:
        with without_autocast():
            if flip != self.matrix.major and b.is_complex():
                return self._factor.solve(b.conj_physical()).conj_physical()
            return self._factor.solve(b)

    def refined(self, flip: int, b: Tensor) -> Solution:
        solution = super().refined(flip, b)
        if self._is_inexact and ROUNDINGS * self.eps < solution.error < math.inf:
            return self._lu.refined(flip, b)  # The matrix is so ill-conditioned that its asymmetry matters.
        return solution

    @cached_property
    def _lu(self) -> SuperLU:
        return SuperLU(self.matrix, check_condition=False)

    def slogdet(self) -> tuple[complex, float]:
        return 1, 2 * self._factor.diagonal().double().log().sum().item()

    def selected_inverse(self) -> Tensor:
        """inv(A) at A's entries, in stored order."""
        with without_autocast():
            inverse, source = self._factor.selected_inverse(), self.matrix.structure.closure.source
        return inverse if source is None else inverse[source >= 0]

    def correlate(self, z: Tensor, is_adjoint: bool) -> Tensor:
        """C z or C.mH z, for a C with C C.mH = inv(A)."""
        apply = self._factor.correlate_adjoint if is_adjoint else self._factor.correlate
        given = on_host(z.conj() if self.matrix.major else z)
        with without_autocast():
            x = apply(given)
        return (x.conj_physical() if self.matrix.major else x).to(z.device)
