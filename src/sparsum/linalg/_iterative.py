"""cg, bicgstab and gmres: their arguments, on one process or on many."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from sparsum._tensor import eager_only, values_of
from sparsum.distributed._array import Distributed
from sparsum.distributed._products import rows_on
from sparsum.distributed._types import Compressed, DNDarray
from sparsum.linalg import _checks as checks
from sparsum.linalg import _krylov as krylov
from sparsum.linalg._adjoint import System
from sparsum.linalg._iteration import DEFAULT_RTOL, Iteration, Method
from sparsum.linalg._layout import Layout, SplitLayout
from sparsum.linalg._preconditioners import as_callable

Matrix: TypeAlias = Tensor | Compressed
Dense: TypeAlias = Tensor | DNDarray
Preconditioner: TypeAlias = Literal["jacobi"] | Matrix | Callable[[Any], Any] | None
Callback: TypeAlias = Callable[[Any], object] | None
Function = TypeVar("Function", bound=Callable[..., Any])

# SciPy's default.
ITERATIONS_PER_UNKNOWN = 10

_ARGUMENTS = """

    Returns x once `norm(b - A @ x) <= max(rtol * norm(b), atol)`, and otherwise raises torch.linalg.LinAlgError.
    Gradients take one more solve, whatever the number of iterations.

    Args:
        A: A square sparse matrix. If it is distributed, x is a DNDarray that is split as A is.
        b: Of shape (n,) or (n, k). Columns are solved in turn.
        x0: A first guess, with b's shape.
        maxiter: The most iterations for a column: 10 n by default.
        M: "jacobi", a matrix near the inverse of A, or a function that applies one and leaves its argument unchanged.
        callback: Called after each iteration with a copy of the column that is being solved.
    """


def _documented(function: Function) -> Function:
    function.__doc__ = (function.__doc__ or "") + _ARGUMENTS
    return eager_only(function)


@_documented
def cg(
    A: Matrix,
    b: Dense,
    *,
    x0: Dense | None = None,
    rtol: float = DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Preconditioner = None,
    callback: Callback = None,
) -> Any:
    """Solve `A @ x == b` by conjugate gradients, for a symmetric or Hermitian positive definite A."""
    return _solve("cg", krylov.cg, A, b, x0, rtol, atol, maxiter, M, callback)


@_documented
def bicgstab(
    A: Matrix,
    b: Dense,
    *,
    x0: Dense | None = None,
    rtol: float = DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Preconditioner = None,
    callback: Callback = None,
) -> Any:
    """Solve `A @ x == b` by stabilised biconjugate gradients. A need not be symmetric."""
    return _solve("bicgstab", krylov.bicgstab, A, b, x0, rtol, atol, maxiter, M, callback)


@_documented
def gmres(
    A: Matrix,
    b: Dense,
    *,
    x0: Dense | None = None,
    rtol: float = DEFAULT_RTOL,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Preconditioner = None,
    callback: Callback = None,
) -> Any:
    """Solve `A @ x == b` by GMRES. As in SciPy, an iteration is a cycle of up to `restart` products."""
    restart = checks.checked_count(restart, "restart")
    method = functools.partial(krylov.gmres, restart=min([restart, *getattr(A, "shape", ())]))
    return _solve("gmres", method, A, b, x0, rtol, atol, maxiter, M, callback)


class _Operands:
    """Turns the user's arrays into this rank's rows, and back."""

    matrix: Matrix

    def __init__(self, name: str, A: Any) -> None:
        self.name, self.partition, self.flip = name, None, 0
        if not isinstance(A, Compressed):
            self.matrix = A = checks.square_matrix(name, A)
            self.layout, self.values = Layout(A._pattern), values_of(A)
            return
        checks.check_matrix(name, A)
        self.matrix, self.values, self.partition, self.flip = A, values_of(A._block), A._partition, A._axis
        self.layout = SplitLayout(A) if A._partition.comm.size > 1 else Layout(A._rows)

    def inward(self, operand: Any, name: str) -> Tensor:
        if not (isinstance(operand, DNDarray) and self.partition and operand._partition.comm is self.partition.comm):
            is_replicated = isinstance(operand, Distributed) and operand.split is None
            operand = checks.dense_operand(self.name, operand.larray if is_replicated else operand, name)
        checks.check_right_side(self.matrix, operand, name)
        return operand if self.partition is None else rows_on(self.partition, operand)

    def outward(self, rows: Tensor) -> Dense:
        return rows if self.partition is None else DNDarray(rows, self.partition)

    def applying(self, function: Callable[[Any], Any], vector: Tensor) -> Tensor:
        return self.inward(function(self.outward(vector)), "the result of M").reshape(vector.shape)


def _solve(
    name: str,
    method: Method,
    A: Matrix,
    b: Dense,
    x0: Dense | None,
    rtol: float,
    atol: float,
    maxiter: int | None,
    M: Preconditioner,
    callback: Callback,
) -> Dense:
    operands = _Operands(name, A)
    layout, shape, rows = operands.layout, operands.matrix.shape, operands.inward(b, "b")
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol and atol must be finite and at least 0, not {rtol} and {atol}")
    maxiter = ITERATIONS_PER_UNKNOWN * shape[0] if maxiter is None else checks.checked_count(maxiter, "maxiter")
    guess = None
    if x0 is not None:
        guess = operands.inward(x0, "x0").detach()
        if x0.shape != b.shape:
            raise RuntimeError(f"x0 must have b's shape {tuple(b.shape)}, not {tuple(x0.shape)}")
        if not math.isfinite(layout.largest(guess)):
            raise checks.not_finite("x0")
        guess = torch.unsqueeze(guess, 1) if guess.dim() == 1 else guess
    apply = as_callable(M, shape)
    iteration = Iteration(
        name,
        method,
        layout,
        operands.flip,
        float(rtol),
        float(atol),
        maxiter,
        guess,
        is_jacobi=isinstance(M, str),
        precondition=None if apply is None else functools.partial(operands.applying, apply),
        callback=None if callback is None else lambda x: callback(operands.outward(x)),
    )
    return operands.outward(System(layout, iteration.prepare).solve(operands.flip, operands.values, rows))
