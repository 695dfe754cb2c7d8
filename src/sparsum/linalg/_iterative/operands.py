"""Turns the user's arrays into the rows that an iterative solver works on, and back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsum._tensor import values_of
from sparsum.linalg import _checks as checks
from sparsum.linalg._layout import Layout


class Operands:
    """Those of a matrix that one process holds."""

    matrix: Any
    flip = 0

    def __init__(self, name: str, A: Any) -> None:
        self.name, self.matrix = name, checks.square_matrix(name, A)
        self.layout, self.values = Layout(self.matrix._pattern), values_of(self.matrix)

    def inward(self, operand: Any, name: str) -> Tensor:
        is_replicated = checks.is_distributed(operand) and operand.split is None
        whole = checks.dense_operand(self.name, operand.larray if is_replicated else operand, name)
        checks.check_right_side(self.matrix, whole, name)
        return whole

    def outward(self, rows: Tensor) -> Any:
        return rows

    def applying(self, function: Callable[[Any], Any], vector: Tensor) -> Tensor:
        """The function gets a copy, which it may overwrite."""
        return self.inward(function(self.outward(vector.clone())), "the result of M").reshape(vector.shape)
