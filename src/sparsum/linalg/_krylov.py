"""The Krylov methods.

Each improves x in place, given its residual r, which it may overwrite. After each iteration it yields its own idea
of the residual's norm, and it returns when it cannot go on. The caller checks the true residual, and restarts it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg._layout import Layout, Operator


class Problem(NamedTuple):
    layout: Layout
    multiply: Operator
    precondition: Operator | None

    def preconditioned(self, vector: Tensor) -> Tensor:
        return vector if self.precondition is None else self.precondition(vector)


class Method(NamedTuple):
    name: str
    run: Callable[[Problem, Tensor, Tensor, float], Iterator[float]]
    needs_symmetry: bool = False


class Unsuitable(Exception):
    """The method does not apply to this system. The message gives the cause and the remedy."""


def cg(problem: Problem, x: Tensor, r: Tensor, target: float) -> Iterator[float]:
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


def _ratio(top: Any, bottom: Any, dtype: torch.dtype) -> Any:
    """The quotient, or 0 where the dtype cannot hold it."""
    return top / bottom if abs(top) < abs(bottom) * torch.finfo(dtype).max else 0


def bicgstab(problem: Problem, x: Tensor, r: Tensor, target: float) -> Iterator[float]:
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


def gmres(problem: Problem, x: Tensor, r: Tensor, target: float, *, restart: int) -> Iterator[float]:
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
