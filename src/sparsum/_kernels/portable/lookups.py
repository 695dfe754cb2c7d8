"""Kernels that check indices and search rows. An entry of -1 is one that is not stored."""

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import gather, scatter
from sparsum._kernels.portable.structure import expand_rows


def extents(coords: Tensor) -> list[tuple[int, int]]:
    """The least and the greatest element of each row of an integer matrix that has columns."""
    return [(int(least), int(greatest)) for least, greatest in map(torch.aminmax, coords)]


def checked_index(index: Tensor, size: int) -> Tensor | None:
    """An int64 copy of a non-empty index, counted from 0. None unless every element lies in [-size, size)."""
    index = index.to(torch.int64, copy=True).contiguous()
    least, greatest = map(int, index.aminmax())
    if least < -size or greatest >= size:
        return None
    return index if least >= 0 else torch.where(index < 0, index + size, index)


def run_starts(ptr: Tensor, idx: Tensor) -> Tensor:
    """Whether each entry, and the end, starts a row or lies to the right of the entry before."""
    rises = torch.ones(idx.shape[0] + 1, dtype=torch.bool, device=idx.device)
    torch.gt(idx[1:], idx[:-1], out=rises[1:-1])
    return rises.index_fill_(0, ptr.long(), True)


def checked_lines(ptr: Tensor, idx: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool] | None:
    """Copies of an unchecked ptr and idx, neither empty, and whether every row's indices rise.

    None unless the pointers are sound and the indices lie in [0, size).
    """
    (least, greatest), ends = map(int, idx.aminmax()), (int(ptr[0]), int(ptr[-1]))
    if least < 0 or greatest >= size or ends != (0, len(idx)) or (ptr[1:] < ptr[:-1]).any():
        return None
    return arrays.copy(ptr, dtype), arrays.copy(idx, dtype), bool(run_starts(ptr, idx).all())


def _search(ptr: Tensor, idx: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    low, stop = ptr[rows].long(), ptr[rows + 1].long()
    if len(idx) == 0 or len(rows) == 0:
        return torch.full_like(rows, -1, dtype=ptr.dtype)
    high, last = stop, len(idx) - 1
    for _ in range(int((stop - low).max()).bit_length()):
        middle = (low + high) >> 1
        is_before = (idx[middle.clamp(max=last)] < columns) & (low < high)
        low, high = torch.where(is_before, middle + 1, low), torch.where(is_before, high, middle)
    return torch.where((low < stop) & (idx[low.clamp(max=last)] == columns), low, -1).to(ptr.dtype)


def _found(entries: Tensor, values: Tensor | None, fill: complex) -> Tensor:
    return entries if values is None else gather(values, entries, fill)


def find_entries(
    ptr: Tensor, idx: Tensor, values: Tensor | None, fill: complex, rows: Tensor, columns: Tensor, width: int
) -> Tensor | None:
    """The element at each position that two unchecked index vectors name, by a binary search in its row.

    Without `values`, the entry there in ptr's dtype, and `fill` is -1. None if `checked_index` would refuse an index.
    """
    i, j = (checked_index(*pair) if len(rows) else rows for pair in ((rows, len(ptr) - 1), (columns, width)))
    return None if i is None or j is None else _found(_search(ptr, idx, i, j), values, fill)


def find_diagonal(ptr: Tensor, idx: Tensor, values: Tensor | None, fill: complex, offset: int, length: int) -> Tensor:
    """As `find_entries`, at the first `length` positions of a diagonal."""
    steps = torch.arange(length, device=ptr.device)
    return _found(_search(ptr, idx, steps + max(-offset, 0), steps + max(offset, 0)), values, fill)


def _ranked(rows: Tensor, values: Tensor, largest: bool) -> Tensor:
    """The entries row by row, best first."""
    order = values.argsort(stable=True, descending=largest)
    return order[rows[order].argsort(stable=True)]


def top_of_rows(
    ptr: Tensor, idx: Tensor, values: Tensor, fill: Tensor, columns: int, k: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """The entry and the column of each row's k best elements, both rows x k in int64. `fill` has one element.

    NaN is the largest. Among equals a stored element comes first, and then the lower column.
    """
    rows, ptr = expand_rows(ptr, len(idx)).long(), ptr.long()
    order = _ranked(rows, values, largest)
    # In order come the entries that are no worse than the fill, the unstored positions, and the other entries.
    high, low = (values, fill) if largest else (fill, values)
    ahead = torch.cat([ptr[:1], ((high >= low) | high.isnan()).cumsum(0)])[ptr].diff()[:, None]
    starts, unstored = ptr[:-1, None], columns - ptr.diff()[:, None]
    rank = torch.arange(k, device=values.device)
    gap = rank - ahead
    is_gap = (gap >= 0) & (gap < unstored)
    place = torch.where(is_gap, -1, starts + torch.where(gap < 0, rank, rank - unstored))
    entry = gather(order, place.flatten(), -1)
    # A row's n-th unstored column is n, plus the number of its entries that have at most n unstored before them.
    gaps_before = rows * columns + idx - (torch.arange(len(idx), device=idx.device) - ptr[rows])
    wanted = torch.arange(len(ptr) - 1, device=values.device)[:, None] * columns + gap
    gap_column = gap + torch.searchsorted(gaps_before, wanted, right=True) - starts
    return entry.view_as(gap), torch.where(is_gap, gap_column, gather(idx.long(), entry, 0).view_as(gap))


def best_in_rows(ptr: Tensor, values: Tensor, k: int, largest: bool) -> Tensor:
    """Whether each entry is among its row's k best, for k >= 0 and real values of any dtype but uint64.

    NaN is the largest, and among equals the earlier entry wins.
    """
    values = values if values.is_floating_point() or values.is_signed() else values.long()
    rows = expand_rows(ptr, len(values)).long()
    order = _ranked(rows, values, largest)
    ranks = torch.arange(len(values), device=ptr.device) - ptr[rows]
    return scatter(ranks < k, order, len(values))
