"""Chooses how SuperLU orders and pivots.

Minimum degree on A + A.T gives far less fill than COLAMD, but only while the pivots stay on the diagonal.
"""

from typing import Any

import numpy as np

from sparsum.linalg._layout import noise

# A diagonal pivot this far below its column's largest will do. Refinement makes up the accuracy.
WEAKEST_PIVOT = 1e-3
# The share of entries that need a mirror image, for an ordering of A + A.T to beat one of A.T @ A.
MOSTLY_SYMMETRIC = 0.5
# Minimum degree takes quadratic time on a column longer than this times sqrt(n). COLAMD sets such columns aside.
DENSE_FROM = 10
# Enough to find negative eigenvalues where there are many. A few cause few exchanges of rows.
SWEEPS = 8

Strategy = dict[str, Any]
SYMMETRIC = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": WEAKEST_PIVOT, "options": {"SymmetricMode": True}}
GENERAL = {"permc_spec": "COLAMD"}
# Under the name "NATURAL", SciPy would also switch SymmetricMode on, and other supernodes would round otherwise.
AS_GIVEN = {"permc_spec": "natural"}


def strategies(matrix: Any, sizes: Any) -> list[Strategy]:
    """What to try, in turn, on a CSC matrix with no empty column. `sizes` holds its absolute values."""
    suits_symmetric = (
        not _has_dense_column(matrix)
        and (sizes.diagonal() > WEAKEST_PIVOT * np.maximum.reduceat(sizes.data, sizes.indptr[:-1])).all()
        and _is_mostly_symmetric(matrix)
        and _looks_definite(matrix, sizes)
    )
    return [SYMMETRIC, GENERAL] if suits_symmetric else [GENERAL]


def renumbered(matrix: Any, places: Any) -> Any:
    """A CSC matrix with row and column i moved to places[i], for SuperLU to factor in the order that it chose before.

    Each column's entries stay in their old order. So SuperLU takes the same steps as it did, and gives the same bits.
    """
    order = np.empty_like(places)
    order[places] = np.arange(len(places), dtype=places.dtype)
    moved = matrix[:, order]
    moved.indices = places[moved.indices].astype(moved.indptr.dtype, copy=False)
    moved.has_canonical_format = True  # Or splu would sort them.
    return moved


def _has_dense_column(matrix: Any) -> bool:
    return bool(np.diff(matrix.indptr).max() > DENSE_FROM * np.sqrt(matrix.shape[0]))


def _is_mostly_symmetric(matrix: Any) -> bool:
    stored = type(matrix)((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape=matrix.shape)
    return bool(stored.multiply(stored.T).nnz >= MOSTLY_SYMMETRIC * matrix.nnz)


@np.errstate(all="ignore")
def _looks_definite(matrix: Any, sizes: Any) -> bool:
    """Up to the signs of its rows. Damped Jacobi sweeps shrink every direction but those of negative curvature."""
    diagonal, sums = matrix.diagonal(), sizes @ np.ones(matrix.shape[0])
    if (sums <= 2 * np.abs(diagonal)).all():
        return True
    signs, x = np.sign(diagonal).conj(), noise(len(sums), 0).numpy()
    for _ in range(SWEEPS):
        x = x - signs * (matrix @ x) / sums
    return bool(np.vdot(x, signs * (matrix @ x)).real > 0)
