"""Any M that the user may pass, as an operator on a batch's columns."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.create.construct import is_foreign_sparse
from sparsum.linalg import _checks as checks
from sparsum.linalg._iterative import preconditioners
from sparsum.linalg._layout import Operator
from sparsum.linalg._operator import LinearMap, MatrixMap, ScipyMap, by_columns, conjugated, is_scipy_operator


class Preconditioning:
    def __init__(self, A: LinearMap, M: Any) -> None:
        self.A, self.M, self.apply = A, M, preconditioners.as_callable(M, A.shape)
        if isinstance(M, str) and not isinstance(A, MatrixMap):
            raise TypeError(f"M={M!r} needs A's entries, which a function lacks: pass a matrix or a function for M")
        if is_scipy_operator(M):
            if isinstance(A, MatrixMap) and checks.is_distributed(A.matrix):
                raise TypeError("a LinearOperator needs whole vectors: beside a distributed A, pass a function for M")
            if M.shape != A.shape:
                raise RuntimeError(f"a LinearOperator M must have A's shape {tuple(A.shape)}, not {M.shape}")

    def prepared(self, values: Tensor | None) -> Callable[[int], Operator | None]:
        """Gives M for 0, and its transpose for 1."""
        A, M = self.A, self.M
        if self.apply is None:
            if M is None:
                return lambda flip: None
            assert isinstance(A, MatrixMap)
            assert values is not None
            of_layout = preconditioners.named(M, A.layout, values)
            return lambda flip: of_layout[flip ^ A.flip]
        if is_scipy_operator(M):
            wrapped = ScipyMap("M", M, torch.empty(0, dtype=A.dtype, device=A.device))
            multiply = wrapped.product()
            return lambda flip: (wrapped.recorded_transpose or conjugated(multiply, A.dtype)) if flip else multiply
        apply = functools.partial(A.applying, self.apply, "M")
        if _takes_columns(M):
            return lambda flip: _transposed(apply) if flip else apply
        return lambda flip: functools.partial(by_columns, _transposed(apply) if flip else apply)


def _takes_columns(M: Any) -> bool:
    """Matrices and sparsum's own objects do. The user's function is promised one vector at a time."""
    return isinstance(M, Tensor) or is_foreign_sparse(M) or type(M).__module__.startswith("sparsum.")


def _transposed(apply: Operator) -> Operator:
    """Autograd's record fits one width, and a batch narrows as its columns converge."""
    recorded: dict[torch.Size, Operator] = {}

    def run(vectors: Tensor) -> Tensor:
        if vectors.shape not in recorded:
            recorded.clear()
            recorded[vectors.shape] = preconditioners.transposed(apply, vectors)
        return recorded[vectors.shape](vectors)

    return run
