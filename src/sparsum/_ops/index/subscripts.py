"""Reading what stands between square brackets, by torch's rules. Slices may also step backwards, as in NumPy."""

import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.checks import INDICES
from sparsum._ops.common.convert import densified
from sparsum._ops.elementwise.apply import adopted
from sparsum._pattern import Pattern, Shape, plain
from sparsum._pattern.arrange import check_element_count, coalesce
from sparsum._pattern.selection import Pick, Selection
from sparsum._tensor import SparseTensor

ALL = slice(None)
MASKS = (torch.bool, torch.uint8)
# torch reads a list shorter than this as a tuple, if it holds anything but numbers.
SHORT_LIST = 32
_NESTED = (Tensor, np.ndarray, Sequence, slice, NoneType, EllipsisType)
_BASIC = frozenset({int, bool, slice, NoneType, EllipsisType})


def nonzero_coords(tensor: Tensor) -> Tensor:
    """The int64 coordinates of a dense or sparse tensor's nonzero elements, in row-major order."""
    if not isinstance(tensor, SparseTensor):
        return tensor.nonzero().T
    pattern, nonzero = tensor._pattern, tensor._stored != 0
    if tensor.fill_value != 0:
        count = pattern.numel - pattern.nnz
        arrays.require_memory(8 * len(pattern.shape) * count, pattern.device, f"a list of {count:,} positions")
        return nonzero_coords(tensor.with_values(nonzero, fill_value=True).to_dense())
    coords, kept = pattern.coords(), nonzero.nonzero()[:, 0]
    coords = torch.stack([gather(row, kept) for row in coords]) if pattern.shape else coords[:, kept]
    return (coalesce(coords, pattern.shape).pattern.coords() if pattern.format == "csc" else coords).long()


def as_tuple(key: Any) -> tuple[Any, ...]:
    if isinstance(key, tuple):
        return key
    if isinstance(key, list) and len(key) < SHORT_LIST and any(isinstance(item, _NESTED) for item in key):
        return tuple(key)
    return (key,)


def along(dim: int, item: Any) -> tuple[Any, ...]:
    """The subscript that applies `item` to one dimension."""
    return (*[ALL] * dim, item)


def _converted(item: Any) -> Any:
    """An item as one of the basic types, or else as a mask or an index tensor that has dimensions."""
    if isinstance(item, np.ndarray | Sequence) and not isinstance(item, str):
        item = checks.as_dense(item, "an index")
        item = item if item.dtype in MASKS else item.long()
    if not isinstance(item, Tensor):
        if isinstance(item, np.bool_):
            return bool(item)
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices, "
            f"not {type(item).__name__}"
        )
    dtype = item.dtype
    if item.dim() == 0 and not (dtype.is_floating_point or dtype.is_complex):
        return bool(item) if dtype in MASKS else int(item)
    if dtype in INDICES:
        return item if type(item) is Tensor and item.layout == torch.strided else item.to_dense().as_subclass(Tensor)
    if dtype not in MASKS:
        raise IndexError(f"tensors used as indices must be long, int, byte or bool tensors, not {dtype}")
    return adopted([item])[0]


def _out_of_bounds(index: int, dim: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")


def checked_copy(index: Tensor, dim: int, size: int, device: torch.device) -> Tensor:
    """An index tensor that is not empty, in int64, counted from 0 and in memory of its own."""
    index = checks.on_device(index, device)
    if (copy := backend_for(index, index.numel()).checked_index(index, size)) is None:
        least, greatest = map(int, index.aminmax())
        raise _out_of_bounds(least if least < -size else greatest, dim, size)
    return plain(copy)


def _span(item: slice, size: int) -> range:
    span = range(*item.indices(size))
    # The step of a single element means nothing, and may not fit in int64.
    return span if len(span) > 1 else range(span[0], span[0] + 1) if span else range(0)


def _plain_pick(item: Any, size: int, device: torch.device) -> Pick | None:
    """What an integer, a slice, or a vector of indices or flags takes from a dimension. None if it is odd or empty."""
    if type(item) is slice:
        return _span(item, size) or None
    if type(item) in (list, np.ndarray) or isinstance(item, np.integer):
        item = _converted(item)
    if type(item) is int:
        return item % size if -size <= item < size else None
    if type(item) is not Tensor or item.dim() != 1 or item.layout is not torch.strided or not (count := item.numel()):
        return None
    index: Tensor | None = None
    if item.dtype in INDICES:
        index = backend_for(item := checks.on_device(item, device), count).checked_index(item, size)
    elif item.dtype is torch.bool and count == size:
        index = checks.on_device(item, device).nonzero().squeeze_(1)
    return plain(index) if index is not None and index.numel() else None


def matrix_picks(key: Any, pattern: Pattern) -> tuple[Pick, Pick] | None:
    """The rows and columns that one or two plain items take from a matrix. `parse` reads, or refuses, all else."""
    items, (height, width), device = key if type(key) is tuple else as_tuple(key), pattern.shape, pattern.device
    if not 0 < len(items) <= 2 or (rows := _plain_pick(items[0], height, device)) is None:
        return None
    columns = _plain_pick(items[1], width, device) if len(items) == 2 else range(width) or None
    return None if columns is None else (rows, columns)


def _block_shape(shapes: list[Shape]) -> Shape:
    if len(shapes) == 1:
        return shapes[0]
    try:
        return tuple(torch.broadcast_tensors(*(torch.empty(()).expand(shape) for shape in shapes))[0].shape)
    except RuntimeError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
        ) from None


def parse(key: Any, pattern: Pattern) -> Selection:
    """The region that `key` names, with every index checked and copied."""
    sizes, device = pattern.shape, pattern.device
    items = [item if type(item) in _BASIC else _converted(item) for item in as_tuple(key)]
    spare, ellipses = len(sizes), 0
    for item in items:
        if item is ...:
            ellipses += 1
        elif type(item) in _BASIC:
            spare -= type(item) in (int, slice)
        else:
            spare -= item.dim() if item.dtype in MASKS else 1
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {len(sizes)}")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")

    picks: list[Pick] = []
    dims: list[int | None] = []
    shape: list[int] = []
    # The shape of each index tensor, and the axes at which they stand.
    shapes: list[Shape] = []
    places: set[int] = set()
    for item in items if ellipses else [*items, ...]:
        dim, kind = len(picks), type(item)
        if kind is slice or kind is EllipsisType:
            for sliced in range(dim, dim + (1 if kind is slice else spare)):
                picks.append(span := _span(item if isinstance(item, slice) else ALL, sizes[sliced]))
                dims.append(sliced)
                shape.append(len(span))
        elif kind is int:
            if not -sizes[dim] <= item < sizes[dim]:
                raise _out_of_bounds(item, dim, sizes[dim])
            picks.append(item % sizes[dim])
        elif item is None:
            dims.append(None)
            shape.append(1)
        else:
            places.add(len(shape))
            if kind is bool:
                shapes.append((int(item),))
            elif item.dtype in INDICES:
                picks.append(item)
                shapes.append(tuple(item.shape))
            elif item.shape == sizes[dim : dim + item.dim()]:
                coords = nonzero_coords(item)
                picks.extend(coords)
                shapes.append((coords.shape[1],))
            else:
                raise IndexError(
                    f"The shape of the mask {list(item.shape)} does not match the shape of the indexed tensor "
                    f"{list(sizes)} from dimension {dim}"
                )
    if not shapes:
        return Selection(picks, tuple(shape), dims, None)

    # Index tensors that a slice separates put their axes first.
    block, at = _block_shape(shapes), places.pop() if len(places) == 1 else 0
    shape[at:at], dims[at:at] = block, [None] * len(block)
    check_element_count(shape)
    for dim, pick in enumerate(picks):
        if not isinstance(pick, int | range):
            # Indices that broadcast to nothing are never used, and torch does not check them.
            picks[dim] = 0 if 0 in block else checked_copy(pick, dim, sizes[dim], device)
    return Selection(picks, tuple(shape), dims, range(at, at + len(block)))


def densified_all(argument: Any) -> Any:
    """An argument of a dense tensor's own indexing, with any sparse mask, index or value in it made dense."""
    return type(argument)(map(densified_all, argument)) if type(argument) in (tuple, list) else densified(argument)
