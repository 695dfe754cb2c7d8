"""The generalised minimal residual method, with restarts."""

import functools
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg import _checks as checks
from sparsum.linalg._iterative.batch import Batch, Scalars, stacked, unstacked
from sparsum.linalg._iterative.method import Method, Problem
from sparsum.linalg._iterative.solve import Callback, Dense, Matrix, Preconditioner, documented, solve
from sparsum.linalg._layout import Vectors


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
    restart = min([checks.checked_count(restart, "restart"), *getattr(b, "shape", ())[:1]])
    method = Method("gmres", functools.partial(_cycles, restart=restart))
    return solve(method._replace(vectors=method.vectors + restart), A, b, x0, rtol, atol, maxiter, M, callback)


def _cycles(problem: Problem, batch: Batch, r: Tensor, *, restart: int) -> Iterator[Scalars]:
    """One cycle for each column, preconditioned on the right so that it minimises the true residual."""
    cycles = [
        _cycle(batch.layout, own, aim, restart) for own, aim in zip(unstacked(r), batch.aims.tolist(), strict=True)
    ]
    waiting, ended = {j: next(cycle) for j, cycle in enumerate(cycles)}, {}
    while waiting:
        images = problem.multiply(problem.preconditioned(stacked(list(waiting.values()))))
        for j, image in zip(list(waiting), unstacked(images), strict=True):
            try:
                waiting[j] = cycles[j].send(image)
            except StopIteration as end:
                ended[j] = end.value
                del waiting[j]
    steps, estimates = zip(*(ended[j] for j in range(len(cycles))), strict=True)
    batch.x.add_(problem.preconditioned(stacked(steps)))
    yield np.array(estimates)


def _cycle(layout: Vectors, r: Tensor, target: float, restart: int) -> Generator[Tensor, Tensor, tuple[Tensor, float]]:
    """Saad and Schultz's method. It yields each vector for its product, and returns its step and its residual."""
    eps = torch.finfo(r.dtype).eps
    basis, w, length = arrays.empty(r.dtype, restart, len(r), device=r.device), r, layout.norm(r)
    # The Hessenberg matrix's columns and the first unit vector, as the rotations so far have left them.
    columns: list[list[Any]] = []
    rotations: list[tuple[Any, float]] = []
    right: list[Any] = [length]
    for j in range(restart):
        w = yield torch.div(w, length, out=basis[j])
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
    return r.new_tensor(weights) @ basis[: len(weights)], abs(estimate)


def _orthogonalize(layout: Vectors, basis: Tensor, w: Tensor) -> list[Any]:
    """Take the basis out of w. Classical Gram-Schmidt, done twice, is stable and needs two sums over the ranks."""
    total = w.new_zeros(len(basis))
    for _ in range(2):
        parts = layout.over_ranks(torch.mv(basis, w.conj()).conj())
        if len(w):
            w.addmv_(basis.T, parts, alpha=-1)
        total += parts
    return total.tolist()
