"""Joining tensors. The result is sparse, and stores every element of a dense operand, whatever its value."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import is_differentiated, is_traced
from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.create.construct import asarray
from sparsum._pattern import Pattern, Shape, arrange
from sparsum._pattern.arrange import Source, coalesce, follow, format_for
from sparsum._pattern.blocks import chained, full
from sparsum._pattern.derived import derived
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.fill import TwoFillsError, cast_fill, is_same_fill, require_zero_fill


def one_fill(operation: str, fills: Sequence[complex]) -> complex | None:
    """The fill that all of `fills` are, if there are any."""
    first = fills[0] if fills else None
    for other in fills:
        if not is_same_fill(other, fills[0]):
            raise TwoFillsError(
                f"the result of {operation} would need two fills, {first} and {other}, but a SparseTensor has one: "
                "keep the stored entries alone with A.with_values(A.values()), or call to_dense()"
            )
    return first


def _end_to_end(vectors: list[Tensor], count: int) -> Tensor:
    """A large result goes to huge pages, which `out=` allows only where nothing is recorded."""
    first = vectors[0]
    if count * first.itemsize < arrays.HUGE_PAGES_FROM or is_differentiated(*vectors) or is_traced(*vectors):
        return torch.cat(vectors)
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in vectors})
    return torch.cat(vectors, out=arrays.empty(dtype, count, device=first.device))


class Operands:
    """Tensors of any kind as patterns and vectors of values. A matrix result has the format `format`."""

    def __init__(self, tensors: Iterable[Tensor], format: str | None = None) -> None:
        given = [x if isinstance(x, SparseTensor) or x.layout == torch.strided else asarray(x) for x in tensors]
        self.sparse = [x for x in given if isinstance(x, SparseTensor)]
        self.format = format or self.sparse[0].format
        self.patterns = [x._pattern if isinstance(x, SparseTensor) else self._full(x) for x in given]
        self.values = [
            values_of(x) if isinstance(x, SparseTensor) else (x.T if pattern.major else x).reshape(-1)
            for x, pattern in zip(given, self.patterns, strict=True)
        ]
        checks.check_same_device(*self.values)

    def _full(self, dense: Tensor) -> Pattern:
        return full(tuple(dense.shape), self.format if dense.dim() == 2 else "coo", dense.device)

    def joined(self, operation: str, pattern: Pattern, source: Source, has_gaps: bool = False) -> SparseTensor:
        """The operands' entries on `pattern`. With `has_gaps`, zeros lie between the operands."""
        values = gather(_end_to_end(self.values, pattern.nnz), source, distinct=True)
        own = {(x.fill_value, x._stored.dtype): None for x in self.sparse if 0 not in x._pattern.shape}
        fills = [cast_fill(fill, dtype, values.dtype) for fill, dtype in own]
        fill = one_fill(operation, [*fills, 0] if has_gaps else fills)
        return wrap(pattern, values, None if has_gaps else fill)


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> SparseTensor:
    operands = Operands(tensors)
    if any(not pattern.shape for pattern in operands.patterns):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated: use stack")
    # torch lets an empty vector stand beside tensors of any shape.
    blocks = [pattern for pattern in operands.patterns if pattern.shape != (0,)]
    if not blocks:
        return operands.joined("cat", operands.patterns[0], None)
    first = blocks[0].shape
    dim = checks.checked_dim(dim, len(first))
    for shape in {block.shape for block in blocks}:
        if len(shape) != len(first) or shape[:dim] != first[:dim] or shape[dim + 1 :] != first[dim + 1 :]:
            raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}, but got {first} and {shape}")
    return operands.joined("cat", *chained(blocks, (dim,), operands.format if len(first) == 2 else "coo"))


@implements("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> SparseTensor:
    operands = Operands(tensors)
    blocks, shape = operands.patterns, operands.patterns[0].shape
    dim = checks.checked_dim(dim, len(shape) + 1)
    for block in blocks:
        if block.shape != shape:
            raise RuntimeError(f"stack expects each tensor to be equal size, but got {shape} and {block.shape}")
    stacked = (*shape[:dim], len(blocks), *shape[dim:])
    arrange.check_element_count(stacked)
    if not shape:
        blocks = [arrange.reshape(block, (1,), "coo")[0] for block in blocks]
    # Along a dimension that exists, stacking is concatenating and then splitting that dimension in two.
    along = dim if dim < len(shape) else 0
    pattern, first = chained(blocks, (along,), operands.format)
    pattern, second = arrange.reshape(pattern, (*shape[:along], len(blocks), *shape[along:]), "coo")
    source = follow(first, second)
    if along != dim:
        pattern, third = arrange.permute(pattern, (*range(1, len(stacked)), 0))
        source = follow(source, third)
    return operands.joined("stack", pattern, source)


@implements("hstack")
def hstack(tensors: Sequence[Tensor]) -> SparseTensor:
    tensors = [torch.atleast_1d(x) for x in tensors]
    return cat(tensors, int(tensors[0].dim() > 1))


implements("vstack", "row_stack")(lambda tensors: cat([torch.atleast_2d(x) for x in tensors], 0))
implements("dstack")(lambda tensors: cat([torch.atleast_3d(x) for x in tensors], 2))
implements("column_stack")(lambda tensors: cat([x if x.dim() > 1 else x.reshape(x.numel(), 1) for x in tensors], 1))


@implements("block_diag")
def block_diag(*tensors: Tensor) -> SparseTensor:
    ranks = [len(x._pattern.shape) if isinstance(x, SparseTensor) else x.dim() for x in tensors]
    if max(ranks) > 2:
        raise RuntimeError(f"block_diag takes tensors of 2 or fewer dimensions, but got one of {max(ranks)}")
    operands = Operands(x if rank == 2 else torch.atleast_2d(x) for x, rank in zip(tensors, ranks, strict=True))
    return operands.joined("block_diag", *chained(operands.patterns, (0, 1), operands.format), len(tensors) > 1)


def _kronecker_of_lines(a: Pattern, b: Pattern, shape: Shape, format: str) -> tuple[Pattern, Source]:
    major, dtype = int(format == "csc"), arrays.index_dtype_for(a.nnz * b.nnz, *shape)
    arrays.require_memory((2 * a.nnz * b.nnz + shape[major]) * dtype.itemsize, a.device, "the Kronecker product")
    (a_ptr, a_idx, a_order), (b_ptr, b_idx, b_order) = a.compressed(major), b.compressed(major)
    w, x, y, z = (array if array.dtype is dtype else array.to(dtype) for array in (a_ptr, a_idx, b_ptr, b_idx))
    ptr, idx, source = backend_for(w, a.nnz * b.nnz).kronecker(w, x, y, z, b.shape[1 - major])
    if a_order is not None or b_order is not None:
        sides = (a_order, source // max(1, b.nnz)), (b_order, source % max(1, b.nnz))
        outer, inner = (at if order is None else gather(order, at) for order, at in sides)
        source = outer.to(dtype) * b.nnz + inner
    return Pattern(format, shape, ptr, idx), source


def _kronecker(a: Pattern, b: Pattern, like: Pattern) -> tuple[Pattern, Source]:
    """The source counts through all pairs of an entry of `a` and one of `b`."""
    rank = max(len(a.shape), len(b.shape))
    outer, inner = ((1,) * (rank - len(x.shape)) + x.shape for x in (a, b))
    shape = tuple(map(math.prod, zip(outer, inner, strict=True)))
    arrange.check_element_count(shape)
    if rank == len(a.shape) == len(b.shape) == 2 and like.format != "coo":
        return _kronecker_of_lines(a, b, shape, like.format)
    coords = arrays.zeros(torch.int64, rank, a.nnz, b.nnz, device=a.device)
    coords[rank - len(a.shape) :] = a.coords()[:, :, None]
    coords *= coords.new_tensor(inner)[:, None, None]
    coords[rank - len(b.shape) :] += b.coords()[:, None]
    return coalesce(coords.flatten(1), shape, format_for(shape, like))[:2]


@implements("kron")
def kron(input: Any, other: Any) -> SparseTensor:
    operands = Operands([input, other])
    require_zero_fill("kron", *operands.sparse)
    (a, b), (x, y) = operands.patterns, operands.values
    build = functools.partial(_kronecker, a, b, operands.sparse[0]._pattern)
    pattern, source = derived(("kron", operands.format), [a, b], build)
    return wrap(pattern, gather(torch.outer(x, y).flatten(), source, distinct=True))
