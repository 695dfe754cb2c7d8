"""What Python's operators need besides their functions: operands from NumPy and SciPy, and a dense left side."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._ops.common.checks import as_dense
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._ops.elementwise.apply import everywhere
from sparsum._tensor import SparseTensor, implements, method


@method
def as_operand(other: Any, function: Any) -> Tensor | None:
    if isinstance(other, np.ndarray):
        return as_dense(other, "an operand")
    if not is_foreign_sparse(other):
        return None
    import scipy.sparse

    if isinstance(other, scipy.sparse.spmatrix) and function in (torch.mul, Tensor.mul_):
        raise TypeError(
            f"* is the matrix product for a {type(other).__name__}, but elementwise for a SparseTensor: "
            "write A @ S, or A * sparsum.asarray(S)"
        )
    return asarray(other, device="cpu")


# Called by name, torch's reflected division goes through the reciprocal, which differs for complex infinities.
implements(Tensor.__rdiv__)(functools.partial(everywhere, Tensor.__rdiv__))
implements(Tensor.__reversed__)(lambda self: self.flip(0) if self.dim() else self)
# With a Parameter or in-place on the left, the dense tensor's operator runs first, and is dispatched to ours.
for _name, _operator in vars(SparseTensor).items():
    if getattr(_operator, "__name__", None) == "operate":
        _inherited = getattr(Tensor, _name)
        if _inherited not in (Tensor.__rdiv__, Tensor.neg, Tensor.positive, Tensor.abs):
            implements(_inherited)(_operator)
