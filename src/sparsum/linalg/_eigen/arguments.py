"""Checks on the arguments that the eigensolvers share."""

import math
from typing import Any

from torch import Tensor

from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import SparseTensor
from sparsum.linalg import _checks as checks
from sparsum.linalg._eigen.hermitian import OfEntries
from sparsum.linalg._operator import LinearMap, MatrixMap, linear_map


def matrix_map(function: str, A: Any, name: str = "A", square: bool = True) -> MatrixMap:
    if not (isinstance(A, SparseTensor) or is_foreign_sparse(A) or checks.is_distributed(A)):
        raise TypeError(f"{function} needs a sparse {name}, not {type(A).__name__}: convert it with ss.asarray")
    checks.check_matrix(function, A := asarray(A) if is_foreign_sparse(A) else A, name, square=square)
    found = linear_map(function, A, square=square)
    assert isinstance(found, MatrixMap)
    return found


def checked_k(k: Any, most: int, what: str = "eigenvalues") -> int:
    if (count := checks.checked_count(k, "k")) > most:
        raise ValueError(f"k is {count}, but A has only {most} {what}")
    return count


def checked_limits(tol: float, maxiter: int | None) -> tuple[float, int | None]:
    if not 0 <= tol < 1:
        raise ValueError(f"tol must be at least 0 and under 1, not {tol}")
    return float(tol), None if maxiter is None else checks.checked_count(maxiter, "maxiter")


def checked_guess(A: LinearMap, guess: Any, name: str = "v0", axis: int = 0, dims: int = 1) -> Tensor | None:
    if guess is None:
        return None
    if hasattr(guess, "shape") and (len(guess.shape) != dims or guess.shape[0] != A.shape[axis]):
        wanted = f"({A.shape[axis]},{' n' * (dims - 1)})"
        raise RuntimeError(f"{name} must have the shape {wanted} to match A, not {tuple(guess.shape)}")
    rows = A.inward(guess, name, axis).detach()
    if not math.isfinite(A.layout.largest(rows)):
        raise checks.not_finite(name)
    return rows


def mass_matrix(A: LinearMap, M: Any, name: str = "M") -> tuple[OfEntries | None, Tensor | None]:
    """With its values."""
    if M is None:
        return None, None
    stiffness: Any = getattr(A, "matrix", None)
    if checks.is_distributed(stiffness) != checks.is_distributed(M):
        raise TypeError(f"A and {name} must both be distributed, or neither: split one, or gather() the other")
    mass = matrix_map(A.name, M, name)
    if mass.shape != A.shape:
        raise RuntimeError(f"{name} must have A's shape {tuple(A.shape)}, not {tuple(mass.shape)}")
    checks.check_like(A, mass, name)
    if checks.is_distributed(M) and M._partition != stiffness._partition:
        mass = matrix_map(A.name, M._laid_out(M._axis, stiffness._partition), name)
    return OfEntries(mass, name), mass.values
