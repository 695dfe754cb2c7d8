"""Reading a tensor's arrays, and keeping its pattern for other values."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.convert import rearranged, to_dense
from sparsum._ops.common.lines import cut
from sparsum._pattern import Pattern, plain
from sparsum._tensor import SparseTensor, implements, method, values_of, wrap
from sparsum._tensor.aliases import exposed, own_object, shared_values
from sparsum._tensor.dense_copy import DenseCopy
from sparsum._tensor.fill import checked_fill
from sparsum._tensor.mutation import as_view
from sparsum._torch import hidden_functions, native_indices, native_values

implements(Tensor.values)(shared_values)


@implements(Tensor.indices, native_indices)
def indices(tensor: SparseTensor) -> Tensor:
    """The coordinates of the entries in the order of `values()`, in any format."""
    return arrays.copy(tensor._pattern.coords(), torch.int64)


def _compressed_array(name: str, format: str, which: int, tensor: SparseTensor) -> Tensor:
    if tensor.format != format:
        raise RuntimeError(
            f"{name}() needs a {format.upper()} matrix, not {tensor.format.upper()}: call to{format}() first"
        )
    return arrays.copy(tensor._pattern.arrays[which], torch.int64)


for _format, _names in {"csr": ("crow_indices", "col_indices"), "csc": ("ccol_indices", "row_indices")}.items():
    for _which, _name in enumerate(_names):
        implements(getattr(Tensor, _name))(functools.partial(_compressed_array, _name, _format, _which))

implements(native_values)(lambda tensor: exposed(tensor, tensor._stored.detach()))
implements(*hidden_functions("_nnz"))(lambda tensor: tensor.nnz)
implements(Tensor.sparse_dim)(lambda tensor: tensor.dim())
implements(Tensor.dense_dim)(lambda tensor: 0)
implements(Tensor.tolist)(lambda tensor: to_dense(tensor).tolist())
implements(Tensor.__format__)(lambda tensor, spec: format(tensor.item() if spec else repr(tensor), spec))


def _as_number(function: Any, tensor: SparseTensor) -> Any:
    # Two elements make torch raise its own error, without a dense copy of the tensor.
    return function(to_dense(tensor) if tensor.numel() < 2 else torch.empty(()).expand(tensor.shape))


for _name in ("item", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__"):
    implements(_name)(functools.partial(_as_number, getattr(Tensor, _name)))


@method
def with_values(tensor: SparseTensor, v: Any, fill_value: complex) -> SparseTensor:
    pattern, given = tensor._pattern, checks.as_dense(v, "the values")
    if given.shape != (pattern.nnz,):
        raise ValueError(f"the pattern has {pattern.nnz} entries, but the values have the shape {tuple(given.shape)}")
    if given.device != pattern.device:
        raise ValueError(
            f"the pattern is on {pattern.device}, but the values are on {given.device}: move one with .to()"
        )
    fill = checked_fill(fill_value, given.dtype)
    if type(v) is DenseCopy:
        return as_view(wrap(pattern, given, fill))
    return wrap(pattern, given if given.requires_grad else own_object(given), fill)


def keep_entries(tensor: SparseTensor, keep: Tensor) -> SparseTensor:
    """A copy with only the entries for which the boolean vector `keep` is true."""
    pattern = tensor._pattern
    if pattern.format != "coo":
        part = (*pattern.lines, values_of(tensor))
        ptr, idx, values = cut(backend_for(keep, pattern.nnz).keep_entries, part, plain(keep))
        kept = pattern if idx.shape[0] == pattern.nnz else Pattern(pattern.format, pattern.shape, ptr, idx)
        return wrap(kept, values, tensor.fill_value)
    source = keep.nonzero()[:, 0]
    if len(source) == pattern.nnz:
        return rearranged(tensor, pattern, None)
    kept = Pattern.from_sorted(pattern.coords()[:, source], pattern.shape, pattern.format, pattern.index_dtype)
    return rearranged(tensor, kept, source)


@method
def eliminate_zeros(tensor: SparseTensor) -> SparseTensor:
    stored, fill = tensor._stored, tensor.fill_value
    if fill == 0:
        return keep_entries(tensor, stored.bool())
    return keep_entries(tensor, stored == stored if fill != fill else stored != stored.new_full((), fill))
