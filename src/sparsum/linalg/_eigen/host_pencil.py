"""A pencil whose entries one process holds, as SciPy's arrays, so that it can be factored."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._pattern import Pattern
from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._direct.lu import LU, Array, definite_solver
from sparsum.linalg._direct.solve import as_scipy
from sparsum.linalg._eigen.pencil import EPS, LEVEL, MOST_ASYMMETRY, Pairs, Pencil, indefinite_mass
from sparsum.linalg._eigen.space import Space, on_host
from sparsum.linalg._layout import Operator, in_double

# The share of an eigenvalue, or of a typical one, that rounding A's entries may change.
MOST_NOISE = 1e-6


def on_tensors(function: Callable[[Array], Array]) -> Operator:
    return lambda vectors: torch.from_numpy(function(on_host(vectors)))


def _cancellation() -> Exception:
    return LinAlgError(
        "eigsh lost eigenvalues in rounding: huge entries of A cancel one another, as those of a penalty that ties "
        "unknowns together do. Use a smaller penalty, or merge those unknowns"
    )


def typical(sizes: Array) -> float:
    """The median of the sizes that are not zero."""
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def couplings(matrix: Any) -> Array:
    """The largest magnitude off the diagonal, in each column of a CSC matrix."""
    counts, largest = np.diff(matrix.indptr), np.zeros(matrix.shape[0])
    sizes = np.abs(matrix.data) * (matrix.indices != np.repeat(np.arange(len(counts)), counts))
    largest[counts > 0] = np.maximum.reduceat(sizes, matrix.indptr[:-1][counts > 0])
    return largest


def _power_of_two(size: float) -> float:
    return float(2.0 ** max(math.frexp(size)[1] - 1, np.finfo(float).minexp)) if size else 1.0


def hermitian_part(pattern: Pattern, values: Tensor, name: str) -> Any:
    if not values.isfinite().all():
        raise not_finite(name)
    matrix = as_scipy(pattern, in_double(values))
    mirror = matrix.conj().T
    gaps, sizes = abs(matrix - mirror).tocoo(), abs(matrix).maximum(abs(mirror)).max(axis=0).toarray().ravel()
    # Row by row, so that one huge entry excuses no others. A row that is all rounding is judged as a typical one.
    sizes = np.maximum(sizes, min(typical(sizes), typical(couplings(matrix))))
    if gap := gaps.data[gaps.data > MOST_ASYMMETRY * np.maximum(sizes[gaps.row], sizes[gaps.col])].max(initial=0):
        raise LinAlgError(
            f"eigsh needs a symmetric or Hermitian {name}, but it differs from {name}.mH by up to {gap:.1e}: "
            f"pass ({name} + {name}.mH) / 2"
        )
    return (matrix / 2 + mirror / 2).tocsc()


class HostPencil(Pencil):
    """A and M are in CSC."""

    def __init__(self, A: Any, M: Any, is_standard: bool) -> None:
        self.space, self.is_standard = Space(A.shape[0], A.shape[0], getattr(torch, A.dtype.name)), is_standard
        self.mass_scale = _power_of_two(typical(M.diagonal().real))
        self.M = M / self.mass_scale
        diagonal, links = self.M.diagonal().real, couplings(A)
        rows, masses = np.maximum(links, np.abs(A.diagonal())), np.where(diagonal > 0, diagonal, np.inf)
        levels = rows / masses
        # Penalties may sit on most of the diagonal, and then the entries off it tell the scale.
        lowest = levels[levels > 0].min(initial=np.inf)
        scale = _power_of_two(min(typical(levels), max(lowest, typical(links / masses))))
        self.A, self.value_scale = A / scale, scale / self.mass_scale
        self.rows, self.masses = torch.from_numpy(rows / scale), torch.from_numpy(diagonal.copy())
        self.diagonal_values = self.A.diagonal().real / masses
        self._sizes, self._links = abs(self.A), links / masses / scale

    @functools.cached_property
    def _by_rows(self) -> Any:
        return self.A.tocsr()

    def times(self, vectors: Tensor) -> Tensor:
        return torch.from_numpy(self._by_rows @ on_host(vectors))

    def weighted(self, vectors: Tensor) -> Tensor:
        return vectors if self.is_standard else torch.from_numpy(self.M @ on_host(vectors))

    def mass_solver(self) -> Operator:
        if self.is_standard:
            return super().mass_solver()
        if (solve := definite_solver(self.M)) is None:
            raise indefinite_mass()
        return on_tensors(solve)

    def scales(self, pairs: Pairs) -> Array:
        sizes = np.abs(on_host(pairs.vectors))
        return (sizes * (self._sizes @ sizes)).sum(0) + np.abs(pairs.values)  # type: ignore[no-any-return]

    def check(self, pairs: Pairs, others: Pairs, tol: float = 0) -> None:
        """Also raises if one of the others could take the place of a pair by rounding."""
        super().check(pairs, others, tol)
        values = pairs.values
        for suspects in (pairs, others):
            noise = EPS * self.scales(suspects)
            distances = np.abs(suspects.values[:, None] - values).min(1)
            if ((noise > MOST_NOISE * (np.abs(suspects.values) + 1)) & (distances <= LEVEL * noise)).any():
                raise _cancellation()
        # If the rows whose rounding outweighs a wanted value are singular among themselves, a pair may not show at all.
        is_huge = EPS * self._links > MOST_NOISE * (np.abs(values).min() + 1)
        if is_huge.any():
            try:
                LU(self.A[is_huge][:, is_huge].tocsc())
            except LinAlgError:
                raise _cancellation() from None
