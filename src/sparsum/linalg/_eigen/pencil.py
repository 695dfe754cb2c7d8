"""A v = w M v on SciPy's arrays in double precision: its scales, its Ritz pairs, and the test of a computed pair.

Penalty entries put eigenvalues on levels that lie up to 1e30 apart. So nothing here is measured by A's largest entry.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import LU, Array

EPS = float(np.finfo(float).eps)
# A dense solve is trusted for the eigenvalues within this factor of its largest. The rest are solved for again.
LEVEL = 1e3
# The digits that one pass of `without` is sure to gain.
DIGITS_A_PASS = 10
# Relative to the entries of each row, so that a penalty excuses no other row.
MOST_RESIDUAL = 1e-8
# The share of an eigenvalue, or of a typical one, that rounding A's entries may change.
MOST_NOISE = 1e-6


class Unresolved(Exception):
    """One way to the eigenpairs failed, and another may not. The message gives the cause and the remedy."""


class Pairs(NamedTuple):
    values: Array
    vectors: Array

    def take(self, chosen: Any) -> "Pairs":
        return Pairs(self.values[chosen], self.vectors[:, chosen])

    def joined(self, other: "Pairs") -> "Pairs":
        return Pairs(np.concatenate([self.values, other.values]), np.hstack([self.vectors, other.vectors]))


def indefinite_mass() -> Exception:
    return LinAlgError("eigsh needs a positive definite M, and this one is indefinite or singular")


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


class Pencil:
    """Hermitian A and M in CSC, scaled so that a typical mass and a typical eigenvalue are near 1."""

    def __init__(self, A: Any, M: Any, is_standard: bool) -> None:
        self.size, self.dtype, self.is_standard = A.shape[0], A.dtype, is_standard
        self.mass_scale = _power_of_two(typical(M.diagonal().real))
        self.M = M / self.mass_scale
        self.masses, links = self.M.diagonal().real, couplings(A)
        rows, masses = np.maximum(links, np.abs(A.diagonal())), np.where(self.masses > 0, self.masses, np.inf)
        levels = rows / masses
        # Penalties may sit on most of the diagonal, and then the entries off it tell the scale.
        lowest = levels[levels > 0].min(initial=np.inf)
        scale = _power_of_two(min(typical(levels), max(lowest, typical(links / masses))))
        self.A, self.rows, self.value_scale = A / scale, rows / scale, scale / self.mass_scale
        self.diagonal_values = self.A.diagonal().real / masses
        self._sizes, self._links = abs(self.A), links / masses / scale

    def weighted(self, vectors: Array) -> Array:
        return vectors if self.is_standard else self.M @ vectors

    def no_pairs(self) -> Pairs:
        return Pairs(np.zeros(0), np.zeros((self.size, 0), self.dtype))

    def scales(self, pairs: Pairs) -> Array:
        """The size of the terms that sum to each eigenvalue. Rounding the entries moves it by epsilon times this."""
        sizes = np.abs(pairs.vectors)
        return (sizes * (self._sizes @ sizes)).sum(0) + np.abs(pairs.values)  # type: ignore[no-any-return]

    def without(self, huge: Pairs, vectors: Array) -> Array:
        """Projects out eigenvectors of huge eigenvalues, so thoroughly that A times the result holds none either."""
        if len(huge.values):
            for _ in range(2 + int(math.log10(np.abs(huge.values).max()) / DIGITS_A_PASS)):
                vectors = vectors - (huge.vectors / huge.values) @ (huge.vectors.conj().T @ (self.A @ vectors))
        return vectors

    def ritz_pairs(self, basis: Array) -> Pairs:
        """Rayleigh-Ritz, one level at a time from the top, so that each pair is accurate for its own size."""
        from scipy.linalg import eigh

        found = self.no_pairs()
        while basis.shape[1]:
            basis = self.without(found, basis)
            try:
                values, weights = eigh(basis.conj().T @ (self.A @ basis), basis.conj().T @ self.weighted(basis))
            except np.linalg.LinAlgError:
                raise indefinite_mass() from None
            pairs, top = Pairs(values, basis @ weights), np.abs(values).max()
            is_settled = (np.abs(values) * LEVEL >= top) | (top <= LEVEL)
            settled = pairs.take(is_settled)
            found = found.joined(Pairs(settled.values, self.without(found, settled.vectors)))
            basis = pairs.vectors[:, ~is_settled]
        return found

    def check(self, pairs: Pairs, others: Pairs) -> None:
        """Raises unless the pairs are right, and none of the others could take the place of one by rounding."""
        values, vectors = pairs
        roots = np.sqrt(self.rows[:, None] + self.masses[:, None] * (np.abs(values) + 1))
        residuals = (self.A @ vectors - self.weighted(vectors) * values) / roots
        worst = (np.linalg.norm(residuals, axis=0) / np.linalg.norm(vectors * roots, axis=0)).max()
        if not worst <= MOST_RESIDUAL:
            raise Unresolved(
                f"did not converge: the relative residual is {worst:.1e}. "
                "Check that M is positive definite, and pass a sigma near the wanted eigenvalues"
            )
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
