"""exp(A) b by Al-Mohy and Higham's method: shift A by its mean eigenvalue, and sum Taylor's series in short steps."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._tensor import eager_only
from sparsum._torch import dual_level_is_open, without_autocast
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import may_vary, refuse_transforms
from sparsum.linalg._iterative.batch import Batch
from sparsum.linalg._iterative.solve import Dense, Matrix, finite_columns
from sparsum.linalg._layout import Operator, Vectors
from sparsum.linalg._operator import LinearMap, MatrixMap, linear_map

# The norm of a step's matrix. Terms grow to its exponential before they cancel, which costs that many roundings.
LONGEST_STEP = {torch.float32: 3.0, torch.float64: 9.9}
# Roots of the norms of A's powers up to this one bound the series. On a graph with hubs they lie far below A's norm.
HIGHEST_POWER = 8
# A function's norm is estimated from below, by this many products. The factor makes up for what they miss.
POWER_STEPS, SAFETY = 16, 1.3
MOST_STEPS = 10**6
# A term's factor is applied only once it is this small, which saves a pass, unless the sum is near the dtype's limits.
SMALLEST_FACTOR, LEAST_LAZY = 1e-8, 1e-10


@eager_only
def expm_multiply(A: Matrix, b: Dense) -> Any:
    """`torch.linalg.matrix_exp(A) @ b`, from products alone. Their number grows with the norm of A.

    Args:
        A: A square sparse or distributed matrix, a linear function of one vector, or a SciPy LinearOperator.
        b: Of shape (n,) or (n, k).
    """
    refuse_transforms("expm_multiply")
    operator = linear_map("expm_multiply", A, b)
    x = operator.inward(b, "b")
    finite_columns(operator, x, "b")
    if not operator.shape[0] or 0 in x.shape[1:]:
        return operator.outward(x.clone())
    with without_autocast():
        multiply = operator.product()
        series, steps = _planned(operator, multiply)
        if isinstance(operator, MatrixMap) and not dual_level_is_open():
            for _ in range(steps):
                x = _Step.apply(series, operator, multiply, operator.values, x)  # type: ignore[no-untyped-call]
        else:
            varies = may_vary(x) or may_vary(operator.differentiable(x.detach()))
            if varies:
                operator.product(1)  # It raises if autograd cannot follow A.
            for _ in range(steps):
                x = series.sum(operator.differentiable if varies else multiply, x, in_full=varies)
    return operator.outward(x)


class _Series(NamedTuple):
    """exp(length * A) x. `degree` terms are enough for any x."""

    layout: Vectors
    shift: complex
    length: float
    degree: int

    def sum(self, multiply: Operator, x: Tensor, in_full: bool) -> Tensor:
        """Derivatives need it `in_full`: the terms that this x can do without count for its neighbours."""
        term, factor, total = x, 1.0, x.clone(memory_format=torch.contiguous_format)
        batch = Batch(self.layout, x, [0.0] * math.prod(x.shape[1:]))
        with np.errstate(all="ignore"):
            last = most = batch.norms(total.detach())
            for power in range(1, 2 * self.degree):
                image = multiply(term)
                term, factor = image.sub_(term, alpha=self.shift) if self.shift else image, factor * self.length / power
                if factor < SMALLEST_FACTOR or not LEAST_LAZY < most.max() < 1 / LEAST_LAZY:
                    term, factor = term.mul_(factor), 1.0
                total.add_(term, alpha=factor)
                if in_full and power < self.degree - 1:
                    most = np.full_like(most, np.inf)
                    continue
                size = factor * batch.norms(term.detach())
                tail, last, most = (last + size) / (batch.limits.eps / 2), size, most + size
                # `most` bounds the sum's norm, which saves measuring it until the end is near.
                if not (tail > most).any() and not (tail > batch.norms(total.detach())).any():
                    break
            else:
                raise checks.LinAlgError(
                    "expm_multiply's series did not converge: check that A is linear, or pass it as a sparse matrix"
                )
            # In halves, as the whole factor may leave the range where the product does not.
            half = np.exp(self.shift * self.length / 2).item()
        total = total.mul_(half).mul_(half) if self.shift else total
        if not math.isfinite(self.layout.largest(total.detach())):
            raise checks.LinAlgError(f"exp(A) @ b overflows {x.dtype}: scale b, or subtract a multiple of I from A")
        return total


class _Step(Function):
    """It keeps only its x. The backward pass sums the series again."""

    @staticmethod
    def forward(ctx: Any, series: _Series, A: MatrixMap, multiply: Operator, values: Tensor, x: Tensor) -> Tensor:
        ctx.series, ctx.layout, ctx.flip = series, A.layout, A.flip
        ctx.save_for_backward(values, x)
        return series.sum(multiply, x.detach(), in_full=False)

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[3:]
        with torch.enable_grad(), without_autocast():
            # Views, so that the path from the values through earlier steps to x is not counted here too.
            values, x = inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            multiply = functools.partial(ctx.layout.spmm, ctx.layout.where, (ctx.flip,), values)
            result, chosen = ctx.series.sum(multiply, x, in_full=True), list(itertools.compress(inputs, wanted))
            found = iter(torch.autograd.grad(result, chosen, gradient, create_graph=is_recorded))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _planned(A: LinearMap, multiply: Operator) -> tuple[_Series, int]:
    """The series of one step, and the number of steps."""
    longest, eps = LONGEST_STEP[A.dtype.to_real()], torch.finfo(A.dtype).eps
    shift, norm, reach = _bounded(A, longest) if isinstance(A, MatrixMap) else _estimated(A, multiply)
    if not reach / longest <= MOST_STEPS:
        raise checks.LinAlgError(
            f"expm_multiply would take more than {MOST_STEPS:,} steps, as the norm of A is near {reach:.1e}: "
            "for so stiff a problem, take implicit steps with factorize"
        )
    steps, degree, term = max(1, math.ceil(reach / longest)), 0, 1.0
    while term > eps / 2 * math.exp(-reach / steps):
        degree += 1
        term *= reach / steps / degree
    # The roots bound only the terms from the square of their power on, and a derivative needs one more.
    degree = max(degree, HIGHEST_POWER**2 if reach < norm else 0) + 2
    return _Series(A.layout, shift, 1 / steps, degree), steps


def _bounded(A: MatrixMap, longest: float) -> tuple[complex, float, float]:
    """The shift, the norm of the shifted matrix, and a bound on the roots of the norms of its high powers."""
    layout, values = A.layout, A.values.detach()
    if not math.isfinite(layout.largest(values)):
        raise checks.not_finite("A")
    diagonal = layout.diagonal(values)
    shift = layout.over_ranks((diagonal / A.shape[0]).sum()).item()
    absolute, moved = layout.operator(A.flip, values.abs()), (diagonal - shift).abs() - diagonal.abs()
    sums, logarithm, roots = torch.ones_like(moved), 0.0, []
    for power in range(1, HIGHEST_POWER + 2):
        sums = absolute(sums).addcmul_(moved, sums)
        if not 0 < (largest := layout.largest(sums)) < math.inf:
            roots += [largest, largest]
            break
        logarithm += math.log(largest)
        roots.append(math.exp(logarithm / power))
        if roots[0] <= longest:
            return shift, roots[0], roots[0]
        sums /= largest
    return shift, roots[0], min(map(max, itertools.pairwise(roots)))


def _estimated(A: LinearMap, multiply: Operator) -> tuple[complex, float, float]:
    """As `_bounded`, from the power method."""
    layout, norm = A.layout, 0.0
    v = layout.noise_like(torch.empty(A.shape[0], dtype=A.dtype, device=A.device), 1)
    v /= layout.norm(v)
    shift = layout.dot(v, multiply(v))
    for _ in range(POWER_STEPS):
        v = multiply(v).sub_(v, alpha=shift) if math.isfinite(abs(shift)) else v * math.nan
        if not math.isfinite(growth := layout.norm(v)):
            raise checks.not_finite("the result of A")
        norm = max(norm, SAFETY * growth)
        v /= growth or 1
    return shift, norm, norm
