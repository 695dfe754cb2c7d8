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
from sparsum._ops.common.checks import INDICES
from sparsum._ops.common.convert import to_dense, to_format
from sparsum._ops.common.lines import looked_up, submatrix
from sparsum._ops.index.subscripts import along, densified_all, matrix_picks, parse
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import coalesce, follow, format_for
from sparsum._pattern.lookups import entries_under, has_lines
from sparsum._pattern.pattern import is_mostly_empty
from sparsum._pattern.selection import Selection, selected
from sparsum._tensor import SparseTensor, implements, method, unpacked, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum._tensor.mutation import as_view


def _entries(pattern: Pattern, values: Tensor, selection: Selection) -> tuple[Pattern, Tensor]:
    """Any region of any tensor."""
    coords, source = selected(pattern, selection)
    shape = selection.shape
    result, order, _ = coalesce(coords, shape, format_for(shape, pattern) if _is_sliced(selection) else "coo")
    return result, gather(values, follow(source, order), distinct=selection.block is None)


def _element(tensor: SparseTensor, position: tuple[int, ...]) -> Tensor:
    pattern, values, _ = unpacked(tensor)
    entry, end = entries_under(pattern, position[::-1] if pattern.major else position)
    if entry < end:
        found = values[entry].clone()
    elif is_differentiated(values):
        found = gather(values, values.new_full((1,), -1, dtype=torch.int64), fill=tensor.fill_value)[0].clone()
    else:
        found = values.new_full((), tensor.fill_value)
    return as_dense_view(found, (tensor, position))


def _elements(tensor: SparseTensor, rows: Tensor, columns: Tensor) -> Tensor | None:
    """The elements that two index tensors of one shape name. None if any lies outside, or they need converting."""
    pattern, shape = tensor._pattern, rows.shape
    is_plain = rows.dtype in INDICES and columns.dtype in INDICES and rows.layout is columns.layout is torch.strided
    if not (is_plain and shape and shape == columns.shape and rows.device == columns.device == pattern.device):
        return None
    lines, indices = (columns, rows) if pattern.major else (rows, columns)
    if len(shape) > 1:
        lines, indices = lines.flatten(), indices.flatten()
    kernel = backend_for(rows, rows.numel()).find_entries
    found = looked_up(kernel, tensor, lines, indices, pattern.shape[1 - pattern.major], distinct=False)
    return found if found is None or len(shape) == 1 else found.view(shape).clone()  # type: ignore[no-any-return]


def _of_matrix(tensor: SparseTensor, pattern: Pattern, key: Any) -> Tensor | None:
    """What a plain subscript takes from a matrix that has lines. None where the general route must answer."""
    is_pairs = type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is Tensor
    if is_pairs and (found := _elements(tensor, *key)) is not None:
        return found
    if (picks := matrix_picks(key, pattern)) is None:
        return None
    rows, columns = picks
    is_view = type(rows) is not Tensor and type(columns) is not Tensor
    if type(rows) is not range and type(columns) is not range:
        if is_view:
            return _element(tensor, picks)  # type: ignore[arg-type]
        like = rows if isinstance(rows, Tensor) else columns
        return _elements(tensor, *[x if isinstance(x, Tensor) else torch.full_like(like, x) for x in picks])  # type: ignore[arg-type]
    if is_view and rows == range(pattern.shape[0]) and columns == range(pattern.shape[1]):
        return tensor
    minor = rows if pattern.major else columns
    needs_table = type(minor) is Tensor or (type(minor) is range and minor.step != 1)
    if needs_table and is_mostly_empty(pattern.shape[1 - pattern.major], pattern.nnz):
        return None
    result = wrap(*submatrix(pattern, values_of(tensor), rows, columns), tensor.fill_value)
    return as_view(result) if is_view else result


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
    if has_lines(pattern) and not pattern.store.traced and (found := _of_matrix(tensor, pattern, key)) is not None:
        return found
    selection = parse(key, pattern)
    if not selection.shape and selection.picks and selection.block is None:
        return _element(tensor, tuple(selection.picks))  # type: ignore[arg-type]
    indices = [pick for pick in selection.picks if isinstance(pick, Tensor) and pick.shape == selection.shape]
    if len(indices) == 2 and has_lines(pattern) and (found := _elements(tensor, *indices)) is not None:
        return found
    if _is_whole(selection, pattern.shape):
        return tensor
    values, is_sliced = values_of(tensor), _is_sliced(selection)
    if not is_sliced:
        size = math.prod(selection.shape) * values.itemsize
        remedy = "index one dimension at a time for a sparse submatrix, as in A[rows][:, columns]"
        arrays.require_memory(size, values.device, f"a dense result of shape {selection.shape}", remedy)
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
