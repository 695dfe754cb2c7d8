"""Python's operators. Each goes straight to its function's handler: torch's own would swallow a TypeError."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor

from sparsum._tensor.dispatch import FUNCTIONS
from sparsum._torch import eager_only

# Each operator, and the torch function that does its work.
BINARY = {
    **{name: name for name in ("add", "sub", "mul", "matmul", "pow")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}
OPERANDS = (Tensor, int, float, numbers.Number, np.bool_, SymInt, SymFloat)


def binary(function: Callable[..., Any], reflected: bool = False) -> Any:
    @eager_only
    def operate(self: Tensor, other: Any) -> Any:
        if not isinstance(other, OPERANDS) and (other := FUNCTIONS["as_operand"](other, function)) is None:
            return NotImplemented
        return FUNCTIONS[function](other, self) if reflected else FUNCTIONS[function](self, other)

    return operate


def arithmetic(symbol: str) -> tuple[Any, Any, Any]:
    """The plain, reflected and in-place operators."""
    function = getattr(torch, BINARY[symbol])
    return binary(function), binary(function, reflected=True), binary(getattr(Tensor, f"{BINARY[symbol]}_"))


def unary(symbol: str) -> Any:
    function = getattr(torch, UNARY[symbol])

    @eager_only
    def operate(self: Tensor) -> Any:
        return FUNCTIONS[function](self)

    return operate
