"""Conjugate gradients for the systems within an eigenproblem, where each column has its own matrix of either sign."""

import torch
from torch import Tensor

from sparsum.linalg._eigen.space import Space
from sparsum.linalg._layout import Operator

ITERATIONS_PER_UNKNOWN = 10
# The running residual drifts from the true one, from which the iteration then starts again.
MOST_STARTS = 4


def solve_columns(
    space: Space,
    apply: Operator,
    b: Tensor,
    rtol: float,
    rounding: Tensor | float,
    precondition: Operator = lambda r: r,
    project: Operator = lambda r: r,
) -> Tensor | None:
    """x once each true residual is under `rtol * norm(b)` or `rounding * norm(x)`. None if it is not, or if a column's
    matrix or the preconditioner is indefinite. `project` removes the part of a residual that does not count.
    """
    peaks = space.peaks(b)
    peaks = torch.where(peaks > 0, peaks, 1)
    b = b / peaks  # Squares must not leave the range.
    x, r, targets = torch.zeros_like(b), b.clone(), rtol * space.norms(b)
    for _ in range(MOST_STARTS):
        p, previous, signs = torch.zeros_like(b), torch.ones_like(targets), None
        for _ in range(ITERATIONS_PER_UNKNOWN * space.size):
            if not (is_open := (squares := space.dots(r, r)) > targets**2).any():
                break
            z = precondition(r)
            rho = squares if z is r else space.dots(r, z)
            p = torch.addcmul(z, p, torch.where(is_open, rho / previous, 0))
            q = apply(p)
            steps, previous = torch.where(is_open, rho / space.dots(p, q), 0), rho
            signs = steps.sign() if signs is None else signs
            if not ((steps * signs > 0) & steps.isfinite() | ~is_open).all():
                return None
            x.addcmul_(p, steps)
            r = project(r.addcmul_(q, steps, value=-1))
        else:
            return None
        r = project(b - apply(x))
        if (space.norms(r) <= torch.maximum(targets, space.norms(x * rounding))).all():
            return x * peaks
    return None
