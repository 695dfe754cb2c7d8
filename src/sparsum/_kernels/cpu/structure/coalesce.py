"""Sorting a few coordinates and finding their repeats in one launch, where five would cost more than the work."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.backend import Order
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import cut_down, empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span, Words
from sparsum._kernels.cpu.structure.segments import sum_of_run
from sparsum._kernels.cpu.structure.sort import WIDEST_DIGIT, Spare, sort_few


class Coords(NamedTuple):
    """Rank x entries."""

    data: Pointer
    entries: int
    shape: Pointer
    rank: int


@inline
def _sorted_runs(given: Coords, room: Pointer, out: Pointer, order: Pointer, runs: Pointer) -> int:
    """Returns twice the number of runs, plus whether the entries needed sorting. -1 if an index is out of range."""
    keys, entries, outside = room, given.entries, 0
    for i in range(entries):
        keys[i] = 0
    for dim in range(given.rank):
        size, row = given.shape[dim], advance(given.data, dim * entries)
        for i in range(entries):
            keys[i], outside = keys[i] * size + row[i], outside | (row[i] < 0) | (row[i] >= size)
    if outside:
        return -1
    spare = Spare(advance(room, entries), runs, 0, advance(room, 2 * entries))
    falls, count, last = sort_few(keys, entries, order, spare), 0, -1
    for i in range(entries):
        runs[count] = i
        count, last = count + (keys[i] != last), keys[i]
    runs[count] = entries
    for dim in range(given.rank):
        source, target = advance(given.data, dim * entries), advance(out, dim * count)
        for run in range(count):
            target[run] = source[order[runs[run]]]
    return 2 * count + falls


@Kernel
def _coalesce_few(task: Task, given: Coords, room: Pointer, out: Pointer, order: Pointer, runs: Pointer) -> int:
    return _sorted_runs(given, room, out, order, runs)


@Kernel
def _assemble_few(
    task: Task, given: Coords, values: Pointer, room: Pointer, lists: Pointer, out: Pointer, sums: Pointer
) -> int:
    order, runs = lists, advance(lists, given.entries)
    count = _sorted_runs(given, room, out, order, runs) >> 1
    for run in range(count):
        if count == given.entries:
            sums[run] = values[order[run]]
        else:
            sums[run] = sum_of_run(runs, values, order, run)
    return count


def _room(room: Scratch, entries: int) -> Span:
    return room.empty(torch.int64, 2 * entries + (1 << WIDEST_DIGIT))


def coalesce_few(coords: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Order, Order]:
    rank, entries = coords.shape
    out, order, runs = empty(dtype, rank, entries), empty(torch.int32, entries), empty(torch.int32, entries + 1)
    given = Coords(flat(coords), entries, Words(shape), rank)
    count, falls = divmod(_coalesce_few(SERIAL, given, _room(Scratch(), entries), out, order, runs), 2)
    if count == entries:
        return out, order if falls else None, None
    return cut_down(out, rank, count), order if falls else None, runs.resize_(count + 1)


def assemble_few(
    coords: Tensor, values: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    (rank, entries), room = coords.shape, Scratch()
    out, sums, lists = (
        empty(dtype, rank, entries),
        empty(values.dtype, entries),
        room.empty(torch.int32, 2 * entries + 1),
    )
    given = Coords(flat(coords), entries, Words(shape), rank)
    count = _assemble_few(SERIAL, given, flat(values), _room(room, entries), lists, out, sums)
    if count < 0:
        return None
    return (out, sums) if count == entries else (cut_down(out, rank, count), cut_down(sums, count))
