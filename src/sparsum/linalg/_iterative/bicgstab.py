"""Stabilised biconjugate gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from sparsum.linalg._iterative.batch import Batch, Scalars, add, column_of, scale_and_add
from sparsum.linalg._iterative.method import Method, Problem
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve


@documented
def bicgstab(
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
    """Solve `A @ x == b` by stabilised biconjugate gradients. A need not be symmetric."""
    return solve(Method("bicgstab", _iterate), A, b, x0, rtol, atol, maxiter, M, callback)


def _iterate(problem: Problem, batch: Batch, r: Tensor) -> Iterator[Scalars]:
    """Van der Vorst's method.

    It breaks down if r becomes orthogonal to the shadow, which sparse data invites. Noise is then the next shadow.
    """
    shadow, p, has_broken = r.clone(), r.clone(), ~batch.is_active
    rho = batch.dot(shadow, r)
    while True:
        step = problem.preconditioned(p)
        v = problem.multiply(step)
        alpha = batch.ratio(rho, batch.dot(shadow, v))
        add(batch.x, alpha, step)
        add(r, -alpha, v)
        step = problem.preconditioned(r)
        t = problem.multiply(step)
        omega = batch.ratio(*batch.dots((t, r), (t, t)))
        add(batch.x, omega, step)
        add(r, -omega, t)
        previous, (squared, rho) = rho, batch.dots((r, r), (shadow, r))
        yield np.sqrt(squared.real)
        beta = batch.ratio(rho * alpha, previous * omega)
        if (breaks := batch.is_active & (beta == 0)).any():
            if not batch.keep(~(breaks & has_broken)):
                return
            for j in np.flatnonzero(breaks).tolist():
                column_of(shadow, j).copy_(batch.layout.noise_like(column_of(r, j), 0))
            rho, has_broken = batch.dot(shadow, r), has_broken | breaks
        add(p, -omega, v)
        scale_and_add(p, beta, r)
