"""Runs a Krylov method until the true residual is small enough, or says why it is not."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsum.linalg import _preconditioners as preconditioners
from sparsum.linalg._adjoint import Solver
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._krylov import Problem, Unsuitable
from sparsum.linalg._layout import Layout, Operator

Method = Callable[[Problem, Tensor, Tensor, float], Iterator[float]]

DEFAULT_RTOL = 1e-5
# A method has stalled when this many restarts together take less than this share off the residual.
PATIENCE, LEAST_PROGRESS = 5, 1e-4
# A restart aims this far under the target, to leave room for the rounding that made the last run miss it.
MARGIN = 0.5
# Less asymmetry than this, as from rounding or from gradcheck's steps, rarely keeps cg from converging.
MOST_ASYMMETRY = 1e-2


@dataclass(frozen=True)
class Iteration:
    """The arguments of one call, on a rank's own rows."""

    name: str
    method: Method
    layout: Layout
    flip: int
    rtol: float
    atol: float
    maxiter: int
    x0: Tensor | None
    is_jacobi: bool
    precondition: Operator | None
    callback: Callable[[Tensor], object] | None

    def prepare(self, values: Tensor) -> Solver:
        layout = self.layout
        precondition = preconditioners.jacobi(layout, values) if self.is_jacobi else self.precondition
        size_of_b = None

        def solver(flip: int, b: Tensor, is_derivative: bool) -> Tensor:
            nonlocal size_of_b
            x = torch.empty_like(b, memory_format=torch.contiguous_format)
            if not b.shape[1]:
                return x
            problem, iteration = Problem(layout, layout.operator(flip, values), precondition), self
            if size_of_b is None:
                size_of_b = layout.largest(b)
                if self.name == "cg":
                    _check_hermitian(problem, b[:, 0])
            if is_derivative:
                # A gradient has units of its own, in which atol means nothing.
                rtol = self.rtol or min(DEFAULT_RTOL, self.atol / (size_of_b or 1))
                iteration = replace(self, name=f"{self.name} for a gradient", rtol=rtol, atol=0, x0=None, callback=None)
            if flip != self.flip and self.precondition is not None:
                problem = problem._replace(precondition=preconditioners.transposed(self.precondition, b[:, 0]))
            for j in range(b.shape[1]):
                x0 = None if iteration.x0 is None else iteration.x0[:, j % iteration.x0.shape[1]]
                x[:, j] = iteration._solve(problem, b[:, j], x0)
            return x

        return solver

    def _solve(self, problem: Problem, b: Tensor, x0: Tensor | None) -> Tensor:
        layout, limits = self.layout, torch.finfo(b.dtype)
        if not (largest := layout.largest(b)):
            return torch.zeros_like(b)
        # A power of two changes no digits, and keeps the squares in the dot products within range.
        unit = max(2.0 ** (math.frexp(largest)[1] - 1), limits.tiny)
        b = b / unit
        x, r = (torch.zeros_like(b), b.clone()) if x0 is None else (x0 / unit, b - problem.multiply(x0 / unit))
        size, residual = layout.norm(b), layout.norm(r)
        target, count, best, stalls = max(self.rtol * size, self.atol / unit), 0, residual, 0

        def failure(cause: str) -> Exception:
            left = layout.norm(b - problem.multiply(x))
            return LinAlgError(
                f"{self.name} did not converge: after {count} iterations the relative residual is {left / size:.1e}, "
                f"where {target / size:.1e} was asked for; {cause}"
            )

        while not residual <= target:
            if not math.isfinite(layout.norm(problem.preconditioned(r)) if stalls else residual):
                raise failure("NaN or infinity arose. Check M, scale the matrix, or use solve: it may be singular")
            if count >= self.maxiter:
                raise failure("maxiter was reached. Raise it, or pass a preconditioner M")
            if stalls >= PATIENCE:
                raise failure(
                    f"it has stalled. If rounding in {b.dtype} is the limit, raise rtol or use double precision. "
                    "Otherwise the matrix may be singular: try solve, a preconditioner M, or gmres with a long restart"
                )
            # Below one rounding of where it began, a method's own residual is fiction.
            aim = max(target * MARGIN if count else target, limits.eps * residual)
            try:
                for estimate in self.method(problem, x, r, aim):
                    count += 1
                    if self.callback is not None:
                        self.callback(x * unit)
                    if not aim < estimate < residual / limits.eps or count >= self.maxiter:
                        break
            except Unsuitable as cause:
                raise failure(str(cause)) from None
            residual = layout.norm(torch.sub(b, problem.multiply(x), out=r))
            best, stalls = (residual, 0) if residual < best * (1 - LEAST_PROGRESS) else (best, stalls + 1)
        if layout.largest(x) * unit > limits.max:
            raise LinAlgError(f"the solution overflows {b.dtype}: scale the system")
        return x.mul_(unit)


def _check_hermitian(problem: Problem, like: Tensor) -> None:
    """u^H (A v) = (A u)^H v for arbitrary u and v. Otherwise cg could wander for all of maxiter."""
    layout = problem.layout
    u, v = layout.noise_like(like, 1), layout.noise_like(like, 2)
    of_u, of_v = problem.multiply(u), problem.multiply(v)
    if abs(layout.dot(u, of_v) - layout.dot(of_u, v)) > MOST_ASYMMETRY * (layout.norm(of_u) + layout.norm(of_v)) > 0:
        raise LinAlgError(
            "cg needs a symmetric or Hermitian positive definite matrix, and this one is not symmetric: "
            "use bicgstab or gmres"
        )
