"""One right-hand side between the runs of a method: its true residual, what to aim for next, and when to give up."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum.linalg._iterative.equations import SAME_SIZE, Equations
from sparsum.linalg._iterative.method import DEFAULT_RTOL, LEAST_PROGRESS, MARGIN, PATIENCE
from sparsum.linalg._layout import Operator, Vectors, in_double


class Limits(NamedTuple):
    rtol: float | None
    atol: float
    maxiter: int


class Run(NamedTuple):
    """A method is to bring the norm of r from `start` to `aim`. Its step counts `scale` times."""

    r: Tensor
    start: float
    aim: float
    scale: float


def unit_of(layout: Vectors, vector: Tensor) -> float:
    """Dividing by this power of two changes no digits, and keeps the squares in the dot products within range."""
    return max(2.0 ** (math.frexp(layout.largest(vector))[1] - 1), torch.finfo(vector.dtype).tiny)


class Column:
    """b and x are held divided by `unit`. rtol is relative to `reference`, which is b unless it is given."""

    def __init__(
        self, equations: Equations, limits: Limits, b: Tensor, x0: Tensor | None, reference: Tensor | None = None
    ) -> None:
        self.equations, self.limits, layout, weights = equations, limits, equations.layout, equations.weights
        # Halfway between huge rows and the others, so that neither leaves the dtype's range.
        tiny = torch.finfo(b.dtype).tiny
        self.unit = unit_of(layout, b if weights is None else b * weights.clamp(min=tiny).sqrt())
        self.b = (b / self.unit).contiguous()
        reference = self.b if reference is None else reference / self.unit
        self.size, self.scaled_size = layout.norm(reference), equations.scaled_norm(reference)
        self.x, self.r = torch.zeros_like(self.b), self.b
        if x0 is not None and self.size:
            self.x = (x0 / self.unit).contiguous()
            self.r = equations.residual(self.b, self.x)
        self.rtol = DEFAULT_RTOL if limits.rtol is None else limits.rtol
        # Rows of ordinary, uneven sizes get some slack, so that the second test seldom costs them an iteration.
        slack = SAME_SIZE if equations.relaxation is None else 1
        self.target = max(self.rtol * self.size, limits.atol / self.unit)
        self.scaled_target = slack * self.rtol * self.scaled_size
        self.count, self.best, self.stalls, self.is_misled = 0, math.inf, 0, False
        # Why it has failed, with the remedy.
        self.cause: str | None = None

    def next_run(self, precondition: Operator | None) -> Run | None:
        """None once it has converged or failed."""
        equations, layout, r, dtype = self.equations, self.equations.layout, self.r, self.b.dtype
        if self.cause or (residual := layout.norm(r)) <= self.limits.atol / self.unit:
            return None
        # The factor by which the residual must still fall. Huge rows swell norm(b), and would hide the others.
        excess = max(
            residual / (self.target or torch.finfo(dtype).tiny),
            equations.scaled_norm(r) / (self.scaled_target or math.inf),
        )
        if excess <= 1:
            return None
        is_better = excess < self.best * (1 - LEAST_PROGRESS)
        self.best, self.stalls = (excess, 0) if is_better else (self.best, self.stalls + 1)
        if not math.isfinite(residual) or (
            self.stalls and precondition and not math.isfinite(layout.norm(precondition(r)))
        ):
            self.cause = "NaN or infinity arose. Check M, scale the matrix, or use solve: it may be singular"
        elif self.count >= self.limits.maxiter:
            self.cause = "maxiter was reached. Raise it, or pass a preconditioner M"
        elif self.stalls >= PATIENCE:
            self.cause = (
                f"it has stalled. If rounding in {dtype} is the limit, raise rtol or use double precision. "
                "Otherwise the matrix may be singular: try solve, a preconditioner M, or gmres with a long restart"
            )
        return None if self.cause else self._run_to(residual / excess)

    def _run_to(self, goal: float) -> Run:
        equations, layout, r = self.equations, self.equations.layout, self.r
        is_single = self.x.real.dtype == torch.float32 and equations.has_double
        if self.limits.rtol is None and (self.is_misled or self.stalls) and is_single:
            # Rounding x alone can leave more than the default asks, so the rest is done in double precision.
            self.x = in_double(self.x)
            r = equations.residual(self.b, self.x)
        if equations.relaxation is not None:
            # A penalty row is solved by its diagonal. What it then leaves is rounding, which would drown the rest.
            self.x += equations.relaxation * r
            r = equations.residual(self.b, self.x) * (equations.relaxation == 0)
            scaled_goal = self.scaled_target * layout.norm(r) / (equations.scaled_norm(r) or 1)
            goal = min(self.target, scaled_goal or self.target)
        scale = unit_of(layout, r)
        start = layout.norm(r := r / scale)
        # Below one rounding of where it began, a method's own residual is fiction.
        aim = max(goal / scale * (MARGIN if self.count else 1), torch.finfo(r.dtype).eps * start)
        return Run(r, start, aim, scale)

    def advance(self, run: Run, step: Tensor, iterations: int, cause: str | None, has_hit_aim: bool) -> None:
        self.r = self.equations.residual(self.b, self.x.add_(step, alpha=run.scale))
        self.count, self.cause, self.is_misled = self.count + iterations, cause, has_hit_aim

    def failure(self) -> str:
        left, asked, how = self.equations.layout.norm(self.r) / self.size, self.target / self.size, ""
        if left <= asked and self.scaled_size:
            left, asked = self.equations.scaled_norm(self.r) / self.scaled_size, self.rtol
            how = " of the rows scaled to one size"
        return (
            f"after {self.count} iterations the relative residual{how} is {left:.1e}, where {asked:.1e} was asked for; "
            f"{self.cause}"
        )
