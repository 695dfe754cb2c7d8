"""Contractions that name dimensions by position."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._einsum.equation import EinsumError, label_for
from sparsum._einsum.plan import einsum
from sparsum._ops.common import checks
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import eager_only, implements


def _as_tensor(array: Any) -> Tensor:
    if is_foreign_sparse(array):
        return asarray(array)
    return array if isinstance(array, Tensor) else checks.as_dense(array, "the operand")


@eager_only
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """NumPy's tensordot, for dense and sparse operands.

    It sums the last `axes` dimensions of `a` with the first of `b`, or the dimensions in a pair of lists.
    """
    a, b = _as_tensor(a), _as_tensor(b)
    if isinstance(axes, Tensor | np.ndarray):
        axes = axes.item() if axes.reshape(-1).shape == (1,) else axes.tolist()
    if isinstance(axes, numbers.Integral):
        if not 0 <= int(axes) <= min(a.dim(), b.dim()):
            raise EinsumError(f"tensordot cannot sum {axes} dimensions of operands that have {a.dim()} and {b.dim()}")
        axes = range(-int(axes), 0), range(int(axes))
    if not isinstance(axes, Sequence) or len(axes) != 2:
        raise EinsumError(f"tensordot needs a number of dimensions, or a list of them for each operand, not {axes!r}")
    a_dims, b_dims = (checks.checked_dims(dims, x.dim()) for dims, x in zip(axes, (a, b), strict=True))
    if len(a_dims) != len(b_dims):
        raise EinsumError(f"tensordot needs as many dimensions of each operand, but got {a_dims} and {b_dims}")
    first = [label_for(dim) for dim in range(a.dim())]
    second = [first[a_dims[b_dims.index(dim)]] if dim in b_dims else label_for(a.dim() + dim) for dim in range(b.dim())]
    output = [label for label in first + second if (label in first) != (label in second)]
    return einsum(f"{''.join(first)},{''.join(second)}->{''.join(output)}", a, b)


@eager_only
def transpose(a: Any, axes: Sequence[int] | None = None) -> Tensor:
    """NumPy's transpose: the dimensions in the order `axes`, or reversed."""
    tensor = _as_tensor(a)
    return tensor.permute(tuple(reversed(range(tensor.dim())) if axes is None else axes))


implements(torch.tensordot)(lambda a, b, dims=2: tensordot(a, b, dims))


@implements("inner")
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(
            f"inner needs one last dimension, but the shapes are {tuple(input.shape)} and {tuple(other.shape)}"
        )
    return tensordot(input, other, ([-1], [-1]))
