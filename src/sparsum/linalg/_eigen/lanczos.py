"""Lanczos's method with thick restarts (Wu and Simon), in the inner product of M and beside vectors that are locked."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.pencil import EPS, Pencil, Unresolved, indefinite_mass
from sparsum.linalg._eigen.space import Space
from sparsum.linalg._layout import Operator

# In roundings of the operator's largest eigenvalue. Each restart adds more, which part the copies of a value.
ROUNDINGS = 4
# The share of the user's tolerance that the estimate must meet, so that the true residual meets the whole.
MARGIN = 0.25
# A value is shown to be unwanted by a residual this far under its distance to the wanted ones. A wanted vector could
# then hide only if the start all but lacked it.
SEARCH_TOLERANCE = 1e-4
# An eigenvalue that dwarfs the rest converges within a few steps, so the first sweep is looked at after these too.
EARLY_STEPS = (3, 7)
# From this many unknowns a step costs far more than a look at the Ritz values, which then follows every third.
LARGE, STEPS_A_LOOK = 10_000, 3
# Gram-Schmidt is repeated while it leaves less than this share of a vector's length. A third time means none is left.
SURVIVING, MOST_PASSES = 0.7, 3


class Transform(NamedTuple):
    """An operator with the pencil's eigenvectors, and which of its eigenvalues are wanted."""

    apply: Operator
    merit: Callable[[Array], Array]
    # Given all the Ritz values, those that rounding in the largest has not blurred.
    is_resolved: Callable[[Array], Array]
    smallest_basis: int
    # The operator's rounding is at least that of an eigenvalue of this size.
    floor: float = 0
    # How far from orthogonal a vector may stay. Most steps then read the basis once, and not twice.
    slack: float = 0


def orthogonalize(
    space: Space, rows: Tensor, vector: Tensor, weigh: Operator = lambda vector: vector, slack: float = 0
) -> tuple[Tensor, float]:
    """Takes M-orthonormal rows out of the vector, in place. Returns their parts in it, and the length that is left."""
    layout, weighted, total = space.layout, weigh(vector), None
    before = layout.dot(vector, weighted).real
    if not math.isfinite(before) and math.isfinite(unit := layout.largest(vector)):  # Only the squares overflowed.
        total, length = orthogonalize(space, rows, vector.div_(unit), weigh)
        vector *= unit
        return total * unit, length * unit
    for _ in range(MOST_PASSES):
        # Two matrix-vector products, of which neither copies the rows to conjugate them.
        parts = layout.over_ranks(torch.mv(rows, weighted.conj())).conj_physical()
        if total is None and slack and len(rows) and parts.abs().max().item() < slack * math.sqrt(before):
            return parts, math.sqrt(before)
        vector.addmv_(rows.T, parts, alpha=-1)
        total, weighted = parts if total is None else total + parts, weigh(vector)
        after = layout.dot(vector, weighted).real
        if not math.isfinite(after):
            raise Unresolved("overflowed, or met NaN in a product. Check A, or scale it")
        if after < 0 and -after > math.sqrt(EPS) * layout.norm(vector) * layout.norm(weighted):
            raise indefinite_mass()
        if after > SURVIVING**2 * before:
            return total, math.sqrt(after)
        before = max(after, 0)
    assert total is not None
    return total, 0.0


def lanczos(
    pencil: Pencil,
    transform: Transform,
    locked: Tensor,
    start: Tensor,
    count: int,
    bar: float,
    tol: float,
    maxiter: int,
) -> tuple[Tensor, bool]:
    """Up to `count` eigenvectors that are orthogonal to the locked ones, and whether they are the most wanted.

    If the operator's largest eigenvalues blur the wanted ones, their vectors come instead, to be locked first. A vector
    whose merit is under `bar` is only rough, and all that are seen to pass a finite `bar` come, however many. None
    comes if the start lies among the locked ones.
    """
    space, first, rounding = pencil.space, locked.shape[1], ROUNDINGS * pencil.eps
    width = min(max(2 * count + 1, transform.smallest_basis), space.size - first)
    rows = arrays.empty(space.dtype, first + width + 1, space.length, device=space.device)
    projected = np.zeros((width + 1, width + 1))
    rows[:first], basis, kept = locked.T, rows[first:], 0
    if not (length := orthogonalize(space, rows[:first], start, pencil.weighted)[1]):
        return locked[:, :0], True
    basis[0] = start / length
    for sweep in range(1, maxiter + 1):
        for j in range(kept, width):
            image = transform.apply(basis[j])
            # The parts that the recurrence predicts go first, so that one pass over all the rows is enough.
            projected[j, j] = space.layout.dot(pencil.weighted(basis[j]), image).real
            known = slice(0 if j == kept else j - 1, j + 1)
            image.addmv_(basis[known].T, space.tensor(projected[j, known]), alpha=-1)
            parts, length = orthogonalize(space, rows[: first + j + 1], image, pencil.weighted, transform.slack)
            projected[j, j] += parts[-1].item().real
            projected[j + 1, j] = length
            is_invariant = length <= rounding * max(np.abs(projected[j, known]).max(), transform.floor)
            if not is_invariant:
                torch.div(image, length, out=basis[j + 1])
            is_due = (not kept and j in EARLY_STEPS) or (space.size >= LARGE and j > count and not j % STEPS_A_LOOK)
            if is_invariant or j + 1 == width or is_due:
                # NumPy's BLAS has threads of its own, which would go on spinning against torch's.
                values, weights = (x.numpy() for x in torch.linalg.eigh(torch.from_numpy(projected[: j + 1, : j + 1])))
                merits, resolved = transform.merit(values), transform.is_resolved(values)
                order = np.argsort(-merits, kind="stable")
                if math.isfinite(bar):
                    count = int(np.clip((merits > bar).sum(), 1, max(width // 3, 1)))
                if not (are_wanted := bool(resolved[order[:count]].all())):
                    order = np.argsort(-np.abs(values), kind="stable")
                chosen = order[:count][resolved[order[:count]]]
                sizes = np.abs(values[chosen])
                limit = rounding * max(np.abs(values).max(), transform.floor) + ROUNDINGS * EPS * sweep * sizes
                # Where both ends of the spectrum compete, the slower one takes a whole sweep to show.
                if are_wanted and (kept or j + 1 == width or transform.merit in (np.positive, np.negative)):
                    limit = limit.clip(max(SEARCH_TOLERANCE * (bar - merits[order[0]]), MARGIN * tol * sizes.min()))
                has_converged = length * np.abs(weights[j, chosen]) <= limit
                if is_invariant or has_converged.all():
                    return basis[: j + 1].T @ space.tensor(weights[:, chosen]), are_wanted
        kept = min(count + (width - count) // 2, width - 1)
        weights = weights[:, order[:kept]]
        basis[:kept], basis[kept] = space.tensor(weights.T) @ basis[:width], basis[width]
        projected[:] = 0
        projected[range(kept), range(kept)], projected[kept, :kept] = values[order[:kept]], length * weights[-1]
    raise Unresolved(f"did not converge in {maxiter} restarts. Raise maxiter, or {pencil.remedy}")
