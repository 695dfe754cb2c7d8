"""A v = w M v in double precision: its scales, its Ritz pairs, and the test of a computed pair.

Penalty entries put eigenvalues on levels that lie up to 1e30 apart. So nothing here is measured by A's largest entry.
"""

import abc
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.space import Space, on_host
from sparsum.linalg._layout import Operator

EPS = float(np.finfo(float).eps)
# A dense solve is trusted for the eigenvalues within this factor of its largest. The rest are solved for again.
LEVEL = 1e3
# The digits that one pass of `without` is sure to gain.
DIGITS_A_PASS = 10
# Relative to the entries of each row, so that a penalty excuses no other row.
MOST_RESIDUAL = 1e-8
# The same in roundings, for a function that multiplies in single precision.
MOST_ROUNDINGS = 100
# Relative to a row's largest entry. It lets through rounding in single precision, and gradcheck's steps.
MOST_ASYMMETRY = 1e-4
# Eigenvalues this close, relative to their scales, are one value.
TIE = 64 * EPS


class Unresolved(Exception):
    """One way to the eigenpairs failed, and another may not. The message gives the cause and the remedy."""


class Pairs(NamedTuple):
    values: Array
    vectors: Tensor

    def take(self, chosen: Any) -> "Pairs":
        places = np.arange(len(self.values))[chosen]
        return Pairs(self.values[places], self.vectors[:, torch.tensor(places, device=self.vectors.device)])

    def joined(self, other: "Pairs") -> "Pairs":
        return Pairs(np.concatenate([self.values, other.values]), torch.cat([self.vectors, other.vectors], 1))


def indefinite_mass() -> Exception:
    return LinAlgError("an eigenproblem needs a positive definite M, and this one is indefinite or singular")


class Pencil(abc.ABC):
    """Hermitian A and M, scaled so that a typical mass and a typical eigenvalue are near 1."""

    space: Space
    rows: Tensor  # The size of each row of A.
    masses: Tensor  # M's diagonal.
    value_scale = mass_scale = 1.0
    eps = EPS  # Of a product.
    floor = 1.0  # No eigenvalue is more accurate than the rounding of this.
    remedy = "pass a sigma near the wanted eigenvalues"

    @abc.abstractmethod
    def times(self, vectors: Tensor) -> Tensor:
        """The product with A, in new memory."""

    def weighted(self, vectors: Tensor) -> Tensor:
        """The product with M, which may be the argument itself."""
        return vectors

    def mass_solver(self) -> Operator:
        return lambda vector: vector

    @property
    def tie(self) -> float:
        return max(TIE, 2 * self.eps)

    def no_pairs(self) -> Pairs:
        return Pairs(np.zeros(0), self.space.zeros(0))

    def scales(self, pairs: Pairs) -> Array:
        """The size of the terms that sum to each eigenvalue. Rounding the entries moves it by epsilon times this."""
        return on_host(self.space.dots(pairs.vectors, self.rows[:, None] * pairs.vectors)) + np.abs(pairs.values)

    def without(self, huge: Pairs, vectors: Tensor) -> Tensor:
        """Projects out eigenvectors of huge eigenvalues, so thoroughly that A times the result holds none either."""
        if len(huge.values):
            shrunk = huge.vectors * self.space.tensor(1 / huge.values)
            for _ in range(2 + int(math.log10(np.abs(huge.values).max()) / DIGITS_A_PASS)):
                vectors = vectors - shrunk @ self.space.inner(huge.vectors, self.times(vectors))
        return vectors

    def projected_pairs(self, basis: Tensor, image: Tensor) -> tuple[Array, Array]:
        """The eigenpairs within a basis, as its weights. `image` is A times the basis."""
        stiffness, mass = (self.space.inner(basis, x).cpu() for x in (image, self.weighted(basis)))
        if not (stiffness.isfinite().all() and mass.isfinite().all()):
            raise Unresolved("met NaN or infinity in a product. Check A and the preconditioner, or scale them")
        # In torch, as SciPy's BLAS has threads of its own, which would go on spinning against torch's.
        factor, failure = torch.linalg.cholesky_ex(mass)
        if failure:
            raise indefinite_mass()
        halfway = torch.linalg.solve_triangular(factor, stiffness, upper=False)
        values, turn = torch.linalg.eigh(torch.linalg.solve_triangular(factor, halfway.mH, upper=False))
        return on_host(values), on_host(torch.linalg.solve_triangular(factor.mH, turn, upper=True))

    def ritz_pairs(self, basis: Tensor) -> Pairs:
        """Rayleigh-Ritz, one level at a time from the top, so that each pair is accurate for its own size."""
        found = self.no_pairs()
        while basis.shape[1]:
            basis = self.without(found, basis)
            values, weights = self.projected_pairs(basis, self.times(basis))
            pairs, top = Pairs(values, basis @ self.space.tensor(weights)), np.abs(values).max()
            is_settled = (np.abs(values) * LEVEL >= top) | (top <= LEVEL)
            settled = pairs.take(is_settled)
            found = found.joined(Pairs(settled.values, self.without(found, settled.vectors)))
            basis = pairs.take(~is_settled).vectors
        return found

    def residuals(self, pairs: Pairs) -> Tensor:
        return self.times(pairs.vectors) - self.weighted(pairs.vectors) * self.space.tensor(pairs.values)

    def errors(self, pairs: Pairs, residuals: Tensor) -> Array:
        """Each residual, relative to the rows' entries."""
        sizes = self.space.tensor(np.abs(pairs.values) + 1).real
        roots = torch.addr(self.rows[:, None], self.masses, sizes).sqrt_()
        return on_host(self.space.norms(residuals / roots) / self.space.norms(pairs.vectors * roots))

    def check(self, pairs: Pairs, others: Pairs, tol: float = 0) -> None:
        """Raises unless the pairs are right."""
        worst = self.errors(pairs, self.residuals(pairs)).max()
        if not worst <= max(MOST_RESIDUAL, MOST_ROUNDINGS * self.eps, tol):
            raise Unresolved(
                f"did not converge: the relative residual is {worst:.1e}. "
                f"Check that A is Hermitian and M positive definite, and {self.remedy}"
            )
