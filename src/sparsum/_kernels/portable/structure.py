"""Kernels that rearrange indices. A key is a position's offset in the row-major dense tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import gather, scatter


def expand_rows(ptr: Tensor, entries: int) -> Tensor:
    """The row of each entry, in ptr's dtype."""
    return torch.repeat_interleave(ptr.diff(), output_size=entries)


def pointers(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def lay_out_runs(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lay ranges end to end: pointers to them, and each element's range and value."""
    bounds = pointers(lengths)
    total = int(bounds[-1])
    arrays.require_memory(total * 16, starts.device, f"a result with {total:,} entries")
    owner = expand_rows(bounds, total)
    return bounds, owner, torch.arange(total, device=starts.device) + (starts - bounds[:-1])[owner]


def compress_rows(rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Row pointers for `count` rows, from the sorted row of each entry."""
    arrays.require_memory((count + 1) * (8 + dtype.itemsize), rows.device, f"the pointers for {count:,} rows")
    bounds = torch.arange(count + 1, device=rows.device)
    return torch.searchsorted(rows.long(), bounds, out_int32=dtype == torch.int32)


def linearize(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """The int64 key of each column of `coords`."""
    keys = torch.zeros(coords.shape[1], dtype=torch.int64, device=coords.device)
    for coordinate, size in zip(coords, shape, strict=True):
        keys.mul_(size).add_(coordinate)
    return keys


def unravel(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse of `linearize`."""
    coords = arrays.empty(dtype, len(shape), len(keys), device=keys.device)
    for dim in reversed(range(len(shape))):
        coords[dim] = keys % shape[dim]
        keys = keys // shape[dim]
    return coords


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    """Non-negative int64 keys in rising order, and the stable order that sorts them: None if they were sorted."""
    if bool((keys[1:] >= keys[:-1]).all()):
        return keys, None
    ordered, order = keys.sort(stable=True)
    return ordered, order.to(arrays.index_dtype_for(len(keys)))


def unique_keys(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    """The distinct ones of sorted keys, and pointers to their runs: None if no key repeats."""
    distinct, counts = torch.unique_consecutive(keys, return_counts=True)
    if len(distinct) == len(keys):
        return keys, None
    return distinct, torch.cat([counts.new_zeros(1), counts.cumsum(0)]).to(arrays.index_dtype_for(len(keys)))


def transpose(ptr: Tensor, idx: Tensor, columns: int, values: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The transpose's ptr, idx and values. Without `values`, the entry that each of its entries came from."""
    ordered, order = idx.sort(stable=True)
    moved = order.to(ptr.dtype) if values is None else gather(values, order)
    return compress_rows(ordered, columns, ptr.dtype), expand_rows(ptr, len(idx))[order], moved


def row_keys(ptr: Tensor, idx: Tensor, columns: int) -> Tensor:
    return expand_rows(ptr, len(idx)).long() * columns + idx


def find_keys(keys: Tensor, wanted: Tensor) -> Tensor:
    """Where each of `wanted` stands in the sorted, distinct `keys`, or -1."""
    if len(keys) == 0:
        return torch.full_like(wanted, -1)
    at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return torch.where(keys[at] == wanted, at, -1)


def merge(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, columns: int, intersect: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The union or intersection of two patterns: ptr, idx, and each entry's place in a and in b, or -1.

    Both operands have one index dtype, which holds the sum of their entries. So does the result.
    """
    a, b = row_keys(a_ptr, a_idx, columns), row_keys(b_ptr, b_idx, columns)
    keys = a[find_keys(b, a) >= 0] if intersect else torch.cat([a, b]).unique()
    dtype = a_idx.dtype
    ptr = compress_rows(keys // columns, len(a_ptr) - 1, dtype)
    return ptr, (keys % columns).to(dtype), find_keys(a, keys).to(dtype), find_keys(b, keys).to(dtype)


def merge_add(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """ptr, idx and values of A + B, for float32 or float64 values."""
    ptr, idx, from_a, from_b = merge(a_ptr, a_idx, b_ptr, b_idx, columns, False)
    return ptr, idx, gather(a_values, from_a, 0) + gather(b_values, from_b, 0)


def sort_rows(ptr: Tensor, idx: Tensor, columns: int) -> Tensor:
    """Sort each row of `idx` in place, stably. Returns the entry that each now holds, in ptr's dtype."""
    order = row_keys(ptr, idx, columns).argsort(stable=True)
    idx.copy_(idx[order])
    return order.to(ptr.dtype)


def kronecker(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, b_columns: int) -> tuple[Tensor, ...]:
    """ptr and idx of the Kronecker product, and for each entry a * B's entries + b, where it is A's a times B's b.

    The operands have one index dtype, which holds the result's sizes.
    """
    a_rows, b_rows = expand_rows(a_ptr, len(a_idx)), expand_rows(b_ptr, len(b_idx))
    rows, source = (a_rows[:, None] * (len(b_ptr) - 1) + b_rows).flatten().sort(stable=True)
    ptr = compress_rows(rows, (len(a_ptr) - 1) * (len(b_ptr) - 1), a_ptr.dtype)
    return ptr, (a_idx[:, None] * b_columns + b_idx).flatten()[source], source.to(a_ptr.dtype)


def densify(ptr: Tensor, idx: Tensor, values: Tensor, columns: int) -> Tensor:
    """The dense matrix."""
    rows = len(ptr) - 1
    return scatter(values, row_keys(ptr, idx, columns), rows * columns).resize_(rows, columns)
