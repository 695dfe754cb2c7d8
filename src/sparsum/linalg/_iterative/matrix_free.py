"""What derivatives need of an A that is a function, after the call that solved with it has returned."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsum.linalg._layout import Operator, Vectors
from sparsum.linalg._operator import FunctionMap, LinearMap, ScipyMap, conjugated

# Roundings by which two products with one vector may differ, as on another thread count.
SAME_PRODUCT = 1e3


def products_for_later(A: LinearMap, is_hermitian: bool = False) -> Callable[[int], Operator]:
    """As `A.product`. A loop may bind a closure's variables anew before `backward`, which makes it another matrix."""
    if not isinstance(A, FunctionMap):
        return A.product
    multiply, probe = A.product(), A.layout.noise_like(torch.empty(A.shape[1], dtype=A.dtype, device=A.device), 1)
    image, recorded = multiply(probe), A.recorded_transpose

    def product(transposed: int) -> Operator:
        if transposed and recorded and not isinstance(A, ScipyMap):
            return recorded
        if A.layout.norm(multiply(probe) - image) > SAME_PRODUCT * torch.finfo(A.dtype).eps * A.layout.norm(image):
            raise RuntimeError(
                f"A has changed since {A.name} was called, so its derivative is lost: leave the tensors that A uses "
                "unchanged until backward, and bind a loop's variables to it with functools.partial"
            )
        return conjugated(multiply, A.dtype) if transposed and is_hermitian else A.product(transposed)

    return product


def passing_trivial(
    layout: Vectors, shape: Sequence[int], solve: Callable[[int, Tensor], Tensor]
) -> Callable[[int, Tensor], Tensor]:
    """Zeros need no solve. NaN and infinity give NaN: GradScaler overflows on purpose, and looks for that."""

    def apply(flip: int, b: Tensor) -> Tensor:
        if 0 < (largest := layout.largest(b)) < math.inf:
            return solve(flip, b)
        return b.new_full((shape[flip], b.shape[1]), math.nan if largest else 0)

    return apply
