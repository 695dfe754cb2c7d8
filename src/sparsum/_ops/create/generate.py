"""Tensors from a description, with the meanings of SciPy's `*_array` functions."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.create.construct import Device, asarray, assemble, finished, is_foreign_sparse
from sparsum._ops.shape.join import Operands
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.blocks import placed, starts_of
from sparsum._pattern.lookups import diagonal_length
from sparsum._tensor import SparseTensor, eager_only, wrap

# Above this density, shuffling every position is cheaper than drawing some and dropping the repeats.
SHUFFLE_FROM = 0.25


def _shape_and_format(shape: Any, format: str | None) -> tuple[Shape, str]:
    checked = checks.checked_shape([shape] if isinstance(shape, numbers.Integral) else shape)
    format = format or ("csr" if len(checked) == 2 else "coo")
    checks.check_format(format, checked)
    return checked, format


@eager_only
def zeros(
    shape: int | Sequence[int],
    *,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """A tensor with no entries: CSR if it is a matrix and COO otherwise, unless `format` is given."""
    shape, format = _shape_and_format(shape, format)
    values = torch.empty(0, dtype=dtype, device=device)
    coords = arrays.empty(torch.int64, len(shape), 0, device=values.device)
    return finished(wrap(Pattern.from_sorted(coords, shape, format), values), requires_grad)


def _diagonal_coords(length: int, offset: int, device: torch.device) -> Tensor:
    coords = arrays.empty(torch.int64, 2, length, device=device)
    corner = coords.new_tensor([[max(-offset, 0)], [max(offset, 0)]])
    return torch.add(torch.arange(length, device=device), corner, out=coords)


def _diagonal_pattern(shape: Shape, offset: int, format: str, device: torch.device) -> Pattern:
    length, dtype = diagonal_length(shape, offset), arrays.index_dtype_for(shape[0] + 1, shape[1] + 1)
    if format == "csc":
        return _diagonal_pattern(shape[::-1], -offset, "csr", device).T
    if format == "coo":
        return Pattern.from_sorted(_diagonal_coords(length, offset, device), shape)
    arrays.require_memory((shape[0] + 2 * length) * dtype.itemsize, device, f"a diagonal matrix of shape {shape}")
    top, left = max(-offset, 0), max(offset, 0)
    ptr = torch.arange(-top, shape[0] + 1 - top, dtype=dtype, device=device).clamp_(0, length)
    return Pattern("csr", shape, ptr, torch.arange(left, left + length, dtype=dtype, device=device))


@eager_only
def eye(
    m: int,
    n: int | None = None,
    *,
    k: int = 0,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """An m x n matrix, square and CSR by default, with ones on diagonal `k`. Those above the main one are positive."""
    shape, format = _shape_and_format((m, m if n is None else n), format)
    k = min(max(operator.index(k), -shape[0]), shape[1])
    pattern = _diagonal_pattern(shape, k, format, checks.common_device(device))
    return finished(wrap(pattern, torch.ones(pattern.nnz, dtype=dtype, device=pattern.device)), requires_grad)


def checked_diagonals(
    diagonals: Any, offsets: Any, shape: Sequence[int] | None, dtype: torch.dtype | None, device: Device
) -> tuple[list[int], list[Tensor], Shape]:
    """The offsets, the values on each of those diagonals, and the shape that the arguments of `diags` stand for."""
    listed = checks.as_dense(offsets, "offsets")
    ks = checks.as_index(torch.atleast_1d(listed), "offsets", 1).tolist()
    given = list(diagonals) if listed.dim() else [diagonals]
    device = checks.common_device(device, **{f"diagonals[{i}]": x for i, x in enumerate(given)})
    vectors = [torch.atleast_1d(checks.as_dense(x, "a diagonal", dtype)) for x in given]
    if not ks or len(vectors) != len(ks) or any(vector.dim() != 1 for vector in vectors):
        found = [tuple(vector.shape) for vector in vectors]
        raise ValueError(f"diags needs one vector for each of the offsets {ks}, and one at least, but got {found}")
    if len(set(ks)) != len(ks):
        raise ValueError(f"the offsets {ks} name a diagonal twice: add its values up first")
    dtype = functools.reduce(torch.promote_types, [vector.dtype for vector in vectors])
    shape, _ = _shape_and_format([len(vectors[0]) + abs(ks[0])] * 2 if shape is None else shape, None)
    if len(shape) != 2:
        raise ValueError(f"diags makes a matrix, but the shape is {shape}")
    values = []
    for k, x in zip(ks, given, strict=True):
        # Python's floats are read again, so that they are not rounded to float32 on their way to float64.
        vector, length = checks.as_dense(x, "a diagonal", dtype).reshape(-1).to(device), diagonal_length(shape, k)
        if length < 0:
            raise ValueError(f"the offset {k} lies outside the shape {shape}")
        if len(vector) != 1 and len(vector) < length:
            raise ValueError(f"diagonal {k} of the shape {shape} needs {length} values, or 1, but got {len(vector)}")
        values.append(vector[:length].expand(length))
    return ks, values, shape


@eager_only
def diags(
    diagonals: Any,
    /,
    *,
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """A matrix, CSR by default, that stores `diagonals[i]` on diagonal `offsets[i]`. It is differentiable in them.

    With one integer for `offsets`, `diagonals` is that one diagonal. A single number is repeated along its diagonal,
    and what does not fit is dropped. Without `shape`, the matrix is the square that the first diagonal fills.
    """
    ks, values, shape = checked_diagonals(diagonals, offsets, shape, dtype, device)
    format, device = _shape_and_format(shape, format)[1], values[0].device
    if len(ks) == 1:
        return finished(wrap(_diagonal_pattern(shape, ks[0], format, device), torch.cat(values)), requires_grad)
    coords = torch.cat([_diagonal_coords(len(x), k, device) for k, x in zip(ks, values, strict=True)], 1)
    return finished(assemble(coords, torch.cat(values), shape, format), requires_grad)


def _distinct_keys(count: int, total: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """A sorted sample of `count` numbers below `total`. Every such sample is as likely as any other."""
    if count >= SHUFFLE_FROM * total:
        shuffled = arrays.empty(torch.int64, total, device=device)
        torch.randperm(total, generator=generator, out=shuffled, device=device)
        return backend_for(shuffled, count).sort_keys(shuffled[:count])[0]
    keys = arrays.empty(torch.int64, 0, device=device)
    backend = backend_for(keys, count)
    while len(keys) < count:
        # Enough are drawn to make up for the repeats, so one round nearly always does.
        wanted = math.ceil((count - len(keys)) * (1 + count / total))
        drawn = arrays.empty(torch.int64, wanted, device=device).random_(generator=generator)
        # randint takes the remainder of every draw, which favours small numbers when `total` is large.
        drawn = drawn[drawn <= arrays.INT64_MAX - (arrays.INT64_MAX + 1) % total] % total
        keys = backend.unique_keys(backend.sort_keys(torch.cat([keys, drawn]))[0])[0]
    return keys[torch.randperm(len(keys), generator=generator, device=device) < count]


def _uniform(count: int, dtype: torch.dtype, generator: torch.Generator | None, device: torch.device) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(count, generator=generator, dtype=dtype, device=device)
    values = torch.ones(count, dtype=dtype, device=device)
    return values if dtype == torch.bool else values.random_(torch.iinfo(dtype).min, None, generator=generator)


@eager_only
def random(
    shape: int | Sequence[int],
    *,
    density: float = 0.01,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: torch.Generator | None = None,
    data_sampler: Callable[..., Any] | None = None,
) -> SparseTensor:
    """A tensor with `round(density * elements)` entries at positions drawn uniformly. Formats are as in `zeros`.

    The values are `data_sampler(size=entries)`. By default they are uniform: over [0, 1), or an integer dtype's range.
    """
    shape, format = _shape_and_format(shape, format)
    if not 0 <= density <= 1:
        raise ValueError(f"density must lie between 0 and 1, but is {density}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be torch's, such as torch.Generator().manual_seed(0), not {generator!r}")
    total, device, dtype = math.prod(shape), checks.common_device(device), checks.checked_dtype(dtype)
    count = min(round(density * total), total)
    keys = _distinct_keys(count, total, generator, device)
    if data_sampler is None:
        values = _uniform(count, dtype or torch.get_default_dtype(), generator, device)
    else:
        values = checks.as_dense(data_sampler(size=count), "data_sampler's result", dtype).to(device)
        if values.shape != (count,):
            raise ValueError(f"data_sampler(size={count}) must give that many values, not {tuple(values.shape)}")
    coords = backend_for(keys, count).unravel(keys, shape, arrays.index_dtype_for(*shape))
    return finished(assemble(coords, values, shape, format), requires_grad)


def _block(given: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    is_sparse = isinstance(given, SparseTensor) or is_foreign_sparse(given)
    block = asarray(given, dtype=dtype) if is_sparse else checks.as_dense(given, "a block", dtype)
    if block.dim() != 2:
        raise ValueError(f"a block must be a matrix or None, but one has the shape {tuple(block.shape)}")
    return block.to(device)


@eager_only
def block_array(
    blocks: Sequence[Sequence[Any]],
    *,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """A matrix from a grid of blocks, differentiable in each. None stands for zeros, and a dense block is stored whole.

    By default it has the format of the first sparse block, or CSR if there is none.
    """
    grid = list(blocks)
    if not grid or not all(isinstance(row, Sequence | np.ndarray) and len(row) == len(grid[0]) > 0 for row in grid):
        raise ValueError("blocks must be a list of rows of one length, such as [[A, B], [None, C]]")
    given = {(i, j): x for i, row in enumerate(grid) for j, x in enumerate(row) if x is not None}
    device = checks.common_device(device, **{f"blocks[{i}][{j}]": x for (i, j), x in given.items()})
    found = {place: _block(x, dtype, device) for place, x in given.items()}
    sizes: tuple[dict[int, int], dict[int, int]] = {}, {}
    for place, block in found.items():
        for name, known, at, size in zip(("rows", "columns"), sizes, place, block.shape, strict=True):
            if known.setdefault(at, size) != size:
                raise ValueError(f"the block at {place} has {size} {name}, but one in line with it has {known[at]}")
    heights, widths = [sizes[0].get(i, 0) for i in range(len(grid))], [sizes[1].get(j, 0) for j in range(len(grid[0]))]
    format = format or next((x.format for x in found.values() if isinstance(x, SparseTensor)), None)
    shape, format = _shape_and_format((sum(heights), sum(widths)), format)
    if not found:
        return zeros(shape, format=format, dtype=dtype, device=device, requires_grad=requires_grad)
    operands, tops, lefts = Operands(found.values(), format), starts_of(heights), starts_of(widths)
    pattern, source = placed(operands.patterns, [(tops[i], lefts[j]) for i, j in found], shape, format)
    has_gaps = sum(block.numel for block in operands.patterns) < pattern.numel
    return finished(operands.joined("block_array", pattern, source, has_gaps), requires_grad)
