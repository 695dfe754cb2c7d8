"""Subscripts, and the functions that take slices. The result is dense when no dimension is sliced."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import arrays
from sparsum._ops.common import checks
from sparsum._ops.common.convert import to_dense, to_format
from sparsum._ops.common.lines import submatrix
from sparsum._ops.index.subscripts import along, densified_all, matrix_picks, parse
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import coalesce, follow, format_for
from sparsum._pattern.lookups import find_entries, find_entry, has_lines
from sparsum._pattern.pattern import is_mostly_empty
from sparsum._pattern.selection import Pick, Selection, selected
from sparsum._tensor import SparseTensor, implements, method, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum._tensor.mutation import as_view


def _entries(pattern: Pattern, values: Tensor, selection: Selection) -> tuple[Pattern, Tensor]:
    """Any region of any tensor."""
    coords, source = selected(pattern, selection)
    shape = selection.shape
    result, order, _ = coalesce(coords, shape, format_for(shape, pattern) if _is_sliced(selection) else "coo")
    return result, gather(values, follow(source, order), distinct=selection.block is None)


def _element(tensor: SparseTensor, position: tuple[int, ...]) -> Tensor:
    values, entry = values_of(tensor), find_entry(tensor._pattern, position)
    if entry is not None:
        found = values[entry].clone()
    elif is_differentiated(values):
        found = gather(values, values.new_full((1,), -1, dtype=torch.int64), fill=tensor.fill_value)[0].clone()
    else:
        found = values.new_full((), tensor.fill_value)
    return as_dense_view(found, (tensor, position))


def _elements(tensor: SparseTensor, rows: Pick, columns: Pick, shape: Shape) -> Tensor:
    def listed(pick: Pick) -> Tensor:
        index = pick if isinstance(pick, Tensor) else torch.tensor(pick, device=tensor._pattern.device)
        return (index if index.shape == shape else index.expand(shape).contiguous()).flatten()

    entries = find_entries(tensor._pattern, listed(rows), listed(columns))
    found = gather(values_of(tensor), entries, fill=tensor.fill_value)
    return found if len(shape) == 1 else found.view(shape).clone()


def _of_matrix(tensor: SparseTensor, pattern: Pattern, rows: Pick, columns: Pick) -> Tensor | None:
    """One pick for each dimension, of which none is empty. None where the general route is the cheaper."""
    indices = [pick for pick in (rows, columns) if isinstance(pick, Tensor)]
    if not (isinstance(rows, range) or isinstance(columns, range)):
        if not indices:
            return _element(tensor, (rows, columns))  # type: ignore[arg-type]
        return _elements(tensor, rows, columns, indices[0].shape) if indices[0].shape == indices[-1].shape else None
    if not indices and (rows, columns) == (range(pattern.shape[0]), range(pattern.shape[1])):
        return tensor
    minor = rows if pattern.major else columns
    needs_table = isinstance(minor, Tensor) or (isinstance(minor, range) and minor.step != 1)
    if needs_table and is_mostly_empty(pattern.shape[1 - pattern.major], pattern.nnz):
        return None
    result = wrap(*submatrix(pattern, values_of(tensor), rows, columns), tensor.fill_value)
    return result if indices else as_view(result)


def _is_sliced(selection: Selection) -> bool:
    return not selection.picks or selection.dims.count(None) < len(selection.dims)


def _is_whole(selection: Selection, shape: Shape) -> bool:
    return selection.shape == shape and selection.block is None and selection.picks == list(map(range, shape))


@implements(Tensor.__getitem__)
def getitem(tensor: Tensor, key: Any) -> Tensor:
    if not isinstance(tensor, SparseTensor):
        return tensor[densified_all(key)]
    pattern = tensor._pattern
    # The usual subscripts of a matrix are answered so quickly that parsing them in general would show.
    picks = matrix_picks(key, pattern) if has_lines(pattern) and not pattern.store.traced else None
    if picks is not None and (found := _of_matrix(tensor, pattern, *picks)) is not None:
        return found
    selection = parse(key, pattern)
    if not selection.shape and selection.picks and selection.block is None:
        return _element(tensor, tuple(selection.picks))  # type: ignore[arg-type]
    if _is_whole(selection, pattern.shape):
        return tensor
    values, is_sliced = values_of(tensor), _is_sliced(selection)
    if not is_sliced:
        size = math.prod(selection.shape) * values.itemsize
        arrays.require_memory(size, values.device, f"a dense result of shape {selection.shape}")
    result = wrap(*_entries(pattern, values, selection), tensor.fill_value)
    if selection.block is not None:
        return result if is_sliced else to_dense(result)
    return as_view(result) if is_sliced else as_dense_view(to_dense(result))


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
