"""Conjugate gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._iterative.batch import Batch, Scalars, add, scale_and_add
from sparsum.linalg._iterative.method import INDEFINITE_PRECONDITIONER, Method, Problem
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve

INDEFINITE = "the matrix is not positive definite: it is indefinite, negative or singular. Use minres, gmres or solve"


@documented
def cg(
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
    """Solve `A @ x == b` by conjugate gradients, for a symmetric or Hermitian positive definite A."""
    return solve(Method("cg", _iterate, needs_symmetry=True), A, b, x0, rtol, atol, maxiter, M, callback)


def _iterate(problem: Problem, batch: Batch, r: Tensor) -> Iterator[Scalars]:
    """Hestenes and Stiefel's conjugate gradients: one product, three updates in place, and two sums over the ranks."""
    z = problem.preconditioned(r)
    p, rho = z.clone(memory_format=torch.contiguous_format), batch.dot(r, z).real
    while batch.keep(~(rho <= 0), INDEFINITE_PRECONDITIONER):
        q = problem.multiply(p)
        curvature = batch.dot(p, q).real
        alpha = batch.ratio(rho, curvature)
        if not all((alpha > 0).tolist()) and not (batch.keep(~(curvature <= 0), INDEFINITE) and batch.keep(alpha > 0)):
            return
        add(r, -alpha, q)
        del q, z  # The next product then gets the same memory, which is mapped already.
        add(batch.x, alpha, p)
        previous = rho
        if problem.precondition is None:
            z, rho = r, batch.dot(r, r).real
            yield np.sqrt(rho)
        elif batch.layout.is_split:
            z = problem.precondition(r)
            squared, rho = batch.dots((r, r), (r, z)).real
            yield np.sqrt(squared)
        else:  # A sum costs one process less than the last use of M, which this order saves.
            yield np.sqrt(batch.dot(r, r).real)
            z = problem.precondition(r)
            rho = batch.dot(r, z).real
        scale_and_add(p, batch.ratio(rho, previous), z)
