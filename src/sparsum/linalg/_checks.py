"""Checks on a system's shapes and types. Its numbers are checked where it is solved."""

import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import SparseTensor
from sparsum._tensor.fill import require_zero_fill

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Operand(NamedTuple):
    """What the checks read of a matrix. Reading it from a SparseTensor passes through torch's dispatch each time."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def is_distributed(operand: Any) -> bool:
    """A program that holds a distributed array has imported that package. No other should pay for it."""
    if "sparsum.distributed" not in sys.modules:
        return False
    from sparsum.distributed._array import Distributed

    return isinstance(operand, Distributed)


def _unsupported(function: str, case: str) -> Exception:
    from sparsum.distributed._dispatch import unsupported

    return unsupported(function, case)


def check_matrix(function: str, matrix: Any, name: str = "A", batched: bool = False, square: bool = True) -> None:
    check_shape_and_dtype(function, matrix, name, batched, square)
    require_zero_fill(function, matrix)


def check_shape_and_dtype(
    function: str, matrix: Any, name: str = "A", batched: bool = False, square: bool = True
) -> None:
    shape = tuple(matrix.shape)
    if not square and len(shape) != 2:
        raise RuntimeError(f"{function} needs a matrix, but {name} has the shape {shape}")
    if square and (len(shape) < 2 or shape[-1] != shape[-2] or (len(shape) > 2 and not batched)):
        raise RuntimeError(
            f"{function} needs a square matrix, but {name} has the shape {shape}: for least squares, use lsmr"
        )
    if matrix.dtype not in DTYPES:
        raise RuntimeError(
            f"{function} needs single or double precision, but {name} is {matrix.dtype}: convert it with .double()"
        )


def square_matrix(function: str, matrix: Any, name: str = "A", batched: bool = False) -> SparseTensor:
    if is_distributed(matrix):
        raise _unsupported(function, "on a distributed matrix (the iterative solvers are)")
    if is_foreign_sparse(matrix):
        matrix = asarray(matrix)
    if not isinstance(matrix, SparseTensor):
        raise TypeError(f"{function} needs a sparse {name}, not {type(matrix).__name__}: convert it with ss.asarray")
    check_matrix(function, matrix, name, batched)
    return matrix


def dense_operand(function: str, operand: Any, name: str = "b") -> Tensor:
    if is_distributed(operand):
        raise _unsupported(function, f"for a split {name} beside a matrix that is not split")
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(operand).__name__}: convert it with torch.as_tensor")
    # A sparse one becomes no larger than the solution, which is dense.
    return operand.to_dense() if isinstance(operand, SparseTensor) or is_foreign_sparse(operand) else operand


def check_like(matrix: Any, operand: Any, name: str) -> None:
    for ours, theirs in ((matrix.dtype, operand.dtype), (matrix.device, operand.device)):
        if ours != theirs:
            raise RuntimeError(f"A is {ours} but {name} is {theirs}: convert one with .to()")


def check_right_side(matrix: Any, operand: Any, name: str = "b", axis: int = 0) -> None:
    size = matrix.shape[axis]
    if operand.ndim not in (1, 2) or operand.shape[0] != size:
        raise RuntimeError(
            f"the right-hand side must have the shape ({size},) or ({size}, k) to match A, "
            f"but {name} has {tuple(operand.shape)}"
        )
    check_like(matrix, operand, name)


def checked_count(count: Any, name: str) -> int:
    if not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer, not {count!r}")
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return operator.index(count)


def not_finite(name: str) -> ValueError:
    return ValueError(f"{name} holds NaN or infinity: find them with isfinite(), or replace them with nan_to_num()")
