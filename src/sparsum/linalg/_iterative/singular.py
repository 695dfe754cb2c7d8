"""A solve with a singular matrix, such as a Laplacian with no fixed vertex, and its derivative.

Of all the solutions, a Krylov method returns the one in x0 + range(M A). The part of a gradient g that is orthogonal to
that range therefore has no effect, and what is left, t, makes the adjoint system consistent. With B and N for the
adjoints of A and M, t is in B's range and B N (g - t) = 0. Two solves find it: B s = B N g, and then N t = s with B as
the preconditioner, which keeps t in B's range.
"""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._iterative.equations import Equations
from sparsum.linalg._iterative.iteration import Iteration, through
from sparsum.linalg._iterative.method import DEFAULT_RTOL, NotConverged
from sparsum.linalg._layout import in_double

# What a product leaves of a null vector, in roundings. Any more, and slow modes would pass for null ones.
NULL_ROUNDINGS = 100
# An M that computes in single precision, even for doubles, decides no more closely than this which x is returned.
SINGLE_RTOL = NULL_ROUNDINGS * torch.finfo(torch.float32).eps
# Rounding x leaves this relative residual at about the condition number where a direct solve raises.
MOST_ROUNDING = 0.1


def _is_lost_in_rounding(iteration: Iteration, b: Tensor, x: Tensor) -> bool:
    """Whether an x that was finished in double precision is so large that, once rounded, it no longer gives b."""
    equations = iteration.equations
    if iteration.limits.rtol is not None or b.real.dtype == torch.float64:
        return False
    norm = equations.layout.norm if equations.weights is None else equations.scaled_norm
    pairs = zip(equations.residual(b, x).unbind(1), b.unbind(1), strict=True)
    return any(norm(r) > max(MOST_ROUNDING * norm(column), iteration.limits.atol) for r, column in pairs)


def solve_forwards(iteration: Iteration, b: Tensor, x0: Tensor | None) -> Tensor:
    """Rounding its entries can make a singular matrix nonsingular. A b that had no solution then has a huge one."""
    x = iteration.solve(b, x0)
    if _is_lost_in_rounding(iteration, b, x):
        raise iteration.not_converged(
            f"{iteration.method.name} found A singular to the precision of {b.dtype}: x is so large that it no longer "
            "gives b once it is rounded. Use double precision, or if A is meant to be singular, lsmr or a b that has "
            "solutions, as b - b.mean() has for a Laplacian",
            b,
            x,
        )
    return x


def solve_for_derivative(iteration: Iteration, g: Tensor) -> Tensor:
    try:
        y = iteration.solve(g)
    except NotConverged as error:
        if not iteration.equations.has_double:
            raise
        try:
            g = _consistent_part(iteration, g)
            y = iteration.solve(g)
        except NotConverged:
            raise error from None
    if _is_lost_in_rounding(iteration, g, y):
        raise LinAlgError(
            f"{iteration.method.name} found A singular to the precision of {g.dtype}, and the loss depends on its null "
            "space: take that out of x, as x - x.mean() does for a Laplacian, or use double precision"
        )
    return y


def _consistent_part(iteration: Iteration, g: Tensor) -> Tensor:
    equations, layout, dtype = iteration.equations, iteration.equations.layout, g.dtype
    precondition = through(dtype, layout, iteration.precondition) if iteration.precondition else equations.balance
    g = in_double(g)
    multiply, start = equations.product_in(g.dtype), precondition(g) if precondition else g
    # The image of an ordinary vector of this size. That of `start` itself may be all rounding.
    noise = layout.noise_like(g[:, 0], 1)
    sizes = g.new_tensor([layout.norm(column) / layout.norm(noise) for column in start.unbind(1)])
    exact = iteration.with_limits(rtol=NULL_ROUNDINGS * torch.finfo(g.dtype).eps)
    s = exact.solve(multiply(start), reference=multiply(noise)[:, None] * sizes)
    if precondition is None:
        return s.to(dtype)
    swapped = replace(iteration, equations=Equations(layout, precondition, g[:, 0]), precondition=multiply)
    if (rtol := iteration.limits.rtol or DEFAULT_RTOL) < SINGLE_RTOL and dtype.to_real() == torch.float64:
        with contextlib.suppress(NotConverged):
            return swapped.with_limits(rtol=rtol).solve(s)
    return swapped.with_limits(rtol=max(rtol, SINGLE_RTOL)).solve(s).to(dtype)
