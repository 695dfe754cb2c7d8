"""Diagonals, and the triangles on either side of them."""

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels import backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import to_dense
from sparsum._ops.common.lines import cut, looked_up
from sparsum._ops.common.precision import autocast_as
from sparsum._ops.index.getitem import stand_in
from sparsum._ops.shape.join import one_fill
from sparsum._ops.shape.pad import moved
from sparsum._ops.shape.reshape import reshaped
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source
from sparsum._pattern.lookups import diagonal_length, has_lines
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum._tensor.mutation import in_place


def _stored_diagonal(tensor: SparseTensor, offset: int, dim1: int, dim2: int) -> SparseTensor:
    shape, rank = stand_in(tensor).diagonal(offset, dim1, dim2).shape, tensor.dim()
    offset, (row, column) = int(offset), checks.checked_dims((dim1, dim2), rank)
    dims = [dim for dim in range(rank) if dim not in (row, column)] + [row if offset >= 0 else column]

    def move(coords: Tensor) -> tuple[Tensor, Source]:
        kept = (coords[column] - coords[row] == offset).nonzero()[:, 0]
        return coords[:, kept][dims], kept

    return moved(tensor, ("diagonal", offset, row, column), shape, move)


@implements(torch.diagonal_copy)
def diagonal_copy(input: SparseTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    pattern = input._pattern
    is_plain = type(offset) is int and (dim1, dim2) in ((0, 1), (-2, -1)) and has_lines(pattern)
    if is_plain and (length := diagonal_length(pattern.shape, offset)) > 0:
        kernel, offset = backend_for(input._stored, length).find_diagonal, -offset if pattern.major else offset
        return looked_up(kernel, input, offset, length, distinct=True)  # type: ignore[no-any-return]
    return to_dense(_stored_diagonal(input, offset, dim1, dim2))


@implements("diagonal")
def diagonal(input: SparseTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return as_dense_view(diagonal_copy(input, offset, dim1, dim2))


implements(torch.linalg.diagonal)(lambda A, *, offset=0, dim1=-2, dim2=-1: diagonal(A, offset, dim1, dim2))


def trace(input: SparseTensor) -> Tensor:
    miniature(input).trace()
    return (diagonal_copy(input) if has_lines(input._pattern) else _stored_diagonal(input, 0, 0, 1)).sum()


implements("trace")(autocast_as(torch.trace, trace))


@implements("diag_embed")
def diag_embed(input: SparseTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> SparseTensor:
    miniature(input).diag_embed(0, dim1, dim2)
    one_fill("diag_embed", [input.fill_value, 0])
    *batch, length = input._pattern.shape
    offset, rank = operator.index(offset), len(batch) + 2
    row, column = checks.checked_dims((dim1, dim2), rank)
    others = iter(range(len(batch)))
    origins = [-1 if dim in (row, column) else next(others) for dim in range(rank)]

    def move(coords: Tensor) -> tuple[Tensor, Source]:
        coords = coords[origins]
        coords[column if offset >= 0 else row] += abs(offset)
        return coords, None

    shape = [length + abs(offset) if origin < 0 else batch[origin] for origin in origins]
    return moved(input, ("diag_embed", offset, row, column), shape, move)


@implements("diag")
def diag(input: SparseTensor, diagonal: int = 0) -> Tensor:
    miniature(input).diag()
    return diag_embed(input, diagonal) if input.dim() == 1 else diagonal_copy(input, diagonal)


implements("diagflat")(lambda input, offset=0: diag_embed(reshaped(input, (input.numel(),)), offset))


def _triangle(name: str, keeps: Callable[..., Tensor], /, input: SparseTensor, diagonal: int = 0) -> SparseTensor:
    pattern = input._pattern
    if type(diagonal) is not int or len(pattern.shape) != 2:
        getattr(miniature(input), name)(diagonal)
    one_fill(name, [input.fill_value, 0])
    if pattern.format != "coo":
        offset, is_upper = min(max(int(diagonal), -pattern.shape[0]), pattern.shape[1]), name == "triu"
        sides = (-offset, not is_upper) if pattern.major else (offset, is_upper)
        part = (*pattern.lines, values_of(input))
        ptr, idx, values = cut(backend_for(part[2], pattern.nnz).take_triangle, part, *sides)
        return wrap(Pattern(pattern.format, pattern.shape, ptr, idx), values, input.fill_value)
    rows, columns = (input._pattern.coordinate(input.dim() + dim) for dim in (-2, -1))
    return keep_entries(input, keeps(columns.long() - rows, int(diagonal)))


for _name, _keeps in {"tril": torch.le, "triu": torch.ge}.items():
    implements(f"{_name}_")(in_place(implements(_name)(functools.partial(_triangle, _name, _keeps))))
