"""Parts of a matrix, cut from its compressed lines. They come out sorted, and no other line is read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import backend_for
from sparsum._kernels.portable.slices import Part
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.lookups import entries_under
from sparsum._pattern.selection import Pick
from sparsum._tensor import SparseTensor, values_of


def cut(kernel: Callable[..., Part], part: Sequence[Tensor], *arguments: Any, distinct: bool = True) -> Part:
    """Unless a derivative will ask where each entry came from, the values travel in place of that list."""
    ptr, idx, values = part
    if not is_differentiated(values):
        return kernel(ptr, idx, values, *arguments)
    ptr, idx, source = kernel(ptr, idx, None, *arguments)
    return ptr, idx, gather(values, source, distinct=distinct)


def looked_up(kernel: Callable[..., Tensor | None], tensor: SparseTensor, *where: Any, distinct: bool) -> Any:
    """The elements that a kernel finds in a matrix that has lines, or its None. As in `cut`, the values may travel."""
    (ptr, idx), values = tensor._pattern.lines, values_of(tensor)
    if not is_differentiated(values):
        return kernel(ptr, idx, values, tensor.fill_value, *where)
    entries = kernel(ptr, idx, None, -1, *where)
    return None if entries is None else gather(values, entries, distinct=distinct, fill=tensor.fill_value)


def as_pattern(ptr: Tensor, idx: Tensor, shape: Shape, format: str) -> Pattern:
    if format != "coo":
        return Pattern(format, shape, ptr, idx)
    return Pattern(format, shape, torch.stack([backend_for(ptr, len(idx)).expand_rows(ptr, len(idx)), idx]))


def _as_index(pick: range | Tensor, like: Tensor) -> Tensor:
    return torch.arange(pick.start, pick.stop, pick.step, device=like.device) if isinstance(pick, range) else pick


def line(pattern: Pattern, values: Tensor, number: int) -> tuple[Pattern, Tensor]:
    """A whole major line, as a vector."""
    (start, end), last = entries_under(pattern, (number,)), pattern.arrays[-1]
    coords = (last[1] if pattern.format == "coo" else last).narrow_copy(0, start, end - start).unsqueeze_(0)
    return Pattern("coo", (pattern.shape[1 - pattern.major],), coords), values[start:end].clone()


def submatrix(pattern: Pattern, values: Tensor, rows: Pick, columns: Pick) -> tuple[Pattern, Tensor]:
    """The matrix of these rows and columns, which are not all, or the vector if one pick is an integer."""
    major, given = pattern.major, values
    lines, indices = (columns, rows) if major else (rows, columns)
    height, width = pattern.shape[major], pattern.shape[1 - major]
    is_line, is_across = type(lines) is int, type(indices) is int
    if is_line and type(indices) is range and indices == range(width):
        return line(pattern, values, lines)  # type: ignore[arg-type]
    lines = range(lines, lines + 1) if isinstance(lines, int) else lines
    indices = range(indices, indices + 1) if isinstance(indices, int) else indices
    (ptr, idx), backend = pattern.lines, backend_for(values, pattern.nnz)
    part = ptr, idx, values
    if not isinstance(lines, range) or lines.step != 1:
        part = cut(backend.take_rows, part, picked := _as_index(lines, ptr), distinct=picked is not lines)
    elif len(lines) < height:
        part = cut(backend.slice_rows, part, lines.start, lines.stop)
    if not isinstance(indices, range) or indices.step != 1:
        part = cut(backend.take_columns, part, picked := _as_index(indices, ptr), width, distinct=picked is not indices)
    elif len(indices) < width:
        part = cut(backend.slice_columns, part, indices.start, indices.stop)
    ptr, idx, values = part
    shape = ptr.shape[0] - 1, len(indices) if isinstance(indices, range) else indices.shape[0]
    if is_line or is_across:
        coords = idx if is_line else backend_for(ptr, len(idx)).expand_rows(ptr, len(idx))
        return Pattern("coo", (shape[is_line],), coords.unsqueeze_(0)), values.clone() if values is given else values
    return as_pattern(ptr, idx, shape[::-1] if major else shape, pattern.format), values
