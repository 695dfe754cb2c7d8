"""Unchecked substitution on SciPy's and NumPy's arrays, for eigenvalue searches."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sparsum._ops.create.construct import asarray
from sparsum._tensor import values_of
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.factoring import factors_of
from sparsum.linalg._direct.factors import Factors

Array = NDArray[Any]


def _factors(matrix: Any, is_definite: bool) -> Factors:
    sparse = asarray(matrix, device="cpu")
    return factors_of(sparse._pattern, values_of(sparse), check_condition=False, is_definite=is_definite)


def _substitute(factors: Factors, flip: int, b: Array) -> Array:
    columns = torch.from_numpy(np.array(b[:, None] if b.ndim == 1 else b, order="C")).to(factors.matrix.dtype)
    return (factors.substitute(flip, columns) if b.size else columns).numpy().reshape(b.shape)


def definite_solver(matrix: Any) -> Callable[[Array], Array] | None:
    """Applies the inverse of a Hermitian matrix. None unless it is positive definite."""
    try:
        return functools.partial(_substitute, _factors(matrix, is_definite=True), 0)
    except LinAlgError:
        return None


class LU:
    """A matrix's triangular factors, which are Cholesky's if it is definite. A singular one raises LinAlgError."""

    def __init__(self, matrix: Any) -> None:
        self._factors = _factors(matrix, is_definite=False)
        self._factors.check_condition()

    def substitute(self, flip: int, b: Array) -> Array:
        """inv(A) b, or inv(A.T) b."""
        return _substitute(self._factors, flip, b)
