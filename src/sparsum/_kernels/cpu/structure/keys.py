"""Coordinates to keys and back, and the runs of equal keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import index_dtype_for
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, quotient
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Words
from sparsum._kernels.cpu.structure.rows import sum_before

# Keys are built a dimension at a time, in blocks that stay in the first-level cache between dimensions.
BLOCK = 2048


@Kernel
def _linearize(task: Task, coords: Pointer, entries: int, shape: Pointer, rank: int, keys: Pointer) -> int:
    start, end = share(task, entries)
    while start < end:
        stop = min(start + BLOCK, end)
        for i in range(start, stop):
            keys[i] = coords[i]
        for dim in range(1, rank):
            size, coordinate = shape[dim], advance(coords, dim * entries)
            for i in range(start, stop):
                keys[i] = keys[i] * size + coordinate[i]
        start = stop
    return 0


def linearize(coords: Tensor, shape: Sequence[int]) -> Tensor:
    if not shape:
        return PORTABLE.linearize(coords, shape)
    rank, entries = coords.shape
    keys = empty(torch.int64, entries)
    _linearize(split(entries), flat(coords), entries, Words(shape), rank, keys)
    return keys


@Kernel
def _unravel(task: Task, keys: Pointer, entries: int, shape: Pointer, rank: int, coords: Pointer) -> int:
    start, stop = share(task, entries)
    for i in range(start, stop):
        key, dim = keys[i], rank - 1
        while dim > 0:
            rest = quotient(key, shape[dim])
            coords[dim * entries + i] = key - rest * shape[dim]
            key, dim = rest, dim - 1
        coords[i] = key
    return 0


def unravel(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    coords = empty(dtype, len(shape), keys.shape[0])
    if shape:
        _unravel(split(2 * keys.shape[0]), keys, keys.shape[0], Words(shape), len(shape), coords)
    return coords


@Kernel
def _count_runs(task: Task, keys: Pointer, entries: int, counts: Pointer) -> int:
    start, stop = share(task, entries)
    count = int(start == 0 and stop > 0)
    for i in range(max(start, 1), stop):
        count += keys[i] != keys[i - 1]
    counts[task.chunk] = count
    return count


@Kernel
def _list_runs(task: Task, keys: Pointer, entries: int, counts: Pointer, distinct: Pointer, ptr: Pointer) -> int:
    start, stop = share(task, entries)
    run = sum_before(counts, task.chunk)
    for i in range(start, stop):
        if i == 0 or keys[i] != keys[i - 1]:
            distinct[run], ptr[run] = keys[i], i
            run += 1
    if task.chunk == task.chunks - 1:
        ptr[run] = entries
    return 0


def unique_keys(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    entries = keys.shape[0]
    plan = split(entries)
    counts = Words([0] * plan.chunks)
    runs = _count_runs(plan, keys, entries, counts)
    if runs == entries:
        return keys, None
    distinct, ptr = empty(torch.int64, runs), empty(index_dtype_for(entries), runs + 1)
    _list_runs(plan, keys, entries, counts, distinct, ptr)
    return distinct, ptr
