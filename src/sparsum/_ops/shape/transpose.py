"""Reordering dimensions. A CSR or CSC transpose is an alias; anything else is a sorted copy."""

from typing import Any

from sparsum._ops.common import checks
from sparsum._ops.common.convert import rearranged
from sparsum._ops.index.getitem import stand_in
from sparsum._pattern import arrange
from sparsum._tensor import SparseTensor, implements, method
from sparsum._tensor.aliases import transposed
from sparsum._tensor.dispatch import attribute
from sparsum._tensor.mutation import as_view


@implements("permute")
def permute(input: SparseTensor, *order: Any, dims: Any = None) -> SparseTensor:
    pattern = input._pattern
    given = dims if dims is not None else order[0] if len(order) == 1 and not isinstance(order[0], int) else order
    found = checks.checked_dims(given, len(pattern.shape))
    if len(given) != len(pattern.shape):
        raise RuntimeError(
            f"permute needs {len(pattern.shape)} dims for the shape {pattern.shape}, but got {len(given)}"
        )
    if found == tuple(sorted(found)):
        return input
    return (
        as_view(rearranged(input, *arrange.permute(pattern, found))) if pattern.format == "coo" else transposed(input)
    )


@implements("transpose", "swapdims")
def transpose(input: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    rank = len(input._pattern.shape)
    a, b = checks.checked_dim(dim0, rank), checks.checked_dim(dim1, rank)
    return permute(input, [b if dim == a else a if dim == b else dim for dim in range(rank)])


@method
@implements(*attribute("T", "numpy_T"))
def reverse_dims(tensor: SparseTensor) -> SparseTensor:
    pattern = tensor._pattern
    return permute(tensor, range(len(pattern.shape))[::-1]) if pattern.format == "coo" else transposed(tensor)


@implements("t")
def t(input: SparseTensor) -> SparseTensor:
    if input.dim() > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input.dim()}D")
    return reverse_dims(input)


@implements(*attribute("mT", "mT"))
def matrix_transpose(tensor: SparseTensor) -> SparseTensor:
    if tensor.dim() == 1:
        raise RuntimeError("tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor.")
    return transpose(tensor, -2, -1) if tensor.dim() else tensor


implements("swapaxes")(lambda input, axis0, axis1: transpose(input, axis0, axis1))


@implements("movedim", "moveaxis")
def movedim(input: SparseTensor, source: Any, destination: Any) -> SparseTensor:
    stand_in(input).movedim(source, destination)
    rank = len(input._pattern.shape)
    moves = dict(zip(checks.checked_dims(destination, rank), checks.checked_dims(source, rank), strict=True))
    others = (dim for dim in range(rank) if dim not in moves.values())
    return permute(input, [moves[dim] if dim in moves else next(others) for dim in range(rank)])
