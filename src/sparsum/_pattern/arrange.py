"""Making one pattern: from loose coordinates, or from another by conversion, broadcasting or projection.

A `source` says, for each entry of the new pattern, which old entry it is. None means the same, in the same order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.lookups import run_starts
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import Pattern, Shape
from sparsum._torch import is_view

Source = Tensor | None


class Coalesced(NamedTuple):
    """Entry e of `pattern` combines the given entries order[runs[e]:runs[e + 1]]. None stands for the identity."""

    pattern: Pattern
    order: Source
    runs: Tensor | None


def format_for(shape: Sequence[int], like: Pattern) -> str:
    """A matrix result takes its operand's format, and other ranks are COO."""
    return like.format if len(shape) == 2 else "coo"


def check_element_count(shape: Sequence[int]) -> None:
    if math.prod(filter(None, shape)) > arrays.INT64_MAX:
        raise ValueError(f"the shape {tuple(shape)} has more elements than int64 can count: use smaller dimensions")


def follow(source: Source, then: Source) -> Source:
    """The source of two steps in a row. An absent entry, -1, stays absent."""
    if source is None or then is None:
        return then if source is None else source
    return backend_for(source, len(then)).gather(source, then, -1)


def coalesce(
    coords: Tensor, shape: Sequence[int], format: str = "coo", index_dtype: torch.dtype | None = None
) -> Coalesced:
    """The pattern of in-range coordinates in any order, with repeats. It keeps no reference to `coords`."""
    check_element_count(shape)
    if format == "csc":
        transposed = coalesce(coords.flip(0), shape[::-1], "csr", index_dtype)
        return transposed._replace(pattern=transposed.pattern.T)
    dtype = index_dtype or arrays.index_dtype_for(*shape)
    distinct, order, runs = backend_for(coords, coords.shape[1]).coalesce(coords, shape, dtype)
    return Coalesced(Pattern.from_sorted(distinct, shape, format, index_dtype), order, runs)


def coalesce_lines(ptr: Tensor, idx: Tensor, shape: Shape, format: str) -> Coalesced:
    """As `coalesce`, for compressed lines whose indices may be unsorted or repeated. It takes over both arrays."""
    order = runs = None
    if not run_starts(ptr, idx).all():
        backend = backend_for(idx, len(idx))
        order = backend.sort_rows(ptr, idx, shape[format == "csr"])
        if not (starts := run_starts(ptr, idx)).all():
            runs = starts.nonzero()[:, 0].to(ptr.dtype)
            ptr, idx = torch.searchsorted(runs, ptr).to(ptr.dtype), backend.gather(idx, runs[:-1])
    return Coalesced(Pattern(format, shape, ptr, idx), order, runs)


def convert(pattern: Pattern, format: str) -> tuple[Pattern, Source]:
    """The same positions in another format, with the same index dtype."""

    def build() -> tuple[Pattern, Source]:
        if format == "csr" and pattern.format == "coo":
            return Pattern.from_sorted(pattern.arrays[0], pattern.shape, format, pattern.index_dtype), None
        if format != "coo":
            ptr, idx, order = pattern.compressed(int(format == "csc"))
            # A row of COO's coordinates would keep the other row alive.
            return Pattern(format, pattern.shape, ptr, arrays.copy(idx) if is_view(idx) else idx), order
        if pattern.format == "csr":
            return Pattern(format, pattern.shape, pattern.coords()), None
        return coalesce(pattern.coords(), pattern.shape, format, pattern.index_dtype)[:2]

    return (pattern, None) if format == pattern.format else derived(("convert", format), [pattern], build)


def broadcast(pattern: Pattern, shape: Shape, format: str) -> tuple[Pattern, Source]:
    """The pattern repeated along its new and size-1 dimensions, in `format`."""
    if pattern.shape == shape:
        return convert(pattern, format)

    def build() -> tuple[Pattern, Source]:
        lead, device = len(shape) - len(pattern.shape), pattern.device
        grown = [dim for dim, size in enumerate(shape) if dim < lead or pattern.shape[dim - lead] != size]
        sizes = [shape[dim] for dim in grown]
        copies = math.prod(sizes) if pattern.nnz else 0
        coords = arrays.empty(torch.int64, len(shape), pattern.nnz, copies, device=device)
        coords[lead:] = pattern.coords()[:, :, None]
        offsets = torch.arange(copies, device=device)
        coords[grown] = backend_for(offsets, copies).unravel(offsets, sizes, torch.int64)[:, None]
        result, order, _ = coalesce(coords.flatten(1), shape, format)
        return result, (torch.arange(result.nnz, device=device) if order is None else order) // max(copies, 1)

    return derived(("broadcast", shape, format), [pattern], build)


def permute(pattern: Pattern, dims: Shape) -> tuple[Pattern, Source]:
    """A COO pattern with its dimensions reordered."""
    shape = [pattern.shape[dim] for dim in dims]
    return derived(
        ("permute", dims), [pattern], lambda: coalesce(pattern.coords(dims), shape, "coo", pattern.index_dtype)[:2]
    )


def reshape(pattern: Pattern, shape: Shape, format: str) -> tuple[Pattern, Source]:
    """The same row-major offsets in another shape."""
    if pattern.shape == shape:
        return convert(pattern, format)

    def build() -> tuple[Pattern, Source]:
        keys = pattern.keys()
        coords = backend_for(keys, len(keys)).unravel(keys, shape, arrays.index_dtype_for(len(keys), *shape))
        if "csc" in (format, pattern.format):
            return coalesce(coords, shape, format)[:2]
        return Pattern.from_sorted(coords, shape, format), None

    return derived(("reshape", shape, format), [pattern], build)


def project(pattern: Pattern, dims: Shape) -> Coalesced:
    """The COO pattern that remains along `dims`, and which entries fall on each of its own."""
    shape = [pattern.shape[dim] for dim in dims]
    return derived(("project", dims), [pattern], lambda: coalesce(pattern.coords(dims), shape))
