"""Solves with one triangle of a matrix, which is its own factor."""

import cmath
import functools

import torch
from torch import Tensor

from sparsum._autograd.primitive import is_differentiated, is_traced
from sparsum._kernels.arrays import CPU
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, eager_only, values_of
from sparsum.linalg._adjoint import Solver, System
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.batches import check_sides, solve_batch
from sparsum.linalg._direct.matrix import singular
from sparsum.linalg._layout import Layout


def _substitute(pattern: Pattern, upper: bool, unit: bool, values: Tensor, flip: int, b: Tensor) -> Tensor:
    from sparsum._kernels.host.triangular import ZeroDiagonalError, solve_triangular

    ptr, idx, values, given = (array.to(CPU) for array in (*pattern.lines, values, b))
    upper, transposed = upper != pattern.major, flip != pattern.major
    try:
        return solve_triangular(ptr, idx, values, given, upper=upper, unit=unit, transposed=transposed).to(b.device)
    except ZeroDiagonalError as error:
        raise singular(str(error)) from None


def _solver(pattern: Pattern, upper: bool, unit: bool, values: Tensor) -> Solver:
    """Substitution is accurate far beyond what the condition number promises, so only overflow is looked for."""

    def solve(flip: int, b: Tensor, is_derivative: bool) -> Tensor:
        if not (x := _substitute(pattern, upper, unit, values, flip, b)).isfinite().all():
            raise LinAlgError("the solution overflows: scale the matrix's rows and columns, or use double precision")
        return x

    return solve


@eager_only
def solve_triangular(A: SparseTensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    check_sides(A, b, left)
    values = values_of(A)
    if A.dim() == b.dim() == 2 and not (is_differentiated(values, b) or is_traced(values, b)):
        x = _substitute(A._pattern, upper, unit, values, int(not left), b if left else b.mT)
        if cmath.isfinite(x.sum().item()):  # Otherwise the longer way finds the cause.
            return x if left else x.mT
    # The other triangle must get no gradient.
    triangle = torch.triu(A, int(unit)) if upper else torch.tril(A, -int(unit))
    assert isinstance(triangle, SparseTensor)
    return solve_batch(
        triangle, b, left, lambda pattern: System(Layout(pattern), functools.partial(_solver, pattern, upper, unit))
    )
