"""Marking each row's k best entries, in linear time and with no branch on the values.

Entries that beat the k-th best so far gather in a buffer, which quickselect cuts back to k whenever it is full.
"""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import as_bits, native
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows
from sparsum._kernels.portable.coins import STEP

# An entry's two passes and its share of the selection, in the launcher's steps.
ENTRY_COST = 4
# The buffer holds 2k keys and this many more, so that a small k is not selected again every few entries.
SLACK = 32
LEAST_KEY = -(2**63)
# The bits that hold a float's magnitude, and those of infinity. Integers have neither.
FLOAT_BITS = {torch.float32: (2**31 - 1, 0x7F8 << 20), torch.float64: (2**63 - 1, 0x7FF << 52)}


@inline
def _key(bits: int, magnitude: int, infinity: int, flip: int) -> int:
    """An integer that is greater for a better value. All NaNs are equal and largest, and -0.0 equals 0.0."""
    size = bits & magnitude
    of_float = choose(size > infinity, infinity + 1, choose(bits < 0, -size, size))
    return choose(magnitude != 0, of_float, bits) ^ flip  # type: ignore[no-any-return]


@inline
def _kth_greatest(keys: Pointer, count: int, k: int, above: Pointer, below: Pointer) -> int:
    """Quickselect, which leaves `keys` as they are. Pivots lie at scattered places, since rows are often sorted."""
    state = count
    while True:
        state = state * STEP + 1
        pivot, more, fewer = keys[(state >> 16 & (1 << 47) - 1) % count], 0, 0
        for i in range(count):
            above[more] = below[fewer] = key = keys[i]
            more, fewer = more + (key > pivot), fewer + (key < pivot)
        if k <= more:
            keys, count = above, more
        elif k > count - fewer:
            keys, count, k = below, fewer, k - (count - fewer)
        else:
            return pivot  # type: ignore[no-any-return]


@Kernel
def _best_in_rows(
    task: Task, a: Csr, magnitude: int, infinity: int, flip: int, k: int, room: Pointer, capacity: int, keep: Pointer
) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    held = advance(room, 3 * capacity * task.worker)
    for row in range(first, last):
        start, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
        if stop - start <= k:
            for at in range(start, stop):
                keep[at] = 1
            continue
        for i in range(k):
            held[i] = _key(a.values[start + i], magnitude, infinity, flip)
        entry, threshold, better = start + k, LEAST_KEY, 0
        while entry < stop:
            count = k
            while entry < stop and count < capacity:
                held[count] = key = _key(a.values[entry], magnitude, infinity, flip)
                entry, count = entry + 1, count + (key > threshold)
            threshold, better = _kth_greatest(held, count, k, advance(held, capacity), advance(held, 2 * capacity)), 0
            for i in range(count):
                held[better] = key = held[i]
                better += key > threshold
            for i in range(better, k):
                held[i] = threshold
        ties = k - better
        for at in range(start, stop):
            key = _key(a.values[at], magnitude, infinity, flip)
            keep[at] = (key > threshold) | ((key == threshold) & (ties > 0))
            ties -= key == threshold
    return 0


def best_in_rows(ptr: Tensor, values: Tensor, k: int, largest: bool) -> Tensor:
    rows, entries = ptr.shape[0] - 1, values.shape[0]
    keep = empty(torch.bool, entries)
    if not 0 < k < entries:
        return keep.fill_(k > 0)
    terms, capacity, plan = native(values), min(2 * k + SLACK, entries), split(ENTRY_COST * entries + rows)
    if plan.workers * k > entries:  # Few rows can be so long, and each thread has a buffer.
        plan = split_with_tables(entries, k)
    room, order = Scratch().empty(torch.int64, 3 * capacity * plan.workers), FLOAT_BITS.get(terms.dtype, (0, 0))
    _best_in_rows(plan, Csr(rows, ptr, None, as_bits(terms)), *order, 0 if largest else -1, k, room, capacity, keep)
    return keep
