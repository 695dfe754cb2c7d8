"""Lanczos's method with thick restarts (Wu and Simon), in the inner product of M and beside vectors that are locked."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.pencil import EPS, Pencil, Unresolved, indefinite_mass

# Relative to the operator's largest eigenvalue. Each restart adds rounding, which parts the copies of a value.
TOLERANCE = 4 * EPS
# A value is shown to be unwanted by a residual this far under its distance to the wanted ones. A wanted vector could
# then hide only if the start all but lacked it.
SEARCH_TOLERANCE = 1e-4
# An eigenvalue that dwarfs the rest converges within a few steps, so the first sweep is looked at after these too.
EARLY_STEPS = (3, 7)
# Gram-Schmidt is repeated while it leaves less than this share of a vector's length. A third time means none is left.
SURVIVING, MOST_PASSES = 0.7, 3


class Transform(NamedTuple):
    """An operator with the pencil's eigenvectors, and which of its eigenvalues are wanted."""

    apply: Callable[[Array], Array]
    merit: Callable[[Array], Array]
    # Given all the Ritz values, those that rounding in the largest has not blurred.
    is_resolved: Callable[[Array], Array]
    smallest_basis: int


def _orthogonalize(pencil: Pencil, rows: Array, vector: Array) -> tuple[Array, float]:
    """Takes M-orthonormal rows out of the vector, in place. Returns their parts in it, and the length that is left."""
    weighted, total = pencil.weighted(vector), np.zeros(len(rows), rows.dtype)
    before = float(np.vdot(vector, weighted).real)
    if not math.isfinite(before) and math.isfinite(unit := np.abs(vector).max()):  # Only the squares overflowed.
        vector /= unit
        total, length = _orthogonalize(pencil, rows, vector)
        vector *= unit
        return total * unit, length * unit
    for _ in range(MOST_PASSES):
        parts = (rows @ weighted.conj()).conj()
        vector -= parts @ rows
        total += parts
        weighted = pencil.weighted(vector)
        after = float(np.vdot(vector, weighted).real)
        if not math.isfinite(after):
            raise Unresolved("overflowed. Pass a sigma near the wanted eigenvalues")
        if after < 0 and -after > math.sqrt(EPS) * np.vdot(vector, pencil.masses * vector).real:
            raise indefinite_mass()
        if after > SURVIVING**2 * before:
            return total, math.sqrt(after)
        before = max(after, 0)
    return total, 0.0


def lanczos(
    pencil: Pencil, transform: Transform, locked: Array, start: Array, count: int, bar: float, maxiter: int
) -> tuple[Array, bool]:
    """Up to `count` eigenvectors that are orthogonal to the locked ones, and whether they are the most wanted.

    If the operator's largest eigenvalues blur the wanted ones, their vectors come instead, to be locked first. A vector
    whose merit is under `bar` is only rough, and all that are seen to pass a finite `bar` come, however many. None
    comes if the start lies among the locked ones.
    """
    first = locked.shape[1]
    width = min(max(2 * count + 1, transform.smallest_basis), pencil.size - first)
    rows, projected = np.empty((first + width + 1, pencil.size), pencil.dtype), np.zeros((width + 1, width + 1))
    rows[:first], basis, kept = locked.T, rows[first:], 0
    if not (length := _orthogonalize(pencil, rows[:first], start)[1]):
        return locked[:, :0], True
    basis[0] = start / length
    for sweep in range(1, maxiter + 1):
        for j in range(kept, width):
            image = transform.apply(basis[j])
            # The parts that the recurrence predicts go first, so that one pass over all the rows is enough.
            projected[j, j] = np.vdot(pencil.weighted(basis[j]), image).real
            known = slice(0 if j == kept else j - 1, j + 1)
            image -= projected[j, known] @ basis[known]
            parts, length = _orthogonalize(pencil, rows[: first + j + 1], image)
            projected[j, j] += parts[-1].real
            projected[j + 1, j] = length
            is_invariant = length <= TOLERANCE * np.abs(projected[j, known]).max()
            if not is_invariant:
                np.divide(image, length, out=basis[j + 1])
            if is_invariant or j + 1 == width or (not kept and j in EARLY_STEPS):
                values, weights = np.linalg.eigh(projected[: j + 1, : j + 1])
                merits, resolved = transform.merit(values), transform.is_resolved(values)
                order = np.argsort(-merits, kind="stable")
                if math.isfinite(bar):
                    count = int(np.clip((merits > bar).sum(), 1, max(width // 3, 1)))
                if not (are_wanted := bool(resolved[order[:count]].all())):
                    order = np.argsort(-np.abs(values), kind="stable")
                chosen = order[:count][resolved[order[:count]]]
                limit = TOLERANCE * (np.abs(values).max() + sweep * np.abs(values[chosen]))
                if are_wanted and j + 1 == width:
                    limit = np.maximum(limit, SEARCH_TOLERANCE * (bar - merits[order[0]]))
                has_converged = length * np.abs(weights[j, chosen]) <= limit
                if is_invariant or has_converged.all():
                    return (weights[:, chosen].T @ basis[: j + 1]).T, are_wanted
        kept = min(count + (width - count) // 2, width - 1)
        weights = weights[:, order[:kept]]
        basis[:kept], basis[kept] = weights.T @ basis[:width], basis[width]
        projected[:] = 0
        projected[range(kept), range(kept)], projected[kept, :kept] = values[order[:kept]], length * weights[-1]
    raise Unresolved(f"did not converge in {maxiter} restarts. Raise maxiter, or pass a sigma near the wanted values")
