"""torch's three other ways to ask for a norm, for any kind of array that has a vector norm."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks

Dtype = torch.dtype | None


def _probe(input: Any) -> Tensor:
    """A dense stand-in of at most one element, on which torch checks the arguments."""
    return torch.ones([min(size, 1) for size in input.shape], dtype=input.dtype, device="cpu")


def front_ends(
    vector_norm: Callable[..., Any], line_sums: Callable[[Any, int, Dtype], Any], refusal: Callable[[Any], Exception]
) -> dict[Any, Callable[..., Any]]:
    """A handler for each. `line_sums` adds magnitudes and keeps the dimension, and `refusal` is for spectral norms."""

    def matrix_norm(
        input: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Dtype = None
    ) -> Any:
        torch.linalg.matrix_norm(_probe(input), ord, dim, dtype=dtype)
        if ord in ("nuc", 2, -2):
            raise refusal(ord)
        if ord == "fro" or 0 in input.shape:
            return vector_norm(input, 2, dim, keepdim, dtype=dtype)
        return (torch.amax if ord > 0 else torch.amin)(line_sums(input, dim[math.isinf(ord)], dtype), dim, keepdim)

    def linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None) -> Any:
        torch.linalg.norm(probe := _probe(input), ord, dim, dtype=dtype)
        dims = checks.checked_dims(range(probe.dim()) if dim is None else dim, probe.dim())
        if ord is not None and len(dims) == 2:
            return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
        return vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)

    def norm(input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Dtype = None) -> Any:
        if isinstance(p, str) and (p != "fro" or (isinstance(dim, tuple | list) and len(dim) > 2)):
            return matrix_norm(input, p, tuple(range(input.ndim)) if dim is None else dim, keepdim, dtype=dtype)
        return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)

    return {torch.linalg.matrix_norm: matrix_norm, torch.linalg.norm: linalg_norm, "norm": norm}
