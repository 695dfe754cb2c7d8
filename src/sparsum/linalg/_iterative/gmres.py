"""The generalised minimal residual method, with restarts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg import _checks as checks
from sparsum.linalg._iterative.method import Method, Problem
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve
from sparsum.linalg._layout import Layout


@documented
def gmres(
    A: Matrix,
    b: Dense,
    *,
    x0: Dense | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Preconditioner = None,
    callback: Callback = None,
) -> Any:
    """Solve `A @ x == b` by GMRES. As in SciPy, an iteration is a cycle of up to `restart` products."""
    restart = checks.checked_count(restart, "restart")
    cycle = functools.partial(_cycle, restart=min([restart, *getattr(A, "shape", ())]))
    return solve(Method("gmres", cycle), A, b, x0, rtol, atol, maxiter, M, callback)


def _cycle(problem: Problem, x: Tensor, r: Tensor, target: float, *, restart: int) -> Iterator[float]:
    """One cycle of Saad and Schultz's method, preconditioned on the right so that it minimises the true residual."""
    layout, eps = problem.layout, torch.finfo(r.dtype).eps
    basis, w, length = arrays.empty(r.dtype, restart, len(r), device=r.device), r, layout.norm(r)
    # The Hessenberg matrix's columns and the first unit vector, as the rotations so far have left them.
    columns: list[list[Any]] = []
    rotations: list[tuple[Any, float]] = []
    right: list[Any] = [length]
    for j in range(restart):
        w = problem.multiply(problem.preconditioned(torch.div(w, length, out=basis[j])))
        column, length = _orthogonalize(layout, basis[: j + 1], w), layout.norm(w)
        for i, (cos, sin) in enumerate(rotations):
            column[i : i + 2] = cos.conjugate() * column[i] + sin * column[i + 1], cos * column[i + 1] - sin * column[i]
        pivot, rounding = math.hypot(abs(column[j]), length), eps * math.hypot(*map(abs, column), length)
        if not pivot > rounding:
            break
        cos, sin, column[j] = column[j] / pivot, length / pivot, pivot
        right[j:] = cos.conjugate() * right[j], -sin * right[j]
        columns.append(column)
        rotations.append((cos, sin))
        if abs(right[-1]) <= target or length <= rounding:
            break
    *weights, estimate = right
    for j, column in reversed(list(enumerate(columns))):
        weights[j] /= column[j]
        weights[:j] = [weight - weights[j] * above for weight, above in zip(weights[:j], column[:j], strict=True)]
    if weights:
        x.add_(problem.preconditioned(r.new_tensor(weights) @ basis[: len(weights)]))
    yield abs(estimate)


def _orthogonalize(layout: Layout, basis: Tensor, w: Tensor) -> list[Any]:
    """Take the basis out of w. Classical Gram-Schmidt, done twice, is stable and needs two sums over the ranks."""
    total = w.new_zeros(len(basis))
    for _ in range(2):
        parts = layout.over_ranks(torch.mv(basis, w.conj()).conj())
        if len(w):
            w.addmv_(basis.T, parts, alpha=-1)
        total += parts
    return total.tolist()
