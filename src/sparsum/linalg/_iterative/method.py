"""What a Krylov method is given, and what it must do.

Each improves a batch's x in place, given its residual r, which it may overwrite. After each iteration it yields its own
idea of the residuals' norms, and it stops a column that cannot go on. The caller checks the true residuals, and
restarts it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._iterative.batch import Batch, Scalars
from sparsum.linalg._layout import Operator

DEFAULT_RTOL = 1e-5
# A method has stalled when this many restarts together take less than this share off the residual.
PATIENCE, LEAST_PROGRESS = 5, 1e-4
# A restart aims this far under the target, to leave room for the rounding that made the last run miss it.
MARGIN = 0.5
INDEFINITE_PRECONDITIONER = "the preconditioner M is not positive definite. Use another, or gmres"


class Problem(NamedTuple):
    multiply: Operator
    precondition: Operator | None

    def preconditioned(self, vectors: Tensor) -> Tensor:
        return vectors if self.precondition is None else self.precondition(vectors)


class Method(NamedTuple):
    name: str
    run: Callable[[Problem, Batch, Tensor], Iterator[Scalars]]
    needs_symmetry: bool = False
    # How many it holds for each column.
    vectors: int = 8


class NotConverged(LinAlgError):  # type: ignore[misc, valid-type]
    """`x` is the last iterate, and `residuals` holds the norm of `b - A @ x` for each column."""

    x: Any
    residuals: Tensor


def not_converged(message: str, x: Any, residuals: list[float]) -> NotConverged:
    error = NotConverged(message)
    error.x, error.residuals = x, torch.tensor(residuals, dtype=torch.float64, device=CPU).view(x.shape[1:])
    return error
