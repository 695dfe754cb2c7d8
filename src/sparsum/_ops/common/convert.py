"""The same elements in another format, dtype or place, and the aliases that share them."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import collect, gather, is_positive_zero
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import backend_for
from sparsum._ops.common import checks
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, convert
from sparsum._tensor import SparseTensor, implements, method, values_of, wrap
from sparsum._tensor.aliases import become_alias, detached, is_transposed
from sparsum._tensor.fill import cast_fill

CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    "cfloat": torch.complex64,
    "cdouble": torch.complex128,
}

_SWAPS = (("csr", "csc"), ("csc", "csr"))


def rearranged(tensor: SparseTensor, pattern: Pattern, source: Source, distinct: bool = True) -> SparseTensor:
    """A copy of `tensor`'s entries on another pattern, each taken from its `source`."""
    values = values_of(tensor)
    values = values.clone() if source is None else gather(values, source, distinct=distinct)
    return wrap(pattern, values, tensor.fill_value)


@implements("clone")
def clone(input: SparseTensor, *, memory_format: Any = None) -> SparseTensor:
    return rearranged(input, input._pattern, None)


implements("detach", Tensor.data.__get__)(lambda input: detached(input))  # type: ignore[attr-defined]


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(tensor: Tensor, data: Tensor) -> None:
    if not (isinstance(tensor, SparseTensor) and isinstance(data, SparseTensor)):
        raise TypeError("`.data` cannot change a tensor between dense and sparse: make a new tensor or Parameter")
    become_alias(tensor, data)


@method
def to_format(tensor: SparseTensor, format: str) -> SparseTensor:
    pattern = tensor._pattern
    if format == pattern.format:
        return tensor
    if (format, pattern.format) not in _SWAPS or is_differentiated(values := values_of(tensor)):
        checks.check_format(format, pattern.shape)
        return rearranged(tensor, *convert(pattern, format))
    # No derivative will ask where each entry came from, so the values travel in place of that list.
    (ptr, idx), columns = pattern.arrays, pattern.shape[1 - pattern.major]
    ptr, idx, values = backend_for(values, pattern.nnz).transpose(ptr, idx, columns, values)
    return wrap(Pattern(format, pattern.shape, ptr, idx), values, tensor.fill_value)


@implements(Tensor.to_sparse)
def to_sparse(
    tensor: SparseTensor,
    sparse_dim: int | None = None,
    *,
    layout: Any = None,
    blocksize: Any = None,
    dense_dim: Any = None,
) -> SparseTensor:
    if blocksize or dense_dim or sparse_dim not in (None, tensor.dim()):
        raise NotImplementedError("a SparseTensor has no blocks or dense dimensions: use to_native() or to_dense()")
    return to_format(tensor, str(layout or "coo").removeprefix("torch.sparse_"))


for _layout in (torch.sparse_csr, torch.sparse_csc):
    implements(f"to_{str(_layout).removeprefix('torch.')}")(functools.partial(to_sparse, layout=_layout))
implements(Tensor.coalesce)(lambda tensor: tensor)
implements(Tensor.is_coalesced)(lambda tensor: True)


@implements(Tensor.contiguous)
def contiguous(tensor: SparseTensor, memory_format: Any = None) -> SparseTensor:
    """Dense torch copies a transpose here, so a write to the result must not reach the original."""
    return clone(tensor) if is_transposed(tensor) and min(tensor._pattern.shape) > 1 else tensor


@implements(Tensor.to_dense)
def to_dense(tensor: SparseTensor, dtype: torch.dtype | None = None, *, masked_grad: Any = None) -> Tensor:
    pattern, values, fill = tensor._pattern, values_of(tensor), tensor.fill_value
    dims = tuple(range(len(pattern.shape)))
    dense = collect(pattern, dims, values)
    if not is_positive_zero(fill):
        stored = collect(pattern, dims, torch.ones(pattern.nnz, dtype=torch.bool, device=values.device))
        dense = torch.where(stored, dense, dense.new_full((), fill))
    return dense if dtype is None else dense.to(dtype)


def densified(operand: Any) -> Any:
    """Use this where the operand may be dense: in torch 2.14, a dense tensor's `to_dense()` drops its tangent."""
    return to_dense(operand) if isinstance(operand, SparseTensor) else operand


@implements(Tensor.to)
def to(tensor: Any, *args: Any, memory_format: Any = None, **kwargs: Any) -> Any:
    args = tuple(x._stored if isinstance(x, SparseTensor) else x for x in args)
    if not isinstance(tensor, SparseTensor):
        return tensor.to(*args, memory_format=memory_format or torch.preserve_format, **kwargs)
    values: Any = values_of(tensor)
    moved = values.to(*args, **kwargs)
    if moved is values:
        return tensor
    non_blocking = kwargs.get("non_blocking", next((x for x in args if isinstance(x, bool)), False))
    pattern = tensor._pattern.to(moved.device, non_blocking=non_blocking)
    return wrap(pattern, moved, cast_fill(tensor.fill_value, values.dtype, moved.dtype))


for _name, _dtype in CASTS.items():
    implements(getattr(Tensor, _name))(functools.partial(to, dtype=_dtype))
implements(Tensor.cpu)(functools.partial(to, device="cpu"))
implements(Tensor.type_as)(lambda tensor, other: to(tensor, other))


@implements(Tensor.cuda)
def cuda(tensor: SparseTensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None) -> Any:
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking)


@implements(Tensor.type)
def cast(tensor: SparseTensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    probe = tensor._stored.new_empty(0)
    return probe.type() if dtype is None else to(tensor, probe.type(dtype), non_blocking=non_blocking)
