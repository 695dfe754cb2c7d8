"""Each row's k largest entries of A @ B. A row is summed in a table and chosen from, but never sorted."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import index_dtype_for
from sparsum._kernels.cpu.products.accumulators import list_columns
from sparsum._kernels.cpu.products.operators import Ring, compiled, nothing
from sparsum._kernels.cpu.products.spgemm import (
    PADDING,
    RANKED,
    close_gaps,
    empty_sums,
    share_out,
    spgemm,
    start_ahead,
    summed_in,
)
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat, native
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span
from sparsum._kernels.cpu.runtime.vectors import count_above, load, store, zero_vector
from sparsum._kernels.cpu.structure.rows import Csr, accumulate, whole_rows
from sparsum._kernels.portable.structure import pointers
from sparsum._kernels.semirings import LOG, Semiring, for_dtype

# Up to this many candidates, counting those above each has no branch to mispredict, and beats partitioning.
MOST_TO_COUNT = 96
# The k-th largest of this many times k groups' maxima rules out all but a few more than k candidates.
GROUPS_PER_KEPT = 2


class Tables(NamedTuple):
    """Each worker's arrays over the columns, `stride` apart."""

    sums: Pointer
    seen: Pointer
    listed: Pointer
    ranks: Pointer
    # The listed sums: as they are, and read as integers.
    found: Pointer
    bits: Pointer
    # Integers in the same order as those sums.
    keys: Pointer
    spare: Pointer
    stride: int


@inline
def _count_below(keys: Pointer, count: int, ranks: Pointer, lanes: Lanes) -> None:
    """For each key, how many are below it."""
    for start in range(0, count, lane_count(lanes)):
        some, below = load(keys, start, lanes), zero_vector(keys, lanes)
        for i in range(count):
            below = count_above(some, keys[i], below)
        store(ranks, start, below)


@inline
def _kth_smallest(keys: Pointer, count: int, k: int, lanes: Lanes) -> int:
    """Counted from 0. The keys are reordered, and as many again after them are overwritten."""
    while count > MOST_TO_COUNT:
        # Partition about the median of three, with the larger ones after the end.
        first, middle, last = keys[count >> 2], keys[count >> 1], keys[count - (count >> 2)]
        pivot, low, high = max(min(first, middle), min(max(first, middle), last)), 0, 0
        for i in range(count):
            key = keys[low] = keys[count + high] = keys[i]
            low, high = low + (key < pivot), high + (key > pivot)
        if low <= k < count - high:
            return widen(pivot)  # type: ignore[no-any-return]
        if k >= low:
            for i in range(high):
                keys[i] = keys[count + i]
        count, k = (low, k) if k < low else (high, k - (count - high))
    _count_below(keys, count, advance(keys, count + lane_count(lanes)), lanes)
    found = -(2**63)
    for i in range(count):
        found = max(found, widen(keys[i]) if keys[count + lane_count(lanes) + i] <= k else found)
    return found


@inline
def _keep_from(t: Tables, count: int, least: int) -> int:
    kept = 0
    for i in range(count):
        key = t.keys[kept] = t.keys[i]
        t.listed[kept], t.found[kept], kept = t.listed[i], t.found[i], kept + (key >= least)
    return kept


@inline
def _choose(t: Tables, count: int, k: int, lanes: Lanes) -> None:
    """Move the k best of more than k candidates to the front."""
    groups = (GROUPS_PER_KEPT * k + lane_count(lanes) - 1) & -lane_count(lanes)
    if count >= 2 * groups:
        for group in range(groups):
            t.spare[group] = t.keys[count - groups + group]
        for start in range(0, count - 2 * groups + 1, groups):
            for group in range(groups):
                t.spare[group] = max(t.spare[group], t.keys[start + group])
        count = _keep_from(t, count, _kth_smallest(t.spare, groups, groups - k, lanes))
    for i in range(count):
        t.spare[i] = t.keys[i]
    least = _kth_smallest(t.spare, count, count - k, lanes)
    count = _keep_from(t, count, least)
    if count > k:  # Of those that tie, the lowest columns stay.
        for i in range(count):
            t.spare[i] = t.keys[i] = -t.listed[i] if t.keys[i] == least else 1
        _keep_from(t, count, _kth_smallest(t.spare, count, count - k, lanes))


@Kernel
def _fill_largest(
    task: Task,
    a: Csr,
    b: Csr,
    before: Pointer,
    t: Tables,
    k: int,
    magnitude: int,
    infinity: int,
    counts: Pointer,
    out: Csr,
    lanes: Lanes,
    ring: Ring,
) -> int:
    """Write a chunk's rows one after another, from its first's pointer in `out`, and count them."""
    own = task.worker * t.stride
    sums, seen, listed, ranks = (
        advance(t.sums, own),
        advance(t.seen, own),
        advance(t.listed, own),
        advance(t.ranks, own),
    )
    found, bits, keys = advance(t.found, own), advance(t.bits, own), advance(t.keys, own)
    t = Tables(sums, seen, listed, ranks, found, bits, keys, advance(t.spare, 2 * own), t.stride)
    (first, last), final = whole_rows(task, before, a.rows), a.ptr[a.rows] - 1
    at = out.ptr[first]
    for row in range(first, last):
        count = 0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            j, later, scale = a.idx[entry], start_ahead(a, b, entry, final, lanes), a.values[entry]
            prefetch(b.idx, later, lanes)
            prefetch(b.values, later, lanes)
            count = list_columns(
                b.ptr[j], b.ptr[j + 1], b.idx, seen, row + 1, listed, count, scale, b.values, sums, ring
            )
        for i in range(count):
            found[i], sums[listed[i]] = sums[listed[i]], nothing(ring, sums, None)
        if count > k:
            for i in range(count):
                size = min(bits[i] & magnitude, infinity + 1)
                keys[i] = bits[i] if not infinity else -size if (bits[i] < 0) & (size <= infinity) else size
            _choose(t, count, k, lanes)
            count = k
        _write_in_order(t, count, advance(out.idx, at), advance(out.values, at), lanes)
        counts[row + 1], at = count, at + count
    return 0


@inline
def _sink(columns: Pointer, values: Pointer, place: int, size: int) -> None:
    column, value = columns[place], values[place]
    while 2 * place + 1 < size:
        child = 2 * place + 1 + (columns[min(2 * place + 2, size - 1)] > columns[2 * place + 1])
        if columns[child] < column:
            break
        columns[place], values[place], place = columns[child], values[child], child
    columns[place], values[place] = column, value


@inline
def _write_in_order(t: Tables, count: int, idx: Pointer, values: Pointer, lanes: Lanes) -> None:
    if count <= MOST_TO_COUNT:
        _count_below(t.listed, count, t.ranks, lanes)
        for i in range(count):
            idx[t.ranks[i]], values[t.ranks[i]] = t.listed[i], t.found[i]
        return
    for place in range(count >> 1, -1, -1):
        _sink(t.listed, t.found, place, count)
    for last in range(count - 1, -1, -1):
        idx[last], values[last], t.listed[0], t.found[0] = t.listed[0], t.found[0], t.listed[last], t.found[last]
        _sink(t.listed, t.found, 0, last)


# For each dtype: the integers of its width, the bits of its magnitude, and those of infinity.
_ORDERS = {
    torch.float32: (torch.int32, 2**31 - 1, 0xFF << 23),
    torch.float64: (torch.int64, 2**63 - 1, 0x7FF << 52),
    torch.int64: (torch.int64, 0, 0),
}


def whole_or_topk(
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
    ring: Semiring | None = None,
    topk: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, ring = a_values.dtype, for_dtype(ring, a_values.dtype)
    if ring is LOG:  # Each term is rounded into the sum, which would drift in float32.
        a_values, b_values = a_values.double(), b_values.double()
    if topk is None or topk >= columns:
        ptr, idx, values = spgemm(a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns, ring)
    elif topk and (dtype in _ORDERS or dtype == torch.bool or dtype.is_floating_point):
        ptr, idx, values = _largest(a_ptr, a_idx, native(a_values), b_ptr, b_idx, native(b_values), columns, ring, topk)
    else:  # Narrow integers wrap, which changes their order.
        return PORTABLE.spgemm(a_ptr, a_idx, a_values.to(dtype), b_ptr, b_idx, b_values.to(dtype), columns, ring, topk)
    return ptr, idx, values if values.dtype == dtype else values.to(dtype)


def _largest(
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
    ring: Semiring | None,
    k: int,
) -> tuple[Tensor, Tensor, Tensor]:
    room, rows, dtype = Scratch(), len(a_ptr) - 1, a_values.dtype
    a, b = Csr(rows, a_ptr, a_idx, flat(a_values)), Csr(len(b_ptr) - 1, b_ptr, b_idx, flat(b_values))
    shares, narrow = share_out(a_ptr, a_idx, b_ptr, None, room), index_dtype_for(rows + 1, columns)
    integers, *order = _ORDERS[dtype]
    if narrow.itemsize > integers.itemsize:  # Ties are settled on columns in the keys' place.
        ptr, idx, values = _largest(a_ptr, a_idx, a_values.double(), b_ptr, b_idx, b_values.double(), columns, ring, k)
        return ptr, idx, values.to(dtype)
    size = shares.plan.workers * (stride := columns + 2 * PADDING)
    sums = empty_sums(room, summed_in(dtype, shares, ring), size, ring if dtype.is_floating_point else None)
    seen, listed, ranks, found = (
        room.zeros(narrow, size),
        room.empty(narrow, size),
        room.empty(narrow, size),
        room.empty(dtype, size),
    )
    bits, keys, spare = Span((found[0], integers, found)), room.empty(integers, size), room.empty(integers, 2 * size)
    most = pointers(shares.work.before.as_tensor(rows + 1).diff().clamp_(max=k))
    index_dtype, counts = index_dtype_for(slots := int(most[-1]), rows + 1, columns), room.empty(torch.int64, rows + 1)
    spread = Csr(rows, most, room.empty(index_dtype, slots), room.empty(dtype, slots))
    tables = Tables(sums, seen, listed, ranks, found, bits, keys, spare, stride)
    _fill_largest(shares.plan, a, b, shares.work.before, tables, k, *order, counts, spread, RANKED, compiled(ring))
    entries = accumulate(SERIAL, counts, rows)
    out = Csr(rows, empty(index_dtype, rows + 1), empty(index_dtype, entries), empty(dtype, entries))
    close_gaps(shares.plan, shares.work.before, spread, counts, out)
    return out.ptr, out.idx, out.values
