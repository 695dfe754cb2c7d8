"""Linear maps that move and add values. They come in pairs, each the other's adjoint, and use no atomics."""

import functools
import math

import torch
from torch import Tensor

from sparsum._autograd.primitive import BoundPrimitive, Options, Primitive, is_differentiated, needs_gradient
from sparsum._kernels import PORTABLE, arrays, backend_for
from sparsum._kernels.backend import Bound
from sparsum._pattern import Pattern, Shape, plain
from sparsum._pattern.arrange import Coalesced, Source


def _gather(index: Tensor, options: Options, values: Tensor) -> Tensor:
    _, _, has_gaps = options
    return backend_for(values, index.shape[0]).gather(values, index, 0 if has_gaps else None)


def _scatter(index: Tensor, options: Options, values: Tensor) -> Tensor:
    size, distinct, _ = options
    if distinct:
        return backend_for(values, len(index)).scatter(values, index, size)
    return backend_for(values).scatter_sum(values, index, size)


GATHER: Primitive = Primitive(_gather, [lambda *args: SCATTER(*args)])
SCATTER: Primitive = Primitive(_scatter, [GATHER])


def is_positive_zero(number: complex) -> bool:
    return number == 0 and math.copysign(1, number.real) == math.copysign(1, number.imag) == 1


def gather(values: Tensor, source: Source, *, distinct: bool = False, fill: complex | None = None) -> Tensor:
    """values[source] of a vector, or `values` itself if there is no source. With a `fill`, -1 stands for it.

    `distinct` promises that no index repeats, which makes the gradient cheaper.
    """
    if source is None:
        return values
    if not is_differentiated(values):
        return backend_for(values, source.shape[0]).gather(values, source.contiguous(), fill)
    found = GATHER(plain(source.contiguous()), (values.shape[0], distinct, fill is not None), values)
    return found if fill is None or is_positive_zero(fill) else torch.where(source < 0, found.new_full((), fill), found)


def scatter_sum(values: Tensor, index: Tensor, size: int, *, distinct: bool = False) -> Tensor:
    """A vector of `size` sums, to whose element index[i] goes values[i]. An index of -1 drops the value."""
    return SCATTER(plain(index.contiguous()), (size, distinct, True), values)


def _sum_runs(where: tuple[Source, Tensor], options: Options, values: Tensor) -> Tensor:
    return backend_for(values, *options).sum_runs(values, *where)


def _spread_runs(where: tuple[Source, Tensor], options: Options, sums: Tensor) -> Tensor:
    (order, runs), (entries,) = where, options
    by_run = gather(sums, backend_for(runs, entries).expand_rows(runs, entries))
    return by_run if order is None else scatter_sum(by_run, order, entries, distinct=True)


SUM_RUNS = Primitive(_sum_runs, [_spread_runs])


def combined(values: Tensor, coalesced: Coalesced, reduce: str = "sum") -> Tensor:
    """The "sum", "amax" or "amin" of the values that fall on each entry. It may be `values` itself."""
    _, order, runs = coalesced
    if runs is None:
        return gather(values, order, distinct=True)
    if reduce == "sum":
        return SUM_RUNS((order if order is None else plain(order), plain(runs)), (values.shape[0],), values)
    return PORTABLE.segment_reduce(gather(values, order, distinct=True), runs, reduce)


def _sizes(pattern: Pattern, dims: Options) -> Shape:
    return tuple(map(pattern.shape.__getitem__, dims))


def _unexpanded(dense: Tensor) -> Tensor:
    """With size 1 where it only repeats itself. An expanded tensor may be far too large to copy."""
    return dense[tuple(slice(1 if stride == 0 else None) for stride in dense.stride())]


def _spread(pattern: Pattern, dims: Options, dense: Tensor) -> Bound:
    if 0 in dense.stride():
        varying = tuple(dim for dim, stride in zip(dims, dense.stride(), strict=True) if stride)
        backend, offsets = backend_for(dense, pattern.nnz), pattern.offsets(varying)
        return lambda dense: backend.gather(_unexpanded(dense).flatten(), offsets)
    backend, offsets = backend_for(dense, pattern.nnz), pattern.offsets(dims)
    return lambda dense: backend.gather(dense.flatten(), offsets)


def _sums_by_position(pattern: Pattern, dims: Options, values: Tensor, size: int) -> Bound:
    if len(dims) == len(pattern.shape):
        return functools.partial(backend_for(values, pattern.nnz).scatter, index=pattern.offsets(dims), size=size)
    backend = backend_for(values)
    if pattern.format != "coo" and dims == (pattern.major,):
        return pattern.analysed(dims[0], backend).sum_rows(values)
    if not backend.sorts_to_scatter:
        return functools.partial(backend.scatter_sum, index=pattern.offsets(dims), size=size)
    # The pattern keeps the sorted order, where `scatter_sum` would sort again.
    ptr, order = pattern.grouped(dims)
    return lambda values: backend.sum_runs(values, order, ptr)


def _collect(pattern: Pattern, dims: Options, values: Tensor) -> Bound:
    size = math.prod(sizes := _sizes(pattern, dims))
    if size * values.itemsize >= arrays.HUGE_PAGES_FROM:
        arrays.require_dense(sizes, values.itemsize, values.device)
    if pattern.format == "csr" and dims == (0, 1):
        ptr, idx = pattern.arrays
        return functools.partial(backend_for(values, pattern.nnz).densify, ptr, idx, columns=sizes[1])
    sums = _sums_by_position(pattern, dims, values, size)
    # Not a view, which autograd would not let the caller write to.
    return sums if len(sizes) == 1 else lambda values: sums(values).resize_(sizes)


# spread(pattern, dims, dense): for each entry, the element of a dense array over `dims` that lies at its position.
spread: Primitive = BoundPrimitive(_spread, [lambda *args: collect(*args)], lambda pattern, *_: (pattern.nnz,))
# collect(pattern, dims, values): the dense array over `dims` that sums the entries at each of its positions.
collect: Primitive = BoundPrimitive(_collect, [spread], lambda pattern, dims, _: _sizes(pattern, dims))


def sample(dense: Tensor, pattern: Pattern) -> Tensor:
    """The elements at the pattern's entries of a dense tensor that broadcasts to its shape."""
    lead = len(pattern.shape) - dense.dim()
    if 0 in dense.stride() and not needs_gradient(dense):
        dense = _unexpanded(dense)
    dims = [dim for dim, size in enumerate(dense.shape) if size != 1]
    if not dims:
        return dense.reshape(1).expand(pattern.nnz)
    return spread(pattern, tuple(lead + dim for dim in dims), dense if len(dims) == dense.dim() else dense.squeeze())
