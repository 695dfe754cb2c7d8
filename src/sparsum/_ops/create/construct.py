"""Tensors from arrays of indices and values, and from other libraries' objects."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._autograd.moves import combined, gather
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.convert import to, to_format
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Coalesced, coalesce, coalesce_lines
from sparsum._tensor import SparseTensor, eager_only, method, values_of, wrap
from sparsum._tensor.fill import checked_fill
from sparsum._torch import native_indices, native_values

REDUCTIONS = ("sum", "mean", "amax", "amin")
Device = torch.device | str | int | None


def assemble(
    coords: Tensor,
    values: Tensor,
    shape: Sequence[int],
    format: str = "coo",
    fill: complex | None = None,
    reduce: str = "sum",
    index_dtype: torch.dtype | None = None,
) -> SparseTensor:
    """A tensor from trusted coordinates in any order. It shares memory with neither array."""
    return _assembled(coalesce(coords, shape, format, index_dtype), values, fill, reduce)


def _assembled(coalesced: Coalesced, values: Tensor, fill: complex | None, reduce: str) -> SparseTensor:
    pattern, _, runs = coalesced
    if reduce != "mean" or runs is None:
        found = combined(values, coalesced, reduce)
        return wrap(pattern, found.clone() if found is values else found, fill)
    sums = combined(values.to(accumulator(values)), coalesced)
    means = sums // runs.diff() if sums.dtype == torch.int64 else sums / runs.diff()
    return wrap(pattern, means.to(values.dtype), fill)


def _checked_values(values: Any, entries: int, dtype: torch.dtype | None, device: torch.device, reduce: str) -> Tensor:
    found = checks.as_dense(values, "values", dtype)
    if found.shape != (entries,):
        raise ValueError(
            f"there are {entries} indices, so values needs the shape ({entries},), not {tuple(found.shape)}"
        )
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduce!r}")
    if found.is_complex() and reduce in ("amax", "amin"):
        raise ValueError(f"complex values have no order, so reduce={reduce!r} cannot combine them: use 'sum' or 'mean'")
    return checks.on_device(found, device)


def checked_coords(
    indices: Any, size: Sequence[int] | None, device: Device = None, values: Any = None
) -> tuple[Tensor, Sequence[Any]]:
    """Rank x entries integers, whose range is not yet checked, and each dimension's size or None."""
    if isinstance(indices, tuple | list) and indices:
        named = {f"indices[{dim}]": vector for dim, vector in enumerate(indices)}
        device = checks.common_device(device, **named, values=values)
        vectors = [checks.as_index(vector, name, 1).to(device) for name, vector in named.items()]
        if len(lengths := {len(vector) for vector in vectors}) > 1:
            raise ValueError(f"the index vectors must have one length, but have the lengths {sorted(lengths)}")
        coords = torch.stack(vectors)
    else:
        device = checks.common_device(device, indices=indices, values=values)
        coords = checks.on_device(checks.as_index(indices, "indices", 2), device)
    rank = coords.shape[0]
    given: Sequence[Any] = [None] * rank if size is None else checks.checked_shape(size)
    if len(given) != rank:
        raise ValueError(
            f"size {given} has {len(given)} dimensions, but indices has the shape {tuple(coords.shape)}: "
            "give one row of indices a dimension"
        )
    return coords, given


def finished(tensor: SparseTensor, requires_grad: bool) -> SparseTensor:
    return tensor.requires_grad_() if requires_grad else tensor


@eager_only
def coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    index_dtype: torch.dtype | None = None,
    fill_value: complex = 0,
    reduce: str = "sum",
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """A COO tensor of any rank, differentiable in `values`. Indices and values are copied.

    `indices` is a rank x entries array, or a tuple of one vector a dimension, in any order. Values at one position
    are cast to `dtype` and combined by `reduce`: "sum", "mean", "amax" or "amin". torch's `check_invariants` and
    `is_coalesced` are accepted, but indices are always checked and sorted.
    """
    coords, given = checked_coords(indices, size, device, values)
    (rank, entries), device = coords.shape, coords.device
    values = _checked_values(values, entries, dtype, device, reduce)
    fill = checked_fill(fill_value, values.dtype)
    is_plain = size is not None and index_dtype is None and reduce == "sum" and entries and rank
    if is_plain and not is_differentiated(values):
        # With no derivative to ask where each entry went, one kernel checks, sorts and sums.
        width = arrays.index_dtype_for(entries, *given)
        if found := backend_for(values, entries).assemble(coords, values, given, width):
            return finished(wrap(Pattern("coo", given, found[0]), found[1], fill), requires_grad)
    shape = checks.checked_extents(coords, given, "indices[{}]")
    index_dtype = checks.checked_index_dtype(index_dtype, entries, shape)
    return finished(assemble(coords, values, shape, "coo", fill, reduce, index_dtype), requires_grad)


def _compressed_tensor(
    format: str,
    ptr: Any,
    idx: Any,
    values: Any,
    size: Sequence[int] | None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    index_dtype: torch.dtype | None = None,
    fill_value: complex = 0,
    reduce: str = "sum",
) -> SparseTensor:
    major = int(format == "csc")
    ptr_name, idx_name = ("ccol_indices", "row_indices") if major else ("crow_indices", "col_indices")
    device = checks.common_device(device, **{ptr_name: ptr, idx_name: idx}, values=values)
    ptr = checks.on_device(checks.as_index(ptr, ptr_name, 1), device)
    idx = checks.on_device(checks.as_index(idx, idx_name, 1), device)
    given: Sequence[Any] = (None, None) if size is None else checks.checked_shape(size)
    checks.check_format(format, given)
    values = _checked_values(values, entries := idx.shape[0], dtype, device, reduce)
    if size is not None and index_dtype is None and entries and ptr.shape[0] == given[major] + 1:
        # One kernel checks the arrays as it copies them. What it refuses is looked at again below, for the message.
        width, fill = arrays.index_dtype_for(entries, *given), checked_fill(fill_value, values.dtype)
        if found := backend_for(values, entries).checked_lines(ptr, idx, given[1 - major], width):
            ptr, idx, is_sorted = found
            if is_sorted:
                return wrap(Pattern(format, given, ptr, idx), values.clone(), fill)
            return _assembled(coalesce_lines(ptr, idx, tuple(given), format), values, fill, reduce)
    checks.check_pointers(ptr, len(idx), given[major], ptr_name)
    extents = len(ptr) - 1, *checks.checked_extents(idx[None], [given[1 - major]], idx_name)
    shape, fill = checks.checked_shape(extents[::-1] if major else extents), checked_fill(fill_value, values.dtype)
    index_dtype = checks.checked_index_dtype(index_dtype, len(idx), shape) or arrays.index_dtype_for(len(idx), *shape)
    coalesced = coalesce_lines(arrays.copy(ptr, index_dtype), arrays.copy(idx, index_dtype), shape, format)
    return _assembled(coalesced, values, fill, reduce)


@eager_only
def csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    index_dtype: torch.dtype | None = None,
    fill_value: complex = 0,
    reduce: str = "sum",
    check_invariants: bool | None = None,
) -> SparseTensor:
    """A CSR matrix. A row's columns may be unsorted or repeated. The options are those of `coo_tensor`."""
    options = (dtype, device, index_dtype, fill_value, reduce)
    return finished(_compressed_tensor("csr", crow_indices, col_indices, values, size, *options), requires_grad)


@eager_only
def csc_tensor(
    ccol_indices: Any,
    row_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    index_dtype: torch.dtype | None = None,
    fill_value: complex = 0,
    reduce: str = "sum",
    check_invariants: bool | None = None,
) -> SparseTensor:
    """A CSC matrix. A column's rows may be unsorted or repeated. The options are those of `coo_tensor`."""
    options = (dtype, device, index_dtype, fill_value, reduce)
    return finished(_compressed_tensor("csc", ccol_indices, row_indices, values, size, *options), requires_grad)


def _from_dense(dense: Tensor, format: str | None) -> SparseTensor:
    format = format or ("csr" if dense.dim() == 2 else "coo")
    checks.check_format(format, dense.shape)
    stored = dense.detach() != 0
    coords = stored.T.nonzero().T.flip(0) if format == "csc" else stored.nonzero().T
    pattern = Pattern.from_sorted(coords.contiguous(), dense.shape, format)
    return wrap(pattern, gather(dense.reshape(-1), pattern.keys(), distinct=True))


def _from_native(native: Tensor, dtype: torch.dtype | None) -> SparseTensor:
    """A native tensor's order and flags are never trusted."""
    if native.dim() == 2 and native.dense_dim() == 0:
        if native.layout == torch.sparse_csr:
            return csr_tensor(native.crow_indices(), native.col_indices(), native.values(), native.shape, dtype=dtype)
        if native.layout == torch.sparse_csc:
            return csc_tensor(native.ccol_indices(), native.row_indices(), native.values(), native.shape, dtype=dtype)
    if native.layout != torch.sparse_coo:
        native = native.to_sparse_coo()
    if native.requires_grad:
        native = native.coalesce()  # Only then are its values differentiable.
    coords, values = native_indices(native), native.values() if native.requires_grad else native_values(native)
    if native.dense_dim():
        inner = torch.ones(values.shape[1:], dtype=torch.bool, device=values.device).nonzero().T
        coords = torch.cat([coords.repeat_interleave(inner.shape[1], 1), inner.repeat(1, len(values))])
    return coo_tensor(coords, values.flatten(), native.shape, dtype=dtype)


def _from_scipy(matrix: Any, dtype: torch.dtype | None) -> SparseTensor:
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        arrays = matrix.indptr, matrix.indices, matrix.data
        return _compressed_tensor(matrix.format, *arrays, matrix.shape, dtype, "cpu")
    coo = matrix.tocoo()
    tensor = coo_tensor(tuple(coo.coords), coo.data, coo.shape, dtype=dtype, device="cpu")
    return tensor if matrix.format == "coo" or matrix.ndim != 2 else tensor.tocsr()


def is_foreign_sparse(obj: Any) -> bool:
    """Whether `obj` is a native torch or a SciPy sparse array."""
    if isinstance(obj, Tensor):
        return not isinstance(obj, SparseTensor) and obj.layout != torch.strided
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(obj))


@eager_only
def asarray(
    obj: Any,
    *,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    index_dtype: torch.dtype | None = None,
) -> SparseTensor:
    """A SparseTensor from a torch tensor, dense or sparse, a NumPy or SciPy array, a networkx graph or nested lists.

    A sparse input keeps its format and its stored zeros. A dense one loses its zeros, and becomes CSR if it is a
    matrix and COO otherwise. A SparseTensor that needs no change is returned as it is; all else is copied.
    """
    dtype = checks.checked_dtype(dtype)
    if device is None and not isinstance(obj, Tensor):
        device = torch.get_default_device()
    # A library that has not been imported cannot have made `obj`.
    if (networkx := sys.modules.get("networkx")) and isinstance(obj, networkx.Graph):
        obj = networkx.to_scipy_sparse_array(obj) if len(obj) else np.zeros((0, 0))
    if isinstance(obj, SparseTensor):
        tensor = obj
    elif is_foreign_sparse(obj):
        tensor = _from_native(obj, dtype) if isinstance(obj, Tensor) else _from_scipy(obj, dtype)
    else:
        tensor = _from_dense(checks.as_dense(obj, "the input", dtype), format)
    tensor = to(to_format(tensor, format or tensor.format), device=device, dtype=dtype)
    pattern = tensor._pattern
    if checks.checked_index_dtype(index_dtype, pattern.nnz, pattern.shape) in (None, pattern.index_dtype):
        return tensor  # type: ignore[no-any-return]
    return wrap(pattern.to(pattern.device, index_dtype), values_of(tensor).clone(), tensor.fill_value)


@method
def construct(obj: Any, layout: Any, dtype: torch.dtype | None, device: Device, requires_grad: bool) -> SparseTensor:
    tensor = asarray(obj, format=str(layout).removeprefix("torch.sparse_"), dtype=dtype, device=device)
    return finished(tensor.clone() if tensor is obj else tensor, requires_grad)
