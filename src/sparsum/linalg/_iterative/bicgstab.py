"""Stabilised biconjugate gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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


def _ratio(top: Any, bottom: Any, dtype: torch.dtype) -> Any:
    """The quotient, or 0 where the dtype cannot hold it."""
    return top / bottom if abs(top) < abs(bottom) * torch.finfo(dtype).max else 0


def _iterate(problem: Problem, x: Tensor, r: Tensor, target: float) -> Iterator[float]:
    """Van der Vorst's method. It breaks down if r becomes orthogonal to the shadow, which sparse data invites."""
    yield from _bicgstab(problem, x, r, target, r.clone())
    yield from _bicgstab(problem, x, r, target, problem.layout.noise_like(r, 0))


def _bicgstab(problem: Problem, x: Tensor, r: Tensor, target: float, shadow: Tensor) -> Iterator[float]:
    dot, norm, p = problem.layout.dot, problem.layout.norm, r.clone()
    rho = dot(shadow, r)
    while True:
        step = problem.preconditioned(p)
        v = problem.multiply(step)
        if not (alpha := _ratio(rho, dot(shadow, v), r.dtype)):
            return
        x.add_(step, alpha=alpha)
        r.sub_(v, alpha=alpha)
        step = problem.preconditioned(r)
        t = problem.multiply(step)
        omega = _ratio(dot(t, r), dot(t, t), r.dtype)
        x.add_(step, alpha=omega)
        r.sub_(t, alpha=omega)
        yield norm(r)
        previous, rho = rho, dot(shadow, r)
        if not (beta := _ratio(rho * alpha, previous * omega, r.dtype)):
            return
        torch.add(r, p.sub_(v, alpha=omega), alpha=beta, out=p)
