"""Sorting a few coordinates and finding their repeats in one launch, where five would cost more than the work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._kernels.arrays import empty
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Scratch, Words
from sparsum._kernels.cpu.structure.sort import WIDEST_DIGIT, Spare, sort_few


@Kernel
def _coalesce_few(
    task: Task,
    coords: Pointer,
    entries: int,
    shape: Pointer,
    rank: int,
    room: Pointer,
    out: Pointer,
    order: Pointer,
    runs: Pointer,
) -> int:
    """Returns twice the number of runs, plus whether the entries needed sorting."""
    keys, counts = room, advance(room, 2 * entries)
    for i in range(entries):
        key = 0
        for dim in range(rank):
            key = key * shape[dim] + coords[dim * entries + i]
        keys[i] = key
    falls, count = sort_few(keys, entries, order, Spare(advance(room, entries), runs, 0, counts)), 0
    for i in range(entries):
        runs[count] = i
        count += (i == 0) | (keys[i] != keys[max(i - 1, 0)])
    runs[count] = entries
    for dim in range(rank):
        for run in range(count):
            out[dim * count + run] = coords[dim * entries + order[runs[run]]]
    return 2 * count + falls


def coalesce_few(
    coords: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rank, entries = coords.shape
    out, order, runs = empty(dtype, rank, entries), empty(torch.int32, entries), empty(torch.int32, entries + 1)
    room = Scratch().empty(torch.int64, 2 * entries + (1 << WIDEST_DIGIT))
    count, falls = divmod(_coalesce_few(SERIAL, flat(coords), entries, Words(shape), rank, room, out, order, runs), 2)
    if count == entries:
        return out, order if falls else None, None
    out = out.resize_(rank, count)
    # A pattern keeps these coordinates, so it must not keep much memory behind them.
    return out if 2 * count > entries else out.clone(), order if falls else None, runs.resize_(count + 1)
