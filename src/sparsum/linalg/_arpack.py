"""A few eigenpairs of A v = w M v, on SciPy's arrays in double precision."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._layout import noise
from sparsum.linalg._lu import LU, Array

# How much each `which` wants a value, of w or of 1 / (w - sigma).
MERITS: dict[str, Callable[[Array], Array]] = {
    "LM": np.abs,
    "SM": lambda values: -np.abs(values),
    "LA": np.positive,
    "SA": np.negative,
}
# ARPACK keeps at least this many vectors, so a smaller matrix is no larger when dense.
SMALLEST_BASIS = 20
# The rest are relative to the size of A over that of M.
# How far a shift that hits an eigenvalue is moved.
NUDGE = 1e-11
# ARPACK never sees an exact null vector, so A is shifted by this, which no tidy matrix has as an eigenvalue.
OFFSET = 0.7318
# Eigenvalues this close are one value, as far as choosing among them goes.
TIE = 1e-12
MOST_RESIDUAL = 1e-7
# Relative to a typical row instead. Without sigma, rounding in a few huge entries can drown the other eigenvalues.
MOST_NOISE = 1e-4
# The search for a missed eigenvalue first needs only to tell it from the last one found.
SEARCH_TOLERANCE = 1e-8


def _failure(cause: str) -> Exception:
    return LinAlgError(f"eigsh {cause}")


def _normalised(matrix: Any) -> tuple[Any, float]:
    """The matrix with entries near 1, and the power of two that restores it. ARPACK's tolerance is partly absolute."""
    scale = 2.0 ** max(math.frexp(abs(matrix).max())[1] - 1, np.finfo(float).minexp)
    return matrix / scale, scale


def typical(sizes: Array) -> float:
    """The median of the sizes that are not zero."""
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


class Pencil:
    """Hermitian A and M in CSC, and which of their eigenvalues are wanted."""

    def __init__(self, A: Any, M: Any | None, sigma: float | None, which: str, maxiter: int | None) -> None:
        from scipy.sparse import eye_array

        self.size, self.is_standard, self.maxiter = A.shape[0], M is None, maxiter
        self.A, scale = _normalised(A)
        self.M, self.mass_scale = _normalised(eye_array(self.size, dtype=A.dtype, format="csc") if M is None else M)
        self.value_scale, masses = scale / self.mass_scale, self.M.diagonal().real
        if masses.min() < 0 or not (masses.all() if sigma is None else masses.any()):
            raise _failure(f"needs a positive definite M, but its diagonal holds {masses.min() * self.mass_scale:.1e}")
        sigma = None if sigma is None else sigma / self.value_scale
        # Lanczos finds the inside of a spectrum slowly or not at all.
        self.sigma, self.which = (0.0, "LM") if sigma is None and which == "SM" else (sigma, which)
        self.unit = float(abs(self.A).sum() / masses.sum()) or 1.0
        self.offset = 0.0 if self.which == "LM" else OFFSET * self.unit

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        if self.size <= max(2 * count + 1, SMALLEST_BASIS) or not self.A.count_nonzero():
            width = self.size if self.A.count_nonzero() else count
            values, vectors = self._best_in(np.eye(self.size, width, dtype=self.A.dtype), count)
        else:
            values, vectors = self._by_lanczos(count)
        residuals = np.linalg.norm(self.A @ vectors - (self.M @ vectors) * values, axis=0)
        rows, lengths = abs(self.A).max(axis=0).toarray(), np.linalg.norm(vectors, axis=0)
        sizes, usual = ((size + np.abs(values) * abs(self.M).max()) * lengths for size in (rows.max(), typical(rows)))
        if not (residuals <= MOST_RESIDUAL * sizes).all():
            raise _failure(
                f"did not converge: the relative residual is {(residuals / sizes).max():.1e}. "
                "Check that M is positive definite, and move sigma away from the eigenvalues"
            )
        if self.sigma is None and not (residuals <= MOST_NOISE * usual).all():
            raise _failure(
                f"lost eigenvalues in rounding: A's largest entry is {rows.max() / typical(rows):.0e} times a typical "
                "row's. Pass a sigma near the wanted eigenvalues, or remove the rows and columns of the huge entries"
            )
        return values * self.value_scale, vectors / math.sqrt(self.mass_scale)

    def _transformed(self, values: Array) -> Array:
        """The eigenvalues of the operator that ARPACK is given."""
        with np.errstate(divide="ignore"):
            return values + self.offset if self.sigma is None else 1 / (values - self.sigma)

    def _best_in(self, basis: Array, count: int) -> tuple[Array, Array]:
        """Rayleigh-Ritz: the most wanted pairs within a subspace, in rising order and M-orthonormal."""
        from scipy.linalg import eigh

        try:
            values, weights = eigh(basis.conj().T @ (self.A @ basis), basis.conj().T @ (self.M @ basis))
        except np.linalg.LinAlgError:
            raise _failure("needs a positive definite M, and this one is indefinite or singular") from None
        best = np.sort(np.argsort(-MERITS[self.which](self._transformed(values)), kind="stable")[:count])
        return values[best], basis @ weights[:, best]

    def _by_lanczos(self, count: int) -> tuple[Array, Array]:
        """One starting vector may miss copies of a repeated eigenvalue, so the rest of the space is searched too."""
        apply, of_mass = self._operators()
        values, vectors = self._best_in(self._arpack(apply, of_mass, count, 0, 0), count)
        for seed in range(1, count):
            last = values[MERITS[self.which](self._transformed(values)).argmin()]
            rest = self._deflated(apply, vectors, float(self._transformed(np.array(last))))
            if not rest(noise(self.size, seed).numpy()).any():  # ARPACK refuses an operator that is zero.
                break
            for tolerance in (SEARCH_TOLERANCE, 0):
                extra = self._arpack(rest, of_mass, 1, seed, tolerance)
                extra = extra - vectors @ (vectors.conj().T @ (self.M @ extra))
                if np.vdot(extra, self.M @ extra).real < 0.5:
                    return values, vectors
                better = self._best_in(np.hstack([vectors, extra]), count)
                if np.abs(better[0] - values).max() <= TIE * self.unit:
                    return values, vectors
            values, vectors = better
        return values, vectors

    def _operators(self) -> tuple[Callable[[Array], Array], LU | None]:
        """A or inv(A - sigma M), and the factors of M if they are needed."""
        if self.sigma is None:
            return (self.A + self.offset * self.M).tocsr().dot, None if self.is_standard else LU(self.M)
        try:
            factors = LU((self.A - self.sigma * self.M).tocsc())
        except LinAlgError:
            self.sigma -= NUDGE * max(self.unit, abs(self.sigma))
            factors = LU((self.A - self.sigma * self.M).tocsc())
        return lambda vector: factors.solve(0, vector.reshape(-1, 1))[:, 0], None

    def _deflated(self, apply: Callable[[Array], Array], vectors: Array, value: float) -> Callable[[Array], Array]:
        """The operator with the eigenvalues of these vectors all moved to `value`."""
        own, dual = (vectors, self.M @ vectors) if self.sigma is None else (self.M @ vectors, vectors)
        own_h, dual_h = own.conj().T, dual.conj().T

        def deflated(vector: Array) -> Array:
            parts = dual_h @ vector
            image = apply(vector - own @ parts)
            return image + dual @ (value * parts - own_h @ image)  # type: ignore[no-any-return]

        return deflated

    def _arpack(self, apply: Callable[[Array], Array], of_mass: LU | None, count: int, seed: int, tol: float) -> Array:
        from scipy.sparse import linalg

        def operator(function: Callable[[Array], Array]) -> Any:
            return linalg.LinearOperator(self.A.shape, function, dtype=self.A.dtype)

        is_complex = self.A.dtype.kind == "c"
        solver, which = (linalg.eigs, self.which.replace("A", "R")) if is_complex else (linalg.eigsh, self.which)
        options = {
            "M": None if self.is_standard else operator(self.M.dot),
            "Minv": of_mass and operator(lambda vector: of_mass.substitute(0, vector)),
            "OPinv": None if self.sigma is None else operator(apply),
            "v0": noise(self.size, seed).numpy().astype(self.A.dtype),
        }
        if "rng" in inspect.signature(solver).parameters:  # From SciPy 1.17, restarts draw on it.
            options["rng"] = seed
        try:
            found = solver(
                operator(apply), count, sigma=self.sigma, which=which, tol=tol, maxiter=self.maxiter, **options
            )
        except linalg.ArpackError as error:
            raise _failure(
                f"did not converge ({error}). Raise maxiter, or pass a sigma near the wanted eigenvalues"
            ) from None
        return found[1] / np.sqrt(np.abs((found[1].conj() * (self.M @ found[1])).sum(0)))  # type: ignore[no-any-return]
