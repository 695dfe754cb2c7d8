"""Runs a Krylov method until the true residual is small enough, or says why it is not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsum.linalg._adjoint import Solver
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._iterative import preconditioners
from sparsum.linalg._iterative.equations import SAME_SIZE, Equations
from sparsum.linalg._iterative.method import Method, Problem, Unsuitable
from sparsum.linalg._layout import Layout, Operator, in_double

DEFAULT_RTOL = 1e-5
# A method has stalled when this many restarts together take less than this share off the residual.
PATIENCE, LEAST_PROGRESS = 5, 1e-4
# A restart aims this far under the target, to leave room for the rounding that made the last run miss it.
MARGIN = 0.5
# After this many iterations of cg, the transpose that a full check of symmetry needs costs little in comparison.
SYMMETRY_CHECK_AT = 100


@dataclass(frozen=True)
class Iteration:
    """The arguments of one call, on a rank's own rows."""

    method: Method
    layout: Layout
    flip: int
    rtol: float | None
    atol: float
    maxiter: int
    x0: Tensor | None
    named: str | None
    precondition: Operator | None
    callback: Callable[[Tensor], object] | None

    def prepare(self, values: Tensor) -> Solver:
        layout = self.layout
        by_flip = preconditioners.named(self.named, layout, values) if self.named else (self.precondition,) * 2
        size_of_b = None

        def solver(flip: int, b: Tensor, is_derivative: bool) -> Tensor:
            nonlocal size_of_b
            x = torch.empty_like(b, memory_format=torch.contiguous_format)
            if not b.shape[1]:
                return x
            equations, iteration = Equations(layout, flip, values, b[:, 0]), self
            problem = Problem(layout, equations.multiply, by_flip[flip] or equations.balance)
            if size_of_b is None:
                size_of_b = layout.largest(b)
                if self.method.needs_symmetry:
                    equations.probe_symmetry()
            if is_derivative:
                # A gradient has units of its own, in which atol means nothing.
                rtol = min(DEFAULT_RTOL, self.atol / (size_of_b or 1)) if self.rtol == 0 else self.rtol
                method = self.method._replace(name=f"{self.method.name} for a gradient")
                iteration = replace(self, method=method, rtol=rtol, atol=0, x0=None, callback=None)
            if flip != self.flip and self.precondition is not None:
                problem = problem._replace(precondition=preconditioners.transposed(self.precondition, b[:, 0]))
            for j in range(b.shape[1]):
                x0 = None if iteration.x0 is None else iteration.x0[:, j % iteration.x0.shape[1]]
                x[:, j] = iteration._solve(problem, equations, b[:, j], x0)
            return x

        return solver

    def _solve(self, problem: Problem, equations: Equations, b: Tensor, x0: Tensor | None) -> Tensor:
        layout, dtype, limits = self.layout, b.dtype, torch.finfo(b.dtype)
        if not layout.largest(b):
            return torch.zeros_like(b)
        # Halfway between huge rows and the others, so that neither leaves the dtype's range.
        unit = _unit(layout, b if equations.weights is None else b * equations.weights.clamp(min=limits.tiny).sqrt())
        rtol = DEFAULT_RTOL if self.rtol is None else self.rtol
        b = b / unit
        x, r = (torch.zeros_like(b), b) if x0 is None else (x0 / unit, equations.residual(b, x0 / unit))
        size, count, best, stalls, is_misled = layout.norm(b), 0, math.inf, 0, False
        # Rows of ordinary, uneven sizes get some slack, so that the second test seldom costs them an iteration.
        slack = SAME_SIZE if equations.relaxation is None else 1
        target, scaled_target = max(rtol * size, self.atol / unit), slack * rtol * equations.scaled_norm(b)

        def failure(cause: str) -> Exception:
            if self.method.needs_symmetry:
                equations.check_symmetry()
            left, asked, how = layout.norm(r := equations.residual(b, x)) / size, target / size, ""
            if left <= asked and (scaled_size := equations.scaled_norm(b)):
                left, asked, how = equations.scaled_norm(r) / scaled_size, rtol, " of the rows scaled to one size"
            return LinAlgError(
                f"{self.method.name} did not converge: after {count} iterations the relative residual{how} is "
                f"{left:.1e}, where {asked:.1e} was asked for; {cause}"
            )

        while not (residual := layout.norm(r)) <= self.atol / unit:
            # The factor by which the residual must still fall. Huge rows swell norm(b), and would hide the others.
            excess = max(residual / (target or limits.tiny), equations.scaled_norm(r) / (scaled_target or math.inf))
            if excess <= 1:
                break
            best, stalls = (excess, 0) if excess < best * (1 - LEAST_PROGRESS) else (best, stalls + 1)
            if not math.isfinite(layout.norm(problem.preconditioned(r)) if stalls else residual):
                raise failure("NaN or infinity arose. Check M, scale the matrix, or use solve: it may be singular")
            if count >= self.maxiter:
                raise failure("maxiter was reached. Raise it, or pass a preconditioner M")
            if stalls >= PATIENCE:
                raise failure(
                    f"it has stalled. If rounding in {dtype} is the limit, raise rtol or use double precision. "
                    "Otherwise the matrix may be singular: try solve, a preconditioner M, or gmres with a long restart"
                )
            if self.rtol is None and (is_misled or stalls) and x.real.dtype == torch.float32:
                # Rounding x alone can leave more than the default asks, so the rest is done in double precision.
                x, problem = in_double(x), problem._replace(multiply=equations.multiply_in_double)
                if problem.precondition is not None and self.precondition is not None:
                    problem = problem._replace(precondition=_through(dtype, layout, problem.precondition))
                r = equations.residual(b, x)
            goal = residual / excess
            if equations.relaxation is not None:
                # A penalty row is solved by its diagonal. What it then leaves is rounding, which would drown the rest.
                x += equations.relaxation * r
                r = equations.residual(b, x) * (equations.relaxation == 0)
                goal = min(target, scaled_target * layout.norm(r) / (equations.scaled_norm(r) or 1) or target)
            scale, step, is_misled = _unit(layout, r), torch.zeros_like(x), False
            r = r / scale
            start, eps = layout.norm(r), torch.finfo(x.dtype).eps
            # Below one rounding of where it began, a method's own residual is fiction.
            aim = max(goal / scale * (MARGIN if count else 1), eps * start)
            try:
                for estimate in self.method.run(problem, step, r, aim) if start else ():
                    count, is_misled = count + 1, estimate <= aim
                    if self.callback is not None:
                        self.callback(torch.add(x, step, alpha=scale).mul_(unit).to(dtype))
                    if count == SYMMETRY_CHECK_AT and self.method.needs_symmetry:
                        equations.check_symmetry()
                    if not aim < estimate < start / eps or count >= self.maxiter:
                        break
            except Unsuitable as cause:
                x.add_(step, alpha=scale)
                raise failure(str(cause)) from None
            r = equations.residual(b, x.add_(step, alpha=scale))
        if layout.largest(x) * unit > limits.max:
            raise LinAlgError(f"the solution overflows {dtype}: scale the system")
        return x.mul_(unit).to(dtype)


def _unit(layout: Layout, vector: Tensor) -> float:
    """Dividing by this power of two changes no digits, and keeps the squares in the dot products within range."""
    return max(2.0 ** (math.frexp(layout.largest(vector))[1] - 1), torch.finfo(vector.dtype).tiny)


def _through(dtype: torch.dtype, layout: Layout, precondition: Operator) -> Operator:
    """The user's M on vectors in double precision, though it takes only those of A's dtype."""

    def apply(vector: Tensor) -> Tensor:
        unit = _unit(layout, vector)
        return in_double(precondition((vector / unit).to(dtype))).mul(unit)

    return apply
