"""Runs a Krylov method until each column's true residual is small enough, or says why it is not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._iterative.batch import SHORT_ROW, Batch, batch_width, stacked
from sparsum.linalg._iterative.column import Column, Limits, Run, unit_of
from sparsum.linalg._iterative.equations import Equations
from sparsum.linalg._iterative.method import Method, Problem, not_converged
from sparsum.linalg._layout import Layout, Operator, Vectors, in_double
from sparsum.linalg._operator import by_columns

# After this many iterations, the transpose that a full check of symmetry needs costs little in comparison.
SYMMETRY_CHECK_AT = 100


@dataclass(frozen=True)
class Iteration:
    """A method on one system, on a rank's own rows. `outward` turns columns into what the user gave for b."""

    method: Method
    equations: Equations
    precondition: Operator | None
    limits: Limits
    unknowns: int
    outward: Callable[[Tensor], Any]
    callback: Callable[[Tensor], object] | None = None

    def solve(self, b: Tensor, x0: Tensor | None = None, reference: Tensor | None = None) -> Tensor:
        """All are matrices of columns. A column that fails does not keep the others from being solved."""
        layout, x = self.equations.layout, torch.empty_like(b, memory_format=torch.contiguous_format)
        # A callback follows one column's iterates to their end.
        is_light = isinstance(layout, Layout) and not layout.is_split and layout.pattern.nnz < SHORT_ROW * self.unknowns
        column_bytes = self.method.vectors * self.unknowns * b.element_size()
        width = 1 if self.callback else batch_width(column_bytes, is_light and self.precondition is None)
        failures: dict[int, str] = {}
        for first in range(0, b.shape[1], width):
            columns = {
                j: Column(self.equations, self.limits, b[:, j], _cycled(x0, j), _cycled(reference, j))
                for j in range(first, min(first + width, b.shape[1]))
            }
            with np.errstate(all="ignore"):
                self._converge(list(columns.values()))
            for j, column in columns.items():
                if column.cause:
                    failures[j] = column.failure()
                elif layout.largest(column.x) * column.unit > torch.finfo(b.dtype).max:
                    raise LinAlgError(f"the solution overflows {b.dtype}: scale the system")
                torch.mul(column.x, column.unit, out=x[:, j])
        if failures:
            raise self._failure(failures, b, x)
        return x

    def with_limits(self, **changes: Any) -> "Iteration":
        return replace(self, limits=self.limits._replace(**changes))

    def _failure(self, failures: dict[int, str], b: Tensor, x: Tensor) -> Exception:
        if self.method.needs_symmetry:
            self.equations.check_symmetry(self.method.name)
        first, count = min(failures), b.shape[1]
        where = f" on {len(failures)} of {count} columns, first on column {first}" if count > 1 else ""
        return self.not_converged(f"{self.method.name} did not converge{where}: {failures[first]}", b, x)

    def not_converged(self, message: str, b: Tensor, x: Tensor) -> Exception:
        residuals = [self.equations.layout.norm(r) for r in self.equations.residual(b, x).unbind(1)]
        return not_converged(message, self.outward(x), residuals)

    def _converge(self, columns: list[Column]) -> None:
        while columns:
            runs = [(column, run) for column in columns if (run := column.next_run(self._in_any_precision))]
            for column, run in runs:
                if not run.start:  # The penalty rows were all that was left.
                    column.advance(run, run.r, 0, None, False)
            for dtype in dict.fromkeys(run.r.dtype for _, run in runs):
                if alike := [(column, run) for column, run in runs if run.r.dtype == dtype and run.start]:
                    self._run(*zip(*alike, strict=True))
            columns = [column for column, _ in runs]

    @property
    def _in_any_precision(self) -> Operator | None:
        return self.precondition and through(self.equations.like.dtype, self.equations.layout, self.precondition)

    def _run(self, columns: Sequence[Column], runs: Sequence[Run]) -> None:
        equations, r = self.equations, stacked([run.r for run in runs])
        batch = Batch(equations.layout, torch.zeros_like(r), [run.aim for run in runs])
        problem = Problem(equations.product_in(r.dtype), self._in_any_precision or equations.balance)
        ceilings = np.array([run.start for run in runs]) / batch.limits.eps
        budgets = np.array([self.limits.maxiter - column.count for column in columns], dtype=float)
        least_budget, check_at = budgets.min(), SYMMETRY_CHECK_AT - columns[0].count
        has_hit_aim = np.zeros(len(runs), bool)
        for estimates in self.method.run(problem, batch, r):
            batch.iterations += 1
            if self.callback is not None:
                iterate = torch.add(columns[0].x, batch.x, alpha=runs[0].scale).mul_(columns[0].unit)
                self.callback(iterate.to(columns[0].b.dtype))
            if batch.iterations == check_at and self.method.needs_symmetry:
                equations.check_symmetry(self.method.name)
            goes_on = (batch.aims < estimates) & (estimates < ceilings)
            if batch.iterations >= least_budget or not all(goes_on.tolist()):
                has_hit_aim |= batch.is_active & (estimates <= batch.aims)
                if not batch.keep(goes_on & (batch.iterations < budgets)):
                    break
        batch.keep(np.zeros(len(runs), bool))
        for j, (column, run) in enumerate(zip(columns, runs, strict=True)):
            column.advance(run, *batch.ended[j], bool(has_hit_aim[j]))


def _cycled(columns: Tensor | None, j: int) -> Tensor | None:
    """vmap repeats the columns of b, but not those of x0."""
    return None if columns is None else columns[:, j % columns.shape[1]]


def through(dtype: torch.dtype, layout: Vectors, precondition: Operator) -> Operator:
    """M on vectors in double precision too, though it takes only those of A's dtype."""

    def apply(vector: Tensor) -> Tensor:
        unit = unit_of(layout, vector)
        return in_double(precondition((vector / unit).to(dtype))).mul(unit)

    return lambda vectors: precondition(vectors) if vectors.dtype == dtype else by_columns(apply, vectors)
