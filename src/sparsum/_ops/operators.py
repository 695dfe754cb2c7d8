"""Python's operators, set on the class: torch's own would cost a dispatch, and swallow a handler's TypeError."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import SymFloat, SymInt, Tensor

from sparsum._tensor import SparseTensor, eager_only
from sparsum._tensor.dispatch import FUNCTIONS

# Each operator, and the Tensor method that does its work.
BINARY = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "matmul": "matmul"}
OPERANDS = (Tensor, int, float, numbers.Number, np.bool_, SymInt, SymFloat)


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(Tensor, name)

    @eager_only
    def operate(self: SparseTensor, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        return FUNCTIONS[function](other, self) if reflected else FUNCTIONS[function](self, other)

    return operate


for _symbol, _name in BINARY.items():
    setattr(SparseTensor, f"__{_symbol}__", _operator(_name, reflected=False))
    setattr(SparseTensor, f"__r{_symbol}__", _operator(_name, reflected=True))
    if hasattr(Tensor, f"{_name}_"):
        setattr(SparseTensor, f"__i{_symbol}__", _operator(f"{_name}_", reflected=False))
