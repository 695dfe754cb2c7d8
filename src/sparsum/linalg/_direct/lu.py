"""P A Q = L U by SuperLU, on SciPy's arrays, with the checks that SuperLU leaves out."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct import ordering
from sparsum.linalg._layout import noise

Array = NDArray[Any]

# A backward error within this many roundings is as good as refinement would make it.
ROUNDINGS = 32
MOST_REFINEMENTS = 4
# From this condition number times epsilon up, rounding the entries can change every digit of a solution.
SINGULAR_FROM = 0.5
# Only a matrix that looks singular is probed more than once.
MOST_PROBES = 3

# Columns that SuperLU updates together. With its own 20, clearing the work arrays dominates when factors are thin.
PANEL = 8
# SuperLU counts in 32 bits: its first guess at the factors' entries, 30 times A's, and the bytes of its work arrays.
LARGEST_COUNT = 2**31 - 1
MOST_ENTRIES = LARGEST_COUNT // 30
INDEX_BYTES_A_ROW, VALUES_A_ROW = 4 * (2 * PANEL + 5), PANEL + 1
WITHOUT_FACTORS = "Use cg, bicgstab or gmres, or eigsh without sigma and M, which need no factors"


def singular(evidence: str) -> Exception:
    return LinAlgError(
        f"the matrix is singular: {evidence}. Fix some unknowns, or add a small multiple of ss.eye to it"
    )


def check_size(rows: int, entries: int, itemsize: int) -> None:
    most_rows = LARGEST_COUNT // max(INDEX_BYTES_A_ROW, VALUES_A_ROW * itemsize)
    if rows > most_rows or entries > MOST_ENTRIES:
        raise MemoryError(
            f"the matrix has {rows:,} rows and {entries:,} entries, but SuperLU's 32-bit sizes allow only "
            f"{most_rows:,} and {MOST_ENTRIES:,}, however much memory there is. {WITHOUT_FACTORS}"
        )


def _superlu(matrix: Any, strategy: ordering.Strategy) -> Any:
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix, panel_size=PANEL, **strategy)
    except (MemoryError, RuntimeError, SystemError) as error:
        if "singular" in str(error) or "failed to factorize" in str(error):
            raise singular("elimination met a pivot of zero") from None
        # SuperLU returns the bytes that it lacked as a status. Past 32 bits that reads as an invalid argument.
        if not isinstance(error, MemoryError) and not re.search("alloc|memory|invalid arg", str(error), re.IGNORECASE):
            raise
        raise MemoryError(
            f"the factors of a matrix with {matrix.shape[0]:,} rows and {matrix.nnz:,} entries outgrew the memory, or "
            f"SuperLU's 32-bit sizes. {WITHOUT_FACTORS}"
        ) from error


def definite_solver(matrix: Any) -> Callable[[Array], Array] | None:
    """Applies the inverse of a Hermitian CSC matrix. None unless it is positive definite, which its pivots show."""
    check_size(matrix.shape[0], matrix.nnz, matrix.dtype.itemsize)
    if not (matrix.diagonal().real > 0).all():
        return None
    try:
        factors = _superlu(matrix, ordering.without_pivoting(matrix))
    except LinAlgError:
        return None
    is_definite = (factors.perm_r == factors.perm_c).all() and (factors.U.diagonal().real > 0).all()
    return factors.solve if is_definite else None


class LU:
    """The factors of a finite CSC matrix that has at least one row. A singular one raises LinAlgError."""

    def __init__(self, matrix: Any, is_triangular: bool = False) -> None:
        from scipy.sparse.csgraph import structural_rank

        check_size(matrix.shape[0], matrix.nnz, matrix.dtype.itemsize)
        self._dtype, self._eps, size = matrix.dtype, float(np.finfo(matrix.dtype).eps), matrix.shape[0]
        wide = matrix.astype(np.promote_types(matrix.dtype, np.float64), copy=False)
        sizes = type(matrix)((np.abs(wide.data), matrix.indices, matrix.indptr), shape=matrix.shape)
        self._matrices, self._row_sums = (wide, wide.T), (sizes @ np.ones(size), sizes.T @ np.ones(size))
        if not (diagonal := matrix.diagonal()).all():
            if is_triangular:
                raise singular(f"diagonal element {np.abs(diagonal).argmin()} is zero")
            # SuperLU can read out of bounds when a column has no entry left to pivot on.
            if (rank := structural_rank(matrix != 0)) < size:
                raise singular(f"the places of its nonzeros allow a rank of only {rank}, out of {size}")
        if is_triangular:
            # Substitution is accurate far beyond what the condition number promises, so that is not asked.
            self._factors = _superlu(matrix, ordering.TRIANGULAR)
            return
        for strategy in ordering.strategies(wide, sizes):
            self._factors = _superlu(matrix, strategy)
            condition, residual, error = self._probe(sizes)
            if error <= ROUNDINGS * self._eps:  # Otherwise weak pivots may be to blame.
                break
        if not condition * self._eps < SINGULAR_FROM:
            raise singular(
                f"its condition number is about {condition:.0e}, too large for {self._dtype}, "
                f"and a trial solve left a relative residual of {residual:.1e}"
                + (". If it is only ill-conditioned, convert it with .double()" if self._dtype != wide.dtype else "")
            )

    @np.errstate(all="ignore")
    def _probe(self, sizes: Any) -> tuple[float, float, float]:
        """An estimate of the condition number, and the relative residual and backward error of a trial solve.

        Rounding hides most zero pivots, and leaves a small backward error even then. Inverse iteration finds them.
        Weighing the rows by |A| |x| leads towards Bauer's condition number, which no choice of units can change.
        """
        rows, start = self._row_sums[0][:, None], noise(sizes.shape[0], 0).numpy()[:, None]
        for _ in range(MOST_PROBES):
            b = rows * self.substitute(1, start * (sizes.T @ (1 / rows))).conj()
            # Halfway between the sizes of b and x, so that neither leaves the dtype's range.
            b = rows * (b / np.abs(b).max()) / np.sqrt(rows.max())
            x, residual, error = self._refined(0, b)
            terms = sizes @ np.abs(x)
            condition, left = (float(np.abs(y / rows).max() / np.abs(b / rows).max()) for y in (terms, residual))
            if condition * self._eps < SINGULAR_FROM or not np.isfinite(condition):
                break
            rows = np.maximum(terms * (rows.max() / terms.max()), rows * self._eps**2)
        return condition, left, error

    def substitute(self, flip: int, b: Array) -> Array:
        """inv(A) b, or inv(A.T) b, unchecked."""
        return self._factors.solve(b.astype(self._dtype, copy=False), "NT"[flip])  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def _refined(self, flip: int, b: Array) -> tuple[Array, Array, float]:
        """x, its residual, and the least relative change in each row of the system that makes x exact."""
        x, sums, tiny = self.substitute(flip, b), self._row_sums[flip][:, None], np.finfo(self._dtype).tiny
        for remaining in range(MOST_REFINEMENTS, -1, -1):
            residual = b - self._matrices[flip] @ x
            error = float((np.abs(residual) / (sums * (np.abs(x).max(0) + tiny) + np.abs(b) + tiny)).max())
            if not (error > ROUNDINGS * self._eps and remaining):
                break
            x += self.substitute(flip, residual)
        return x, residual, error

    def solve(self, flip: int, b: Array) -> Array:
        x, residual, error = self._refined(flip, b)
        if not error <= np.sqrt(self._eps):
            raise LinAlgError(
                f"the solution overflows or is inaccurate: it leaves a residual of {np.abs(residual).max():.1e}, where "
                f"b reaches {np.abs(b).max():.1e}. The matrix is nearly singular or badly scaled: scale its rows and "
                "columns, or use double precision"
            )
        return x
