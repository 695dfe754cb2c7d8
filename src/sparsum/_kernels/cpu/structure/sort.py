"""A stable radix sort: one pass on the leading bits deals keys into buckets, and each bucket is finished in cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import index_dtype_for
from sparsum._kernels.cpu.runtime.compiler import Task, inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items, quotient
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.scratch import Scratch, Words
from sparsum._kernels.cpu.structure.rows import Csr, first_at_least
from sparsum._kernels.cpu.structure.transpose import scan_tables

# A bucket of 2**12 keys and its scratch copy fit in a core's own cache.
BUCKET_SIZE_BITS = 12
# Up to this many keys are sorted as they are, by one thread.
MOST_FOR_ONE_BUCKET = 1 << 15
# Writing to more places at once than this thrashes the TLB.
MOST_BUCKET_BITS = 10
# The counters for a digit this wide fit in the first-level cache.
WIDEST_DIGIT = 11
# Below this, clearing a digit's counters costs more than sorting by insertion.
FEWEST_FOR_RADIX = 48
# The cost of sorting one key, in the launcher's steps.
KEY_COST = 8


@Kernel
def _survey(task: Task, keys: Pointer, entries: int, extremes: Pointer) -> int:
    """Find the least and the greatest key, and return how often a key falls below the one before."""
    start, stop = share(task, entries)
    least = greatest = keys[0]
    falls = 0
    for i in range(max(start, 1), stop):
        least, greatest = min(least, keys[i]), max(greatest, keys[i])
        falls += keys[i] < keys[i - 1]
    extremes[2 * task.chunk], extremes[2 * task.chunk + 1] = least, greatest
    return falls


@Kernel
def _count(task: Task, keys: Pointer, entries: int, shift: int, first: int, tables: Pointer, buckets: int) -> int:
    counts = advance(tables, task.chunk * buckets)
    for bucket in range(buckets):
        counts[bucket] = 0
    start, stop = share(task, entries)
    for i in range(start, stop):
        counts[(keys[i] >> shift) - first] += 1
    return 0


@Kernel
def _deal(
    task: Task,
    keys: Pointer,
    entries: int,
    shift: int,
    first: int,
    tables: Pointer,
    buckets: int,
    out: Pointer,
    order: Pointer,
) -> int:
    cursors = advance(tables, task.chunk * buckets - first)
    start, stop = share(task, entries)
    for i in range(start, stop):
        key = keys[i]
        place = cursors[key >> shift]
        cursors[key >> shift] = place + 1
        out[place], order[place] = key, i
    return 0


@inline
def _insertion_sort(keys: Pointer, order: Pointer, size: int) -> None:
    i = 1
    while i < size:
        key, origin, place, i = keys[i], order[i], i, i + 1
        while place > 0 and keys[place - 1] > key:
            keys[place], order[place] = keys[place - 1], order[place - 1]
            place -= 1
        keys[place], order[place] = key, origin


@inline
def _sort_digit(
    keys: Pointer, order: Pointer, size: int, shift: int, mask: int, out: Pointer, out_order: Pointer, counts: Pointer
) -> None:
    """One stable counting pass."""
    i, digit, total = 0, mask + 1, 0
    while digit:
        digit -= 1
        counts[digit] = 0
    while i < size:
        counts[(keys[i] >> shift) & mask] += 1
        i += 1
    while digit <= mask:
        counts[digit], total, digit = total, total + counts[digit], digit + 1
    i = 0
    while i < size:
        key = keys[i]
        place = counts[(key >> shift) & mask]
        counts[(key >> shift) & mask] = place + 1
        out[place], out_order[place], i = key, order[i], i + 1


class Spare(NamedTuple):
    """Each worker's room for `size` keys and what travels with them, and its counters."""

    keys: Pointer
    order: Pointer
    size: int
    counts: Pointer


@out_of_line
def _radix_sort(keys: Pointer, order: Pointer, size: int, bits: int, spare: Spare, worker: int) -> None:
    other, other_order = advance(spare.keys, worker * spare.size), advance(spare.order, worker * spare.size)
    counts = advance(spare.counts, worker << WIDEST_DIGIT)
    widest = WIDEST_DIGIT if size >> (WIDEST_DIGIT - 2) else WIDEST_DIGIT - 3
    passes = quotient(bits + widest - 1, widest)
    width = quotient(bits + passes - 1, passes)
    for turn in range(passes):
        _sort_digit(keys, order, size, turn * width, (1 << width) - 1, other, other_order, counts)
        keys, order, other, other_order = other, other_order, keys, order
    if passes & 1:
        copy_items(other, keys, size)
        copy_items(other_order, order, size)


@inline
def _sort(keys: Pointer, order: Pointer, size: int, bits: int, spare: Spare, worker: int) -> None:
    """Sort keys that differ in their lowest `bits` only, which are 1 or more."""
    if size < FEWEST_FOR_RADIX:
        _insertion_sort(keys, order, size)
    else:
        _radix_sort(keys, order, size, bits, spare, worker)


@Kernel
def _sort_buckets(task: Task, buckets: Csr, bits: int, spare: Spare) -> int:
    (start, stop), ptr = share(task, buckets.ptr[buckets.rows]), buckets.ptr
    bucket = first_at_least(ptr, 0, buckets.rows, start)
    while ptr[bucket] < stop:
        at, size, bucket = ptr[bucket], ptr[bucket + 1] - ptr[bucket], bucket + 1
        _sort(advance(buckets.idx, at), advance(buckets.values, at), size, bits, spare, task.worker)
    return 0


def _spare(keys: Any, order: Any, workers: int, size: int) -> Spare:
    room, counters = Scratch(), workers << WIDEST_DIGIT
    copies = room.empty(keys.dtype, workers * size), room.empty(order.dtype, workers * size)
    return Spare(*copies, size, room.empty(index_dtype_for(size), counters))


def sort_buckets(ptr: Tensor, keys: Tensor, order: Any, bits: int, largest: int) -> None:
    """Sort each bucket in place, with `order` beside its keys. None holds more than `largest`."""
    if entries := keys.shape[0]:
        # One bucket may hold nearly every key. More workers than such buckets would only cost scratch memory.
        plan = split(entries * KEY_COST)
        plan = plan._replace(workers=min(plan.workers, 2 * entries // largest))
        buckets = Csr(ptr.shape[0] - 1, ptr, keys, order)
        _sort_buckets(plan, buckets, max(1, bits), _spare(keys, order, plan.workers, largest))


def sort_rows(ptr: Tensor, idx: Tensor, columns: int) -> Tensor:
    order = torch.arange(len(idx), out=empty(ptr.dtype, len(idx)))
    sort_buckets(ptr, idx, order, columns.bit_length(), int(ptr.diff().max()) if len(idx) else 0)
    return order


@inline
def sort_few(keys: Pointer, entries: int, order: Pointer, spare: Spare) -> int:
    """Sort keys in place. Returns whether they needed it."""
    falls, differing, bits = 0, 0, 0
    for i in range(entries):
        order[i] = i
        falls, differing = falls | (keys[i] < keys[max(i - 1, 0)]), differing | (keys[i] ^ keys[0])
    while differing >> bits:
        bits += 1
    if falls:
        _sort(keys, order, entries, bits, spare, 0)
    return falls


@Kernel
def _sort_copy(task: Task, keys: Pointer, entries: int, out: Pointer, order: Pointer, spare: Spare) -> int:
    copy_items(out, keys, entries)
    return sort_few(out, entries, order, spare)


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    entries = keys.shape[0]
    if entries <= MOST_FOR_ONE_BUCKET:
        out, order = empty(torch.int64, entries), empty(torch.int32, entries)
        falls = _sort_copy(SERIAL, keys, entries, out, order, _spare(out, order, 1, entries))
        return (out, order) if falls else (keys, None)
    plan = split_with_tables(entries, 1 << MOST_BUCKET_BITS)
    extremes = Words([0] * 2 * plan.chunks)
    if not _survey(plan, keys, entries, extremes):
        return keys, None
    least, greatest = min(extremes.numbers), max(extremes.numbers)
    bucket_bits = min(MOST_BUCKET_BITS, max(4, entries.bit_length() - BUCKET_SIZE_BITS))
    shift = max(0, (greatest - least).bit_length() - bucket_bits)
    first, dtype = least >> shift, index_dtype_for(entries)
    buckets = (greatest >> shift) - first + 1
    tables, ptr = empty(dtype, plan.chunks, buckets), empty(dtype, buckets + 1)
    out, order = empty(torch.int64, entries), empty(dtype, entries)
    _count(plan, keys, entries, shift, first, tables, buckets)
    largest = scan_tables(SERIAL, tables, plan.chunks, buckets, ptr)
    _deal(plan, keys, entries, shift, first, tables, buckets, out, order)
    if shift:
        sort_buckets(ptr, out, order, shift, largest)
    return out, order
