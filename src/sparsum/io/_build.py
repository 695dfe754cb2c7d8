"""From a file's entries to a tensor, in little more memory than the two of them take."""

from pathlib import Path

import numpy as np
import torch

from sparsum._kernels import arrays
from sparsum._ops.common import checks
from sparsum._ops.create.construct import coo_tensor
from sparsum._ops.create.export import SCIPY_DTYPES
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, wrap
from sparsum._text.numbers import Array
from sparsum.io._entries import CHUNK, Entries, expand


def cast(path: Path, values: Array, dtype: torch.dtype | None) -> Array:
    """The values in `dtype`, or in single precision for a half float.

    Rounding is allowed, but not a cast that drops an imaginary part or a fraction, or that overflows.
    """
    if dtype is None:
        return values
    if np.iscomplexobj(values) and not (dtype.is_complex or dtype == torch.bool):
        raise ValueError(f"{path}: the values are complex, and {dtype} cannot hold them")
    target = torch.empty(0, dtype=SCIPY_DTYPES.get(dtype, dtype), device="cpu").numpy().dtype
    if target.kind in "iu" and values.dtype not in (bool, target):
        limits = np.iinfo(target)
        for part in np.split(values, range(CHUNK, len(values), CHUNK)):
            lost = (part < limits.min) | (part >= limits.max + 1) | (part != part.round())
            if lost.any():
                raise ValueError(f"{path}: {dtype} cannot hold the value {part[lost.argmax()]}")
    with np.errstate(over="ignore"):
        held = values.astype(target, copy=False)
    if target.kind in "fc" and (held is not values or dtype in SCIPY_DTYPES):
        for start in range(0, len(held), CHUNK):
            part = values[start : start + CHUNK]
            rounded = torch.tensor(held[start : start + CHUNK], device="cpu").to(dtype)
            if (lost := np.isfinite(part) & ~rounded.isfinite().numpy()).any():
                raise ValueError(f"{path}: {dtype} cannot hold the value {part[lost.argmax()]}: pass a wider dtype")
    return held


def build(entries: Entries, format: str, dtype: torch.dtype | None, reduce: str = "sum") -> SparseTensor:
    """Combine the duplicates and sort. The values must have been cast, and the tensor may keep their memory."""
    shape = checks.checked_shape(entries.shape)
    checks.check_format(format, shape)
    if entries.values.dtype == np.float16:
        entries, dtype = entries._replace(values=entries.values.astype(np.float32)), dtype or torch.float16
    if reduce != "sum":
        return _reduced(entries, format, dtype, reduce)
    if format == "coo" and (len(shape) != 2 or shape[0] > len(entries.values)):
        pattern, values = _by_sorting(entries)
    else:
        pattern, values = _by_counting(entries, format)
    if pattern.nnz < len(entries.values) and entries.values.dtype.kind in "iu":
        _check_sums(entries, format, values)
    narrowed = values.to(dtype or values.dtype)
    may_overflow = pattern.nnz < len(entries.values) and dtype is not None and dtype.is_floating_point
    if may_overflow and narrowed.isinf().any() and np.isfinite(entries.values).all():
        raise ValueError(f"{dtype} cannot hold a sum of duplicates: pass a wider dtype")
    return wrap(pattern, narrowed)


def _reduced(entries: Entries, format: str, dtype: torch.dtype | None, reduce: str) -> SparseTensor:
    values = torch.from_numpy(entries.values)
    if reduce == "mean" and entries.values.dtype.kind in "biu":
        if dtype is not None:
            raise ValueError(f"{dtype} cannot hold a mean: pass a floating-point dtype")
        values = values.double()
    tensor = coo_tensor(tuple(map(torch.from_numpy, entries.indices)), values, entries.shape, reduce=reduce)
    converted: SparseTensor = getattr(tensor, f"to{format}")().to(dtype or values.dtype)
    return converted


def _by_sorting(entries: Entries) -> tuple[Pattern, torch.Tensor]:
    """coo_tensor copies its input and sorts out of place, which would take up to six times the result."""
    keys = np.zeros(len(entries.values), np.int64)
    for index, size in zip(entries.indices, entries.shape, strict=True):
        keys *= size
        keys += index
    order = keys.argsort(kind="stable").astype(np.min_scalar_type(len(keys)))
    keys.sort(kind="stable")
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    del keys
    with np.errstate(over="ignore", invalid="ignore"):  # infinities sum quietly, as in torch
        values = np.add.reduceat(entries.values[order], is_first.nonzero()[0], dtype=entries.values.dtype)
    order = order[is_first]
    coords = arrays.empty(
        arrays.index_dtype_for(len(order), *entries.shape), len(entries.shape), len(order), device=arrays.CPU
    )
    for row, index in zip(coords, entries.indices, strict=True):
        row.copy_(torch.from_numpy(index[order]))
    return Pattern("coo", entries.shape, coords), torch.from_numpy(values)


def _by_counting(entries: Entries, format: str) -> tuple[Pattern, torch.Tensor]:
    """SciPy's counting sort needs no keys and no permutation, and it spares a first load the compiler."""
    from scipy.sparse import coo_array

    n_major = entries.shape[format == "csc"]
    width = arrays.index_dtype_for(len(entries.values), *entries.shape).itemsize
    arrays.require_memory(width * (n_major + 1), arrays.CPU, f"{format.upper()} of shape {entries.shape}")
    matrix = coo_array((entries.values, entries.indices), shape=entries.shape)
    matrix = matrix.tocsc() if format == "csc" else matrix.tocsr()
    index = [np.stack([expand(matrix.indptr), matrix.indices])] if format == "coo" else [matrix.indptr, matrix.indices]
    index_dtype = arrays.index_dtype_for(matrix.nnz, *entries.shape)
    pattern = Pattern(format, entries.shape, *(torch.from_numpy(array).to(index_dtype) for array in index))
    return pattern, torch.from_numpy(matrix.data)


def _check_sums(entries: Entries, format: str, sums: torch.Tensor) -> None:
    """Refuse integer duplicates whose sum wrapped around, which moves it by the dtype's whole range."""
    limits = np.iinfo(entries.values.dtype)
    if max(int(entries.values.max()), -int(entries.values.min())) * (len(entries.values) - len(sums) + 1) <= limits.max:
        return
    rough = build(entries._replace(values=entries.values.astype(np.float64)), format, None)._stored
    if (wrapped := (rough - sums.double()).abs() > limits.max / 2).any():
        raise ValueError(f"{sums.dtype} cannot hold {rough[wrapped][0]:.0f}, a sum of duplicates: pass a wider dtype")
