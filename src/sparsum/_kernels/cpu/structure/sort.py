"""A stable radix sort: one pass on the leading bits deals keys into buckets, and each bucket is finished in cache."""

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty, index_dtype_for, zeros
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, copy_items, quotient
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, share, split, split_with_tables
from sparsum._kernels.cpu.structure.rows import first_at_least
from sparsum._kernels.cpu.structure.transpose import scan_tables

# A bucket of 2**12 keys and its scratch copy fit in a core's own cache.
BUCKET_SIZE_BITS = 12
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
    """One stable counting pass. The counters are zero before and after."""
    i = digit = total = 0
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
    while digit:
        digit -= 1
        counts[digit] = 0


@Kernel
def _finish(
    task: Task,
    keys: Pointer,
    order: Pointer,
    ptr: Pointer,
    buckets: int,
    bits: int,
    spare_keys: Pointer,
    spare_order: Pointer,
    largest: int,
    counts: Pointer,
) -> int:
    start, stop = share(task, ptr[buckets])
    spare_keys, spare_order = advance(spare_keys, task.worker * largest), advance(spare_order, task.worker * largest)
    counts = advance(counts, task.worker << WIDEST_DIGIT)
    bucket = first_at_least(ptr, 0, buckets, start)
    while ptr[bucket] < stop:
        at, size = ptr[bucket], ptr[bucket + 1] - ptr[bucket]
        own, own_order = advance(keys, at), advance(order, at)
        bucket += 1
        if size < FEWEST_FOR_RADIX:
            _insertion_sort(own, own_order, size)
            continue
        widest = WIDEST_DIGIT if size >> (WIDEST_DIGIT - 2) else WIDEST_DIGIT - 3
        passes = quotient(bits + widest - 1, widest)
        width = quotient(bits + passes - 1, passes)
        other, other_order = spare_keys, spare_order
        for turn in range(passes):
            _sort_digit(own, own_order, size, turn * width, (1 << width) - 1, other, other_order, counts)
            own, own_order, other, other_order = other, other_order, own, own_order
        if passes & 1:
            copy_items(other, own, size)
            copy_items(other_order, own_order, size)
    return 0


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    entries = len(keys)
    plan = split_with_tables(entries, 1 << MOST_BUCKET_BITS)
    extremes = empty(torch.int64, 2 * plan.chunks)
    if entries < 2 or not _survey(plan, keys, entries, extremes):
        return keys, None
    least, greatest = min(found := extremes.tolist()), max(found)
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
        # One bucket may hold nearly every key. More workers than such buckets would only cost scratch memory.
        plan = split(entries * KEY_COST)
        workers = min(plan.workers, 2 * entries // largest)
        spare = empty(torch.int64, workers, largest), empty(dtype, workers, largest)
        counts = zeros(dtype, workers, 1 << WIDEST_DIGIT)
        _finish(plan._replace(workers=workers), out, order, ptr, buckets, shift, *spare, largest, counts)
    return out, order
