"""The arguments that all the iterative solvers take, on one process or on many."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union

import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum._torch import without_autocast
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import Solver, System, change, constant_map, first_order_only, may_vary, refuse_transforms
from sparsum.linalg._iterative.column import Limits
from sparsum.linalg._iterative.equations import Equations, MatrixEquations, ProbedEquations
from sparsum.linalg._iterative.iteration import Iteration
from sparsum.linalg._iterative.matrix_free import passing_trivial, products_for_later
from sparsum.linalg._iterative.method import DEFAULT_RTOL, Method
from sparsum.linalg._iterative.preconditioning import Preconditioning
from sparsum.linalg._iterative.singular import solve_for_derivative, solve_forwards
from sparsum.linalg._layout import Operator
from sparsum.linalg._operator import FunctionMap, LinearMap, MatrixMap, linear_map

if TYPE_CHECKING:
    from sparsum.distributed._types import Compressed, DNDarray

Matrix: TypeAlias = Union[Tensor, "Compressed", Callable[[Any], Any]]
Dense: TypeAlias = Union[Tensor, "DNDarray"]
Preconditioner: TypeAlias = Literal["jacobi", "amg", "ilu"] | Matrix | None
Callback: TypeAlias = Callable[[Any], object] | None
Function = TypeVar("Function", bound=Callable[..., Any])

# SciPy's default.
ITERATIONS_PER_UNKNOWN = 10

_ARGUMENTS = """

    Returns x once `norm(b - A @ x) <= max(rtol * norm(b), atol)`, and otherwise raises torch.linalg.LinAlgError,
    whose `x` and `residuals` are the last iterate and the norms of its residuals.
    The rows must also meet rtol when scaled to one size, so a penalty row excuses no other.
    Gradients take one more solve, whatever the number of iterations.

    Args:
        A: A square sparse matrix, a linear function of one vector, or a SciPy LinearOperator. If it is distributed,
            x is a DNDarray that is split as A is.
        b: Of shape (n,) or (n, k). Columns advance together.
        x0: A first guess, with b's shape.
        rtol: By default 1e-5, which single precision meets before x is rounded to it. A value that is passed is strict.
        maxiter: The most iterations for a column: 10 n by default.
        M: "jacobi", "amg", "ilu", a matrix near the inverse of A, or a function or LinearOperator that applies one.
        callback: Called after each iteration with a copy of the column that is being solved. Columns then go in turn.
    """


def documented(function: Function) -> Function:
    function.__doc__ = (function.__doc__ or "") + _ARGUMENTS
    return eager_only(function)


def checked_limits(rtol: float | None, atol: float, maxiter: int | None, unknowns: int) -> Limits:
    if not (0 <= (rtol or 0) < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol and atol must be finite and at least 0, not {rtol} and {atol}")
    maxiter = ITERATIONS_PER_UNKNOWN * unknowns if maxiter is None else checks.checked_count(maxiter, "maxiter")
    return Limits(None if rtol is None else float(rtol), float(atol), maxiter)


def derivative_limits(limits: Limits, size_of_b: float) -> Limits:
    """A gradient has units of its own, in which atol means nothing."""
    rtol = min(DEFAULT_RTOL, limits.atol / (size_of_b or 1)) if limits.rtol == 0 else limits.rtol
    return limits._replace(rtol=rtol, atol=0)


def finite_columns(A: LinearMap, rows: Tensor, name: str) -> Tensor:
    if not math.isfinite(A.layout.largest(rows.detach())):
        raise checks.not_finite(name)
    return rows[:, None] if rows.dim() == 1 else rows


def shaped_like(A: LinearMap, ndim: int, axis: int, columns: Tensor) -> Any:
    return A.outward(columns[:, 0] if ndim == 1 and columns.shape[1] == 1 else columns, axis)


@dataclass(frozen=True)
class _Call:
    """The arguments of one call, on a rank's own rows."""

    method: Method
    A: LinearMap
    limits: Limits
    x0: Tensor | None
    M: Preconditioning
    callback: Callable[[Tensor], object] | None
    outward: Callable[[Tensor], Any]

    def solver(self, equations_of: Callable[[int, Tensor], Equations], M: Callable[[int], Operator | None]) -> Solver:
        """Here `flip` is 1 for the transpose of the user's A."""
        size_of_b = None

        def run(flip: int, b: Tensor, is_derivative: bool) -> Tensor:
            nonlocal size_of_b
            if not b.shape[1]:
                return torch.empty_like(b)
            equations = equations_of(flip, b[:, 0])
            if size_of_b is None:
                size_of_b = self.A.layout.largest(b)
                if self.method.needs_symmetry:
                    equations.probe_symmetry(self.method.name)
            iteration = Iteration(self.method, equations, M(flip), self.limits, self.A.shape[0], self.outward)
            if not is_derivative:
                return solve_forwards(replace(iteration, callback=self.callback), b, self.x0)
            method = self.method._replace(name=f"{self.method.name} for a gradient")
            limits = derivative_limits(self.limits, size_of_b)
            return solve_for_derivative(replace(iteration, method=method, limits=limits), b)

        return run

    def with_matrix(self, A: MatrixMap, b: Tensor) -> Tensor:
        def prepare(values: Tensor) -> Solver:
            run = self.solver(
                lambda flip, like: MatrixEquations(A.layout, flip ^ A.flip, values, like), self.M.prepared(values)
            )
            return lambda flip, b, is_derivative: run(flip ^ A.flip, b, is_derivative)

        return System(A.layout, prepare).solve(A.flip, A.values, b)

    def with_function(self, A: FunctionMap, b: Tensor) -> Tensor:
        what = f"{self.method.name} with a function for A"
        refuse_transforms(what)
        columns = finite_columns(A, b, "the right-hand side")
        product_of: Callable[[int], Operator] = A.product  # Until this call returns.
        run = self.solver(lambda flip, like: ProbedEquations(A.layout, product_of(flip), like), self.M.prepared(None))
        with torch.no_grad(), without_autocast():
            x = run(0, columns.detach(), False)
        if torch.is_grad_enabled() or may_vary(b):
            with without_autocast():
                image = A.differentiable(x)
                if may_vary(residual := columns - image):
                    product_of = products_for_later(A, self.method.needs_symmetry)
                    inverse = passing_trivial(A.layout, A.shape, lambda flip, g: run(flip, g, True))
                    x = x + constant_map(inverse, 0, change(residual))
                    x = first_order_only(what, x) if may_vary(image) else x
        return x.view(b.shape)


def solve(
    method: Method,
    A: Matrix,
    b: Dense,
    x0: Dense | None,
    rtol: float | None,
    atol: float,
    maxiter: int | None,
    M: Preconditioner,
    callback: Callback,
) -> Any:
    operator = linear_map(method.name, A, b)
    rows, limits, guess = operator.inward(b, "b"), checked_limits(rtol, atol, maxiter, operator.shape[0]), None
    if x0 is not None:
        guess = finite_columns(operator, operator.inward(x0, "x0").detach(), "x0")
        if x0.shape != b.shape:
            raise RuntimeError(f"x0 must have b's shape {tuple(b.shape)}, not {tuple(x0.shape)}")
    call = _Call(
        method,
        operator,
        limits,
        guess,
        Preconditioning(operator, M),
        None if callback is None else lambda x: callback(operator.outward(x)),
        functools.partial(shaped_like, operator, rows.dim(), 1),
    )
    if isinstance(operator, FunctionMap):
        return call.with_function(operator, rows)
    assert isinstance(operator, MatrixMap)
    return operator.outward(call.with_matrix(operator, rows))
