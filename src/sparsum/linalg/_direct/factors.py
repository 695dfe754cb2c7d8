"""What all factors of a matrix share: substitution, checked against the matrix itself and refined."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._direct.matrix import Matrix, on_host, singular
from sparsum.linalg._layout import noise

# A backward error within this many roundings is as good as refinement would make it.
ROUNDINGS = 32
MOST_REFINEMENTS = 4
# From this condition number times epsilon up, rounding the entries can change every digit of a solution.
SINGULAR_FROM = 0.5
# A solution that outgrows b by this over epsilon calls for a probe. A random b shows about 1 / sqrt(n) of the worst.
SUSPECT_FROM = 1e-4
# Only a matrix that looks singular is probed more than once.
MOST_PROBES = 3


class Solution(NamedTuple):
    x: Tensor
    residual: Tensor
    # The least relative change in each row of the matrix that makes x exact.
    error: float
    # How much larger x is than b, with each row scaled to 1: a lower bound on a condition number.
    growth: float


class Probe(NamedTuple):
    """An estimate of the condition number, and the relative residual and backward error of a trial solve."""

    condition: float
    residual: float
    error: float


class Factors(ABC):
    """Right-hand sides have the shape [n, k]. `flip` is 1 for the transpose."""

    # How many numbers the factors hold, which is about the work of one substitution.
    entries: int

    def __init__(self, matrix: Matrix, check_condition: bool) -> None:
        limits = torch.finfo(matrix.dtype)
        self.matrix, self.checks_condition, self.eps, self._tiny = matrix, check_condition, limits.eps, limits.tiny

    @abstractmethod
    def substitute(self, flip: int, b: Tensor) -> Tensor:
        """inv(A) b unchecked, for a b that is `on_host`."""

    @abstractmethod
    def slogdet(self) -> tuple[complex, float]:
        """The determinant's sign, and the logarithm of its magnitude."""

    def refined(self, flip: int, b: Tensor) -> Solution:
        from sparsum._kernels.host.residuals import residual

        x, (ptr, idx, values, sums, _) = self.substitute(flip, b), self.matrix.rows(flip)
        for remaining in range(MOST_REFINEMENTS, -1, -1):
            left, peaks = residual(ptr, idx, values, sums, x, b)
            if peaks is None:
                return Solution(x, left, math.inf, math.inf)
            of_left, of_x, of_b = peaks
            error = max([r / (size + self._tiny) for r, size in zip(of_left, of_x, strict=True)])
            if error <= ROUNDINGS * self.eps or not remaining:
                break
            x += self.substitute(flip, left.to(b.dtype))
        return Solution(x, left, error, max([size / (r or math.inf) for size, r in zip(of_x, of_b, strict=True)]))

    def solve(self, flip: int, b: Tensor, is_derivative: bool = False) -> Tensor:
        """inv(A) b on b's device, or an error."""
        if not b.numel():
            return torch.empty_like(b)
        x, left, error, growth = self.refined(flip, on_host(b))
        if error == math.inf and not b.isfinite().all():
            raise not_finite("the right-hand side")
        if self.checks_condition and growth * self.eps > SUSPECT_FROM:
            self.check_condition()
        if not error <= math.sqrt(self.eps):
            raise LinAlgError(
                f"the solution overflows or is inaccurate: it leaves a residual of {left.abs().max():.1e}, where "
                f"b reaches {b.abs().max():.1e}. The matrix is nearly singular or badly scaled: scale its rows and "
                "columns, or use double precision"
            )
        return x if b.is_cpu else x.to(b.device)

    def check_condition(self) -> None:
        condition, residual, _ = self.probe
        if not condition * self.eps < SINGULAR_FROM:
            is_single = self.matrix.dtype in (torch.float32, torch.complex64)
            raise singular(
                f"its condition number is about {condition:.0e}, too large for {self.matrix.dtype}, and a trial solve "
                f"left a relative residual of {residual:.1e}. If it is only ill-conditioned, "
                f"{'convert it with .double(), or ' * is_single}pass check_condition=False to ss.linalg.solve"
            )

    @cached_property
    def probe(self) -> Probe:
        return self.probed(abs(self.matrix.to_csc()).astype(np.float64, copy=False))

    @np.errstate(all="ignore")
    def probed(self, sizes: Any) -> Probe:
        """`sizes` is |A|, as SciPy's.

        Rounding hides most zero pivots, and leaves a small backward error even then. Inverse iteration finds them.
        Weighing the rows by |A| |x| leads towards Bauer's condition number, which no choice of units can change.
        """
        dtype, size = self.matrix.dtype, self.matrix.size
        rows, start = sizes @ np.ones((size, 1)), noise(size, 0).numpy()[:, None]
        for _ in range(MOST_PROBES):
            trial = torch.from_numpy(start * (sizes.T @ (1 / rows))).to(dtype)
            b = rows * self.substitute(1, trial).numpy().conj()
            # Halfway between the sizes of b and x, so that neither leaves the dtype's range.
            b = rows * (b / np.abs(b).max()) / np.sqrt(rows.max())
            x, residual, error, _ = self.refined(0, torch.from_numpy(b).to(dtype))
            terms, scale = sizes @ np.abs(x.numpy()), np.abs(b / rows).max()
            condition, left = (float(np.abs(y / rows).max() / scale) for y in (terms, residual.numpy()))
            if condition * self.eps < SINGULAR_FROM or not np.isfinite(condition):
                break
            rows = np.maximum(terms * (rows.max() / terms.max()), rows * self.eps**2)
        return Probe(condition, left, error)
