"""Two patterns together: union, intersection, and finding one's entries in the other. -1 marks an absent entry."""

from collections.abc import Sequence
from ctypes import string_at

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.structure import find_keys, lay_out_runs
from sparsum._pattern.arrange import Source, broadcast, coalesce, convert, follow, format_for
from sparsum._pattern.derived import derived, recall, remember
from sparsum._pattern.pattern import Pattern, Shape

# Patterns that differ nearly always do within this many bytes, which take less to compare than an answer to remember.
GLANCE_BYTES = 1 << 10
# From here up, comparing two patterns first costs little beside a merge.
FEWEST_TO_COMPARE = 1 << 16


def _differ_early(a: Pattern, b: Pattern) -> bool:
    x, y = a.arrays[-1], b.arrays[-1]
    size = min(GLANCE_BYTES, x.nbytes)
    return x.dtype is y.dtype and y.is_cpu and string_at(x.data_ptr(), size) != string_at(y.data_ptr(), size)


def is_equal(a: Pattern, b: Pattern) -> bool:
    """Whether two patterns hold the same positions in the same order."""
    if a.is_same(b):
        return True
    if a.format != b.format or a.shape != b.shape or a.nnz != b.nnz:
        return False
    if a.arrays[0].is_meta:
        return True  # It holds counts, and no positions.
    if a.arrays[0].is_cpu and _differ_early(a, b):
        return False
    return derived("equal", [a, b], lambda: all(map(torch.equal, a.arrays, b.arrays)))


def is_known_equal(a: Pattern, b: Pattern) -> bool:
    """As `is_equal`, for a caller that will merge them otherwise. For small patterns that is as quick a way to tell."""
    return is_equal(a, b) if a.nnz >= FEWEST_TO_COMPARE else a.is_same(b) or bool(recall("equal", [a, b]))


def note_equal(a: Pattern, b: Pattern) -> None:
    remember("equal", [a, b], True)


def merge_operands(a: Pattern, b: Pattern) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor], int]:
    """ptr and idx of two patterns of one shape and format, and the row length, as the merge kernels take them.

    COO of any rank is a single row of keys, so its dimensions cost nothing.
    """
    if a.format == "coo":
        first, second = ((torch.tensor([0, p.nnz], device=p.device), p.keys()) for p in (a, b))
        return first, second, a.numel
    dtype = arrays.index_dtype_for(a.nnz + b.nnz, *a.shape)
    if not dtype is a.index_dtype is b.index_dtype:
        a, b = a.to(a.device, dtype), b.to(b.device, dtype)
    (a_ptr, a_idx), (b_ptr, b_idx) = a.arrays, b.arrays
    return (a_ptr, a_idx), (b_ptr, b_idx), a.shape[1 - a.major]


def merged_pattern(like: Pattern, ptr: Tensor, idx: Tensor) -> Pattern:
    """The pattern that a merge kernel's ptr and idx stand for."""
    if like.format != "coo":
        return Pattern(like.format, like.shape, ptr, idx)
    dtype = arrays.index_dtype_for(len(idx), *like.shape)
    return Pattern("coo", like.shape, backend_for(idx, len(idx)).unravel(idx, like.shape, dtype))


def _merge(a: Pattern, b: Pattern, intersect: bool) -> tuple[Pattern, Source, Source]:
    if is_equal(a, b):
        return a, None, None

    def build() -> tuple[Pattern | None, Source, Source]:
        first, second, columns = merge_operands(a, b)
        ptr, idx, from_a, from_b = backend_for(first[1], a.nnz + b.nnz).merge(*first, *second, columns, intersect)
        # A result that equals an operand is that operand, whose cache is warm and whose values need no moving.
        if len(idx) in (a.nnz, b.nnz):
            return None, None if len(idx) == a.nnz else from_a, None if len(idx) == b.nnz else from_b
        return merged_pattern(a, ptr, idx), from_a, from_b

    pattern, from_a, from_b = derived(("merge", intersect), [a, b], build)
    return pattern or (a if from_a is None else b), from_a, from_b


def union(patterns: Sequence[Pattern], shape: Shape, format: str) -> tuple[Pattern, list[Source]]:
    """Every position of any of the patterns, broadcast to `shape`, and its source in each."""
    result, source = broadcast(patterns[0], shape, format)
    sources = [source]
    for pattern in patterns[1:]:
        other, source = broadcast(pattern, shape, format)
        result, kept, added = _merge(result, other, intersect=False)
        sources = [*(follow(earlier, kept) for earlier in sources), follow(source, added)]
    return result, sources


def _keys_along(pattern: Pattern, dims: Sequence[int]) -> Tensor:
    """Keys over dimensions counted from the last, as broadcasting counts them."""
    return pattern.keys([len(pattern.shape) + dim for dim in dims]).long()


def _join(a: Pattern, b: Pattern, shape: Shape) -> tuple[Pattern, Source, Source]:
    """Pair the entries that agree on the dimensions that neither broadcasts. Nothing is expanded first."""
    shared = [dim for dim in range(-min(len(a.shape), len(b.shape)), 0) if a.shape[dim] == b.shape[dim]]
    wanted, (keys, order) = _keys_along(a, shared), _keys_along(b, shared).sort(stable=True)
    first = torch.searchsorted(keys, wanted)
    _, from_a, in_sorted = lay_out_runs(first, torch.searchsorted(keys, wanted, right=True) - first)
    from_b = order[in_sorted]
    coords = arrays.zeros(torch.int64, len(shape), len(from_a), device=a.device)
    for pattern, source in ((a, from_a), (b, from_b)):
        own = coords[len(shape) - len(pattern.shape) :]
        own.copy_(torch.maximum(own, pattern.coords()[:, source]))
    result, sort, _ = coalesce(coords, shape, format_for(shape, a))
    return result, follow(from_a, sort), follow(from_b, sort)


def intersection(patterns: Sequence[Pattern], shape: Shape, format: str) -> tuple[Pattern, list[Source]]:
    """The positions of `shape` that all the patterns hold when they are broadcast, and their source in each."""
    result, sources = patterns[0], list[Source]([None])
    for pattern in patterns[1:]:
        if pattern.shape == result.shape:
            other, source = convert(pattern, result.format)
            result, kept, added = _merge(result, other, intersect=True)
            added = follow(source, added)
        else:
            result, kept, added = _join(result, pattern, tuple(torch.broadcast_shapes(result.shape, pattern.shape)))
        sources = [*(follow(earlier, kept) for earlier in sources), added]
    result, kept = broadcast(result, shape, format)
    return result, [follow(source, kept) for source in sources]


def locate(wanted: Pattern, within: Pattern) -> Source:
    """Where each entry of `wanted` is stored in `within`, which broadcasts to its shape."""
    if is_equal(wanted, within):
        return None

    def build() -> Tensor:
        dims = [dim for dim in range(-len(within.shape), 0) if within.shape[dim] != 1]
        keys, order = backend_for(within.arrays[0], within.nnz).sort_keys(_keys_along(within, dims))
        found = find_keys(keys, _keys_along(wanted, dims))
        return found if order is None else backend_for(order, len(found)).gather(order, found, -1)

    return derived("locate", [wanted, within], build)
