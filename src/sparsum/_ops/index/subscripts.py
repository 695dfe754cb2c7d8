"""Reading what stands between square brackets, by torch's rules. Slices may also step backwards, as in NumPy."""

import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified
from sparsum._ops.elementwise.apply import adopted
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import check_element_count, coalesce
from sparsum._pattern.selection import Pick, Selection
from sparsum._tensor import SparseTensor

ALL = slice(None)
MASKS = (torch.bool, torch.uint8)
INDICES = (torch.int64, torch.int32)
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
    coords = pattern.coords()[:, nonzero]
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
    is_ready = index.dtype is torch.int64 and index.device == device
    index = (index.clone() if is_ready else index.to(device, torch.int64)).contiguous()
    low, high = index.aminmax()
    least, greatest = int(low), int(high)
    if least < -size or greatest >= size:
        raise _out_of_bounds(least if least < -size else greatest, dim, size)
    return index if least >= 0 else torch.where(index < 0, index + size, index)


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
                span = range(*(item if isinstance(item, slice) else ALL).indices(sizes[sliced]))
                # The step of a single element means nothing, and may not fit in int64.
                picks.append(span if len(span) > 1 else range(span[0], span[0] + 1) if span else range(0))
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
