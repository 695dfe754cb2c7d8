"""The functions that look elements up by an index tensor or a mask. Each is a subscript with stricter checks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._kernels import backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified
from sparsum._ops.create.construct import asarray
from sparsum._ops.elementwise.apply import broadcast_shape
from sparsum._ops.index.getitem import getitem
from sparsum._ops.index.subscripts import along, nonzero_coords
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import broadcast
from sparsum._tensor import SparseTensor, implements, values_at, values_of, wrap

Key = tuple[Any, ...]


def checked_index(name: str, given: Tensor, size: int, error: type[Exception], negative: bool = False) -> Tensor:
    """The index as a dense int64 tensor. Which `error` a bad element gets differs among torch's functions."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name}(): the index must be a Tensor, not {type(given).__name__}")
    index: Tensor = densified(given)
    if index.numel():
        if index.dtype not in checks.INDICES:
            raise RuntimeError(f"{name}(): Expected dtype int32 or int64 for index, but got {index.dtype}")
        for extreme in map(int, torch.aminmax(index)):
            if not -size * negative <= extreme < size:
                raise error(f"{name}(): index {extreme} is out of bounds for size {size}")
    return index.long()


def size_along(tensor: Tensor, dim: int) -> tuple[int, int]:
    """`dim` counted from 0, and its size. To these functions a 0-d tensor is a vector of one element."""
    dim = checks.checked_dim(dim, tensor.dim())
    return dim, tensor.shape[dim] if tensor.dim() else 1


def slices_key(
    name: str, input: Tensor, dim: int, index: Tensor, error: type[Exception], negative: bool = False
) -> Key:
    """The subscript of the slices that a vector names along `dim`."""
    dim, size = size_along(input, dim)
    index = checked_index(name, index, size, error, negative)
    if index.dim() > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but has the shape {tuple(index.shape)}")
    return along(dim, index.reshape(-1))


def flat_key(input: Tensor, offsets: Tensor) -> Key:
    """The subscript of the elements at a vector of row-major offsets, which are in range but may be negative."""
    offsets = (offsets % max(1, input.numel())).contiguous()
    return tuple(backend_for(offsets, len(offsets)).unravel(offsets, tuple(input.shape) or (1,), torch.int64))


def at_least_vector(tensor: Tensor) -> Tensor:
    """What these subscripts apply to, since no index tensor fits a 0-d tensor."""
    return tensor if tensor.dim() else tensor[None]


def _grid(sizes: Any, dim: int, index: Tensor) -> Key:
    """The subscript that takes `index` along `dim`, and counts up to `sizes` along the other dimensions."""
    return tuple(
        index if d == dim else torch.arange(size, device=index.device).view(-1, *[1] * (len(sizes) - 1 - d))
        for d, size in enumerate(sizes)
    )


def elements_key(name: str, input: Tensor, dim: int, index: Tensor) -> Key:
    """The subscript of the elements that gather reads and scatter writes."""
    dim, size = size_along(input, dim)
    index, sizes = at_least_vector(checked_index(name, index, size, RuntimeError)), input.shape or (1,)
    if index.numel() == 0:
        return (index,) * len(sizes)
    if index.dim() != len(sizes) or any(index.shape[d] > sizes[d] for d in range(len(sizes)) if d != dim):
        raise RuntimeError(
            f"{name}(): the index {tuple(index.shape)} must have as many dimensions as the input "
            f"{tuple(input.shape)}, and be no larger apart from dimension {dim}"
        )
    return _grid(index.shape, dim, index)


@implements("index_select")
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    error = RuntimeError if size_along(input, dim)[0] else IndexError
    found = getitem(at_least_vector(input), slices_key("index_select", input, dim, index, error))
    return found if input.dim() else found.reshape(())


@implements("gather")
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return getitem(at_least_vector(input), elements_key("gather", input, dim, index)).reshape(index.shape)


@implements("take")
def take(input: Tensor, index: Tensor) -> Tensor:
    index = checked_index("take", index, input.numel(), IndexError, negative=True)
    return getitem(at_least_vector(input), flat_key(input, index.flatten())).reshape(index.shape)


@implements("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(input, checked_index("take_along_dim", indices, input.numel(), RuntimeError).flatten())
    dim, size = size_along(input, dim)
    indices = checked_index("take_along_dim", indices, size, RuntimeError, negative=True)
    others = [pair for d, pair in enumerate(zip(input.shape, indices.shape, strict=False)) if d != dim]
    if input.dim() != indices.dim() or any(a != b and 1 not in (a, b) for a, b in others):
        raise RuntimeError(
            f"take_along_dim(): the input {tuple(input.shape)} and the indices {tuple(indices.shape)} must have "
            f"as many dimensions, and broadcast apart from dimension {dim}"
        )
    return getitem(input, _grid(input.shape, dim, indices)) if input.dim() else take(input, indices)


def mask_pattern(name: str, mask: Tensor, shape: tuple[int, ...]) -> Pattern:
    """The positions, in row-major order, where a mask that broadcasts to `shape` is true."""
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype}")
    coords = nonzero_coords(mask if mask.layout == torch.strided else asarray(mask))
    return broadcast(Pattern.from_sorted(coords.contiguous(), mask.shape), shape, "coo")[0]


@implements("masked_select")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    pattern = mask_pattern("masked_select", mask, broadcast_shape([input, mask]))
    return values_at(input, pattern).clone(memory_format=torch.contiguous_format)


@implements("nonzero", "argwhere")
def nonzero(input: SparseTensor, *, as_tuple: bool = False) -> Any:
    return nonzero_coords(at_least_vector(input)).unbind() if as_tuple else nonzero_coords(input).T.contiguous()


@implements(Tensor.__contains__)
def contains(tensor: Tensor, element: Any) -> bool:
    return bool((tensor == element).any())


@implements(functional.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if not isinstance(weight, SparseTensor):
        return functional.embedding(
            densified(input), weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        )
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError(
            "torch.nn.functional.embedding takes neither max_norm nor scale_grad_by_freq with a SparseTensor: "
            "call to_dense() first, if the dense tensor fits"
        )
    if weight.dim() != 2:
        raise RuntimeError("'weight' must be 2-D")
    pattern, rows = weight._pattern, len(weight)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise AssertionError("Padding_idx must be within num_embeddings")
    if padding_idx is not None and (values := values_of(weight)).requires_grad:
        padding = pattern.coordinate(0) == padding_idx % rows
        weight = wrap(pattern, torch.where(padding, values.detach(), values), weight.fill_value)
    found = getitem(weight, checked_index("embedding", input, rows, IndexError))
    return found if input.dim() else found.clone()
