"""Conjugate gradients."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg._iterative.method import Method, Problem, Unsuitable
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve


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


def _iterate(problem: Problem, x: Tensor, r: Tensor, target: float) -> Iterator[float]:
    """Hestenes and Stiefel's conjugate gradients: one product, two dots and three updates in place."""
    dot, p, previous = problem.layout.dot, arrays.zeros(r.dtype, len(r), device=r.device), math.inf
    squared, largest = dot(r, r).real, torch.finfo(r.dtype).max
    while True:
        z = problem.preconditioned(r)
        rho = squared if z is r else dot(r, z).real
        if rho <= 0:
            raise Unsuitable("the preconditioner M is not positive definite. Use another, or gmres")
        torch.add(z, p, alpha=rho / previous, out=p)
        q = problem.multiply(p)
        curvature = dot(p, q).real
        if curvature <= 0:
            raise Unsuitable(
                "the matrix is not positive definite: it is indefinite, negative or singular. Use gmres or solve"
            )
        if not rho / curvature < largest:
            return
        r.sub_(q, alpha=rho / curvature)
        del q  # The next product then gets the same memory, which is mapped already.
        squared, previous = dot(r, r).real, rho
        x.add_(p, alpha=rho / curvature)
        yield math.sqrt(squared)
