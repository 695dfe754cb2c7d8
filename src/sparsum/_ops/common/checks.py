"""Checks on what users hand in. Kernels trust their indices, so nothing reaches one without passing here."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._pattern import FORMATS, Shape
from sparsum._pattern.arrange import check_element_count
from sparsum._tensor import SparseTensor
from sparsum._tensor.dense_copy import readable

# torch reads lists no deeper than this, and a list may hold itself.
MOST_NESTING = 128
INDICES = (torch.int64, torch.int32)


def checked_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if any(dtype is kind for kind in (bool, int, float, complex)):
        return torch.empty(0, dtype=dtype).dtype
    raise TypeError(f"dtype must be one of torch's, such as torch.float32, not {dtype!r}")


def refuse_listed_sparse(data: Any, name: str) -> None:
    """torch would read a list of sparse tensors element by element, into a dense one."""
    for _ in range(MOST_NESTING):
        if not (isinstance(data, list | tuple) and data):
            return
        if any(issubclass(kind, SparseTensor) for kind in set(map(type, data))):
            raise TypeError(f"{name} is a list that holds a SparseTensor: join the parts with torch.stack or torch.cat")
        data = data[0]


def as_dense(data: Any, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """A strided tensor from a tensor, an array or nested lists. It may share `data`'s memory."""
    if type(data) is Tensor and dtype is None and data.layout is torch.strided and not data.is_nested:
        return data
    dtype = checked_dtype(dtype)
    if isinstance(data, Tensor):
        if isinstance(data, SparseTensor) or data.layout != torch.strided:
            raise TypeError(f"{name} must be dense, not sparse: pass A.values() or A.to_dense()")
        if data.is_nested:
            raise TypeError(f"{name} cannot be a nested tensor: pad it with to_padded_tensor(), or unbind() it")
        return readable(data if dtype is None else data.to(dtype))
    if hasattr(type(data), "larray"):
        raise TypeError(f"{name} cannot be a distributed array: use its operators, such as @, or gather() or larray")
    refuse_listed_sparse(data, name)
    if isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked elements, whose hidden values would be read: call .filled(0) on it")
    try:
        if isinstance(data, np.ndarray):
            # torch takes neither read-only, reversed nor byte-swapped arrays.
            data = np.require(data, data.dtype.newbyteorder("="), ["C", "W", "A"])
            data = data.copy() if min(data.strides, default=0) < 0 else data
        return torch.as_tensor(data, dtype=dtype, device=arrays.CPU)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a rectangular array of numbers that fit its dtype: {error}") from None


def as_index(data: Any, name: str, rank: int) -> Tensor:
    index = as_dense(data, name)
    dtype = index.dtype
    if (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool) and index.numel():
        raise TypeError(f"{name} must hold integers, not {index.dtype}: convert them with .long()")
    if index.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimension(s), but has the shape {tuple(index.shape)}")
    if index.is_meta:
        raise ValueError(f"{name} is on the meta device, so it cannot be checked: use a device that holds data")
    if type(index) is not Tensor:
        index = index.as_subclass(Tensor)
    return (index if index.dtype in INDICES else index.long()).resolve_neg()


def common_device(device: Any, **given: Any) -> torch.device:
    """`device` if there is one, and otherwise the one that the tensors among `given` are on."""
    if device is not None:
        return torch.empty(0, device=device).device
    found = {name: data.device for name, data in given.items() if isinstance(data, Tensor)}
    if len(set(found.values())) > 1:
        places = ", ".join(f"{name} on {place}" for name, place in found.items())
        raise ValueError(f"the arrays are on different devices ({places}): move them to one, or pass device=")
    return next(iter(found.values()), None) or torch.get_default_device()


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`to` takes ten times as long to find that it has nothing to do."""
    return tensor if tensor.device == device else tensor.to(device)


def checked_shape(size: Iterable[Any]) -> Shape:
    try:
        shape = tuple(map(operator.index, size))
    except TypeError:
        raise TypeError(f"size must be a sequence of integers, not {size!r}") from None
    if shape and min(shape) < 0:
        raise ValueError(f"size {shape} has the negative dimension {min(shape)}")
    check_element_count(shape)
    return shape


def checked_extents(coords: Tensor, sizes: Sequence[int | None], name: str) -> Shape:
    """The sizes, or the least that hold each row of `coords`, having checked that every index lies inside them."""
    if (count := coords.numel()) == 0:
        return tuple(size or 0 for size in sizes)
    shape = []
    for dim, (least, greatest) in enumerate(backend_for(coords, count).extents(coords)):
        if least < 0:
            at = int(coords[dim].argmin())
            raise IndexError(f"{name.format(dim)} holds the negative index {least} at entry {at}: indices start at 0")
        if (size := sizes[dim]) is not None and greatest >= size:
            raise IndexError(
                f"{name.format(dim)} holds the index {greatest} at entry {int(coords[dim].argmax())}, which is out of "
                f"range for size {size}: pass a larger size, or subtract 1 if the indices start at 1"
            )
        shape.append(greatest + 1 if size is None else size)
    return tuple(shape)


def check_pointers(ptr: Tensor, entries: int, count: int | None, name: str) -> None:
    if len(ptr) == 0 or count not in (None, len(ptr) - 1):
        needed = "at least 1" if count is None else f"{count + 1}, one more than the size {count}"
        raise ValueError(f"{name} has {len(ptr)} elements, but needs {needed}")
    if ptr[0] != 0:
        raise ValueError(f"{name} must start at 0, not at {int(ptr[0])}")
    if (falls := ptr[1:] < ptr[:-1]).any():
        at = int(falls.nonzero()[0])
        raise ValueError(f"{name} must never fall, but goes from {int(ptr[at])} to {int(ptr[at + 1])} at {at + 1}")
    if ptr[-1] != entries:
        raise ValueError(f"{name} must end at the number of entries, {entries}, not at {int(ptr[-1])}")


def checked_index_dtype(index_dtype: torch.dtype | None, entries: int, shape: Shape) -> torch.dtype | None:
    if index_dtype not in (None, torch.int32, torch.int64):
        raise TypeError(f"index_dtype must be torch.int32 or torch.int64, not {index_dtype}")
    if index_dtype == torch.int32 and arrays.index_dtype_for(entries, *shape) != torch.int32:
        raise ValueError(f"int32 cannot index {entries} entries in the shape {shape}: use index_dtype=torch.int64")
    return index_dtype


def check_format(format: str, shape: Sequence[int]) -> None:
    if format not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(map(repr, FORMATS))}, not {format!r}")
    if format != "coo" and len(shape) != 2:
        raise ValueError(f"{format.upper()} holds matrices, but the shape is {tuple(shape)}: use COO")


def check_same_device(*tensors: Tensor) -> None:
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {' and '.join(sorted(map(str, devices)))}: "
            "move them with .to(device)"
        )


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def miniature(tensor: SparseTensor, most: int = 1) -> Tensor:
    """A dense stand-in, cut down to `most` along each dimension, on which torch checks arguments and chooses dtypes."""
    shape, values = [most if size >= most else size for size in tensor._pattern.shape], tensor._stored
    return torch.ones(shape, dtype=values.dtype, device=values.device)


def checked_dim(dim: Any, rank: int) -> int:
    """A dimension counted from 0. As in torch, a scalar accepts 0 and -1."""
    dim, span = operator.index(dim), max(rank, 1)
    if not -span <= dim < span:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-span}, {span - 1}], but got {dim})")
    return dim % span  # type: ignore[no-any-return]


def checked_dims(dims: Any, rank: int) -> Shape:
    """One dimension or several, in the order given."""
    found = tuple(checked_dim(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims]))
    if len(set(found)) != len(found):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
    return found if rank else ()
