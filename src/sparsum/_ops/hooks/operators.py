"""Python's operators, set on the class: torch's own would cost a dispatch, and swallow a handler's TypeError."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor

from sparsum._ops.common.checks import as_dense
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._ops.elementwise import pointwise  # noqa: F401  Their handlers must be registered first.
from sparsum._ops.elementwise.apply import everywhere
from sparsum._tensor import SparseTensor, eager_only
from sparsum._tensor.dispatch import FUNCTIONS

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


def _from_scipy(matrix: Any, function: Any) -> SparseTensor:
    import scipy.sparse

    if isinstance(matrix, scipy.sparse.spmatrix) and function in (torch.mul, Tensor.mul_):
        raise TypeError(
            f"* is the matrix product for a {type(matrix).__name__}, but elementwise for a SparseTensor: "
            "write A @ S, or A * sparsum.asarray(S)"
        )
    return asarray(matrix, device="cpu")


def _binary(function: Any, reflected: bool = False) -> Callable[..., Any]:
    @eager_only
    def operate(self: Tensor, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            if isinstance(other, np.ndarray):
                other = as_dense(other, "an operand")
            elif is_foreign_sparse(other):
                other = _from_scipy(other, function)
            else:
                return NotImplemented
        return FUNCTIONS[function](other, self) if reflected else FUNCTIONS[function](self, other)

    return operate


def _unary(function: Any) -> Callable[..., Any]:
    return eager_only(lambda self: FUNCTIONS[function](self))


def _define(symbol: str, operate: Callable[..., Any]) -> None:
    setattr(SparseTensor, f"__{symbol}__", operate)
    # With a Parameter or in-place on the left, the dense tensor's operator runs first, and is dispatched here.
    if (inherited := getattr(Tensor, f"__{symbol}__")) not in FUNCTIONS:
        FUNCTIONS[inherited] = operate


# Called by name, torch's reflected division goes through the reciprocal, which differs for complex infinities.
FUNCTIONS[Tensor.__rdiv__] = functools.partial(everywhere, Tensor.__rdiv__)
FUNCTIONS[Tensor.__reversed__] = lambda self: self.flip(0) if self.dim() else self
for _symbol, _name in BINARY.items():
    _define(_symbol, _binary(getattr(torch, _name)))
    _define(f"r{_symbol}", _binary(getattr(torch, _name), reflected=True))
    if hasattr(Tensor, f"{_name}_"):
        _define(f"i{_symbol}", _binary(getattr(Tensor, f"{_name}_")))
for _symbol in COMPARISONS:
    _define(_symbol, _binary(getattr(torch, _symbol)))
for _symbol, _name in UNARY.items():
    _define(_symbol, _unary(getattr(torch, _name)))
