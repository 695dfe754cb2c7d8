"""Subscripts, and the functions that take slices. The result is dense when no dimension is sliced."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.convert import to_dense, to_format
from sparsum._ops.index.subscripts import INDICES, along, checked_copy, densified_all, parse
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import coalesce, follow, format_for
from sparsum._pattern.pattern import is_mostly_empty
from sparsum._pattern.selection import Selection, selected
from sparsum._tensor import SparseTensor, implements, method, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum._tensor.mutation import as_view


def _row(pattern: Pattern, values: Tensor, row: int, shape: Shape) -> tuple[Pattern, Tensor]:
    ptr, idx = pattern.arrays
    start, stop = ptr[row : row + 2].tolist()
    return Pattern("coo", shape, idx[None, start:stop].clone()), values[start:stop].clone()


def _submatrix(
    pattern: Pattern, values: Tensor, rows: range | Tensor, columns: range, shape: Shape
) -> tuple[Pattern, Tensor]:
    """Rows and adjacent columns of a CSR matrix, or the reverse of a CSC one. They come out sorted."""
    (ptr, idx), major, backend = pattern.arrays, pattern.major, backend_for(values, pattern.nnz)
    # Unless a derivative will ask where each entry came from, the values travel in place of that list.
    tracked = is_differentiated(values)
    moved, distinct = None if tracked else values, isinstance(rows, range)
    if isinstance(rows, range) and rows != range(pattern.shape[major]):
        rows = torch.arange(rows.start, rows.stop, rows.step, device=ptr.device)
    if not isinstance(rows, range):
        ptr, idx, moved = backend.take_rows(ptr, idx, moved, rows)
    if len(columns) < pattern.shape[1 - major]:
        ptr, idx, moved = backend.slice_columns(ptr, idx, moved, columns.start, columns.stop)
    assert moved is not None
    return Pattern(pattern.format, shape, ptr, idx), gather(values, moved, distinct=distinct) if tracked else moved


def _rising_columns(pattern: Pattern, values: Tensor, columns: Tensor, shape: Shape) -> tuple[Pattern, Tensor]:
    """Columns of a CSR matrix, or rows of a CSC one, as a mask picks them. A table renumbers them, with no sort."""
    (ptr, idx), width = pattern.arrays, pattern.shape[1 - pattern.major]
    table = idx.new_full((width,), -1)
    table[columns] = torch.arange(len(columns), dtype=idx.dtype, device=idx.device)
    renumbered = gather(table, idx)
    source = (renumbered >= 0).nonzero()[:, 0]
    new_arrays = torch.searchsorted(source, ptr.long()).to(ptr.dtype), gather(renumbered, source)
    return Pattern(pattern.format, shape, *new_arrays), gather(values, source, distinct=True)


def _entries(pattern: Pattern, values: Tensor, selection: Selection) -> tuple[Pattern, Tensor]:
    picks, shape, dims, block = selection
    if pattern.format != "coo" and 0 not in shape:
        minor = 1 - pattern.major
        rows, columns = picks[1 - minor], picks[minor]
        if isinstance(columns, range) and columns.step == 1:
            if isinstance(rows, int):
                if len(shape) == 1 and len(columns) == pattern.shape[minor]:
                    return _row(pattern, values, rows, shape)
            elif len(shape) == 2 and dims[minor] == minor:
                return _submatrix(pattern, values, rows, columns, shape)
        elif (
            isinstance(columns, Tensor)
            and isinstance(rows, range)
            and rows == range(pattern.shape[1 - minor])
            and (len(shape), columns.dim(), dims[1 - minor]) == (2, 1, 1 - minor)
            and not is_mostly_empty(pattern.shape[minor], pattern.nnz)
            and (columns.diff() > 0).all()
        ):
            return _rising_columns(pattern, values, columns, shape)
    coords, source = selected(pattern, selection)
    result, order, _ = coalesce(coords, shape, format_for(shape, pattern) if _is_sliced(selection) else "coo")
    return result, gather(values, follow(source, order), distinct=block is None)


def _is_index_vector(key: Tensor) -> bool:
    return key.dtype in INDICES and key.dim() == 1 and key.numel() > 0 and key.layout is torch.strided


def _is_sliced(selection: Selection) -> bool:
    return not selection.picks or selection.dims.count(None) < len(selection.dims)


def _is_whole(selection: Selection, shape: Shape) -> bool:
    return selection.shape == shape and selection.block is None and selection.picks == list(map(range, shape))


@implements(Tensor.__getitem__)
def getitem(tensor: Tensor, key: Any) -> Tensor:
    if not isinstance(tensor, SparseTensor):
        return tensor[densified_all(key)]
    pattern = tensor._pattern
    if type(key) is Tensor and pattern.format == "csr" and _is_index_vector(key):
        # A mini-batch of rows is gathered so quickly that parsing would show.
        height, width = pattern.shape
        rows, values = checked_copy(key, 0, height, pattern.device), values_of(tensor)
        return wrap(*_submatrix(pattern, values, rows, range(width), (rows.shape[0], width)), tensor.fill_value)
    selection = parse(key, pattern)
    if _is_whole(selection, pattern.shape):
        return tensor
    values, is_sliced = values_of(tensor), _is_sliced(selection)
    if not is_sliced:
        size = math.prod(selection.shape) * values.itemsize
        arrays.require_memory(size, values.device, f"a dense result of shape {selection.shape}")
    result = wrap(*_entries(pattern, values, selection), tensor.fill_value)
    if selection.block is not None:
        return result if is_sliced else to_dense(result)
    return as_view(result) if is_sliced else as_dense_view(to_dense(result), (tensor, tuple(selection.picks)))


@method
def iterate(tensor: SparseTensor) -> Iterator[Tensor]:
    """One row at a time. torch's own would make them all first."""
    pattern = tensor._pattern
    if not pattern.shape:
        raise TypeError("iteration over a 0-d tensor")
    # Each row of a CSC matrix would cost a pass over all its entries.
    by_rows = to_format(tensor, "coo") if pattern.format == "csc" else tensor
    return (getitem(by_rows, row) for row in range(pattern.shape[0]))


def stand_in(tensor: Tensor) -> Tensor:
    """A dense tensor of this shape in one element's memory, on which torch's views check their arguments."""
    return torch.empty((), device=arrays.CPU).expand(tensor.shape)


@implements("select")
def select(input: SparseTensor, dim: int, index: int) -> Tensor:
    stand_in(input).select(dim, index)
    return getitem(input, along(checks.checked_dim(dim, input.dim()), int(index)))


@implements("narrow")
def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    start = densified_all(start)
    stand_in(input).narrow(dim, start, length)
    dim = checks.checked_dim(dim, input.dim())
    start = int(start) + (input.shape[dim] if start < 0 else 0)
    return getitem(input, along(dim, slice(start, start + length)))


implements("narrow_copy")(lambda input, dim, start, length: narrow(input, dim, start, length).clone())
implements("select_copy")(lambda input, dim, index: select(input, dim, index).clone())
