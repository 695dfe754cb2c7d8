"""The minimal residual method."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._iterative.batch import Batch, Scalars, add, scale, scale_and_add
from sparsum.linalg._iterative.method import INDEFINITE_PRECONDITIONER, LEAST_PROGRESS, Method, Problem
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve

# Where there is no solution, the residual levels off. That is looked for here, and at each double of this count.
FIRST_LOOK = 64


@documented
def minres(
    A: Matrix,
    b: Dense,
    *,
    x0: Dense | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Preconditioner = None,
    callback: Callback = None,
) -> Any:
    """Solve `A @ x == b` by MINRES, for a symmetric or Hermitian A. It may be indefinite, but M may not."""
    return solve(
        Method("minres", _iterate, needs_symmetry=True, vectors=12), A, b, x0, rtol, atol, maxiter, M, callback
    )


def _iterate(problem: Problem, batch: Batch, r: Tensor) -> Iterator[Scalars]:
    """Paige and Saunders's method: Lanczos's recurrence, and a QR factorisation of its tridiagonal by reflections."""
    u, before = r if problem.precondition is None else r.clone(), torch.zeros_like(r)
    z, beta = _measured(problem, batch, u)
    # The last two directions, each times its pivot, which saves a pass.
    older, old, older_pivot, old_pivot = torch.zeros_like(r), torch.zeros_like(r), *np.ones((2, len(beta)))
    cos, (sin, below, far) = -np.ones_like(beta), np.zeros((3, len(beta)))
    left, earlier, look_at = beta, beta, FIRST_LOOK
    while batch.keep(beta > 0):
        inverse = batch.ratio(1, beta)
        v = scale(u, inverse) if z is u else scale(z.clone(), inverse)
        if v is not u:
            scale(u, inverse)
        q = problem.multiply(v)
        add(q, -beta * batch.is_active, before)
        alpha = batch.dot(v, q).real
        add(q, -alpha * batch.is_active, u)
        before, u = u, q
        z, beta = _measured(problem, batch, u)

        near, diagonal = cos * below + sin * alpha, sin * below - cos * alpha
        scale_and_add(older, -batch.ratio(far, older_pivot), v)
        add(older, -batch.ratio(near, old_pivot), old)
        far, below, pivot = sin * beta, -cos * beta, np.hypot(diagonal, beta)
        if not batch.keep(pivot > batch.limits.eps * np.hypot(near, alpha)):
            return
        cos, sin = diagonal / pivot, beta / pivot
        older, old, older_pivot, old_pivot = old, older, old_pivot, pivot
        add(batch.x, batch.ratio(cos * left, pivot), old)
        if problem.precondition is None:
            yield sin * left
        else:  # The recurrence measures the residual in M's norm, so the residual itself is carried along.
            add(scale(r, sin * sin * batch.is_active), -batch.ratio(cos * left, pivot), u)
            yield batch.norms(r)
        left = sin * left
        if batch.iterations == look_at:
            batch.keep(left < (1 - LEAST_PROGRESS) * earlier)
            earlier, look_at = left, 2 * look_at


def _measured(problem: Problem, batch: Batch, u: Tensor) -> tuple[Tensor, Scalars]:
    """M u, and the length of u in M's norm."""
    if problem.precondition is None:
        return u, batch.norms(u)
    z = problem.precondition(u)
    squared = batch.dot(u, z).real
    batch.keep(~(squared < 0), INDEFINITE_PRECONDITIONER)
    return z, np.sqrt(np.where(batch.is_active, squared, 0))
