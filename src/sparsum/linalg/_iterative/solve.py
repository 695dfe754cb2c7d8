"""The arguments that all the iterative solvers take, on one process or on many."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union

import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import System
from sparsum.linalg._iterative.iteration import Iteration
from sparsum.linalg._iterative.method import Method
from sparsum.linalg._iterative.preconditioners import as_callable
from sparsum.linalg._operator import MatrixMap, linear_map

if TYPE_CHECKING:
    from sparsum.distributed._types import Compressed, DNDarray

Matrix: TypeAlias = Union[Tensor, "Compressed"]
Dense: TypeAlias = Union[Tensor, "DNDarray"]
Preconditioner: TypeAlias = Literal["jacobi", "amg", "ilu"] | Matrix | Callable[[Any], Any] | None
Callback: TypeAlias = Callable[[Any], object] | None
Function = TypeVar("Function", bound=Callable[..., Any])

# SciPy's default.
ITERATIONS_PER_UNKNOWN = 10

_ARGUMENTS = """

    Returns x once `norm(b - A @ x) <= max(rtol * norm(b), atol)`, and otherwise raises torch.linalg.LinAlgError.
    The rows must also meet rtol when scaled to one size, so a penalty row excuses no other.
    Gradients take one more solve, whatever the number of iterations.

    Args:
        A: A square sparse matrix. If it is distributed, x is a DNDarray that is split as A is.
        b: Of shape (n,) or (n, k). Columns are solved in turn.
        x0: A first guess, with b's shape.
        rtol: By default 1e-5, which single precision meets before x is rounded to it. A value that is passed is strict.
        maxiter: The most iterations for a column: 10 n by default.
        M: "jacobi", "amg", "ilu", a matrix near the inverse of A, or a function that applies one.
        callback: Called after each iteration with a copy of the column that is being solved.
    """


def documented(function: Function) -> Function:
    function.__doc__ = (function.__doc__ or "") + _ARGUMENTS
    return eager_only(function)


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
    operands = linear_map(method.name, A, b)
    assert isinstance(operands, MatrixMap)
    layout, shape, rows = operands.layout, operands.matrix.shape, operands.inward(b, "b")
    if not (0 <= (rtol or 0) < math.inf and 0 <= atol < math.inf):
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
        method,
        layout,
        operands.flip,
        None if rtol is None else float(rtol),
        float(atol),
        maxiter,
        guess,
        named=M if isinstance(M, str) else None,
        precondition=None if apply is None else functools.partial(operands.applying, apply, "M"),
        callback=None if callback is None else lambda x: callback(operands.outward(x)),
    )
    return operands.outward(System(layout, iteration.prepare).solve(operands.flip, operands.values, rows))
