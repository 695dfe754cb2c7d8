"""Summing many short runs, as assembly does, with no branch on where a run ends."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, split
from sparsum._kernels.cpu.runtime.memory import allocator
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows
from sparsum._kernels.portable.segments import accumulator

# Runs are summed this many at a time, so that one byte says which of them a term belongs to.
BLOCK_RUNS = 256


@Kernel
def _sum_blocks(task: Task, blocks: Csr, runs: int, room: Pointer, out: Pointer) -> int:
    first, last = whole_rows(task, blocks.ptr, blocks.rows)
    sums = advance(room, task.worker * BLOCK_RUNS)
    for block in range(first, last):
        for run in range(BLOCK_RUNS):
            sums[run] = 0
        for term in range(blocks.ptr[block], blocks.ptr[block + 1]):
            sums[blocks.idx[term]] += blocks.values[blocks.order[term]]
        target = advance(out, block * BLOCK_RUNS)
        for run in range(min(BLOCK_RUNS, runs - block * BLOCK_RUNS)):
            target[run] = sums[run]
    return 0


def bind_sum_runs(values: Tensor, order: Tensor, ptr: Tensor) -> Callable[[Tensor], Tensor]:
    """`sum_runs` of vectors like `values`, whose dtype is native, with the same bits."""
    terms, runs, wide, slot = len(values), len(ptr) - 1, accumulator(values), Slot(values.dtype)
    starts, plan = torch.cat([ptr[:-1:BLOCK_RUNS], ptr[-1:]]), split(terms + runs)
    places = (PORTABLE.expand_rows(ptr, terms) % BLOCK_RUNS).to(torch.uint8)
    launch = _sum_blocks.bind(plan, Csr(len(starts) - 1, starts, places, slot, order), runs, Slot(wide), slot)
    allocate = allocator(values.dtype, runs)

    def run(values: Tensor) -> Tensor:
        values, room, out = flat(values), Scratch().empty(wide, plan.workers * BLOCK_RUNS), allocate()
        launch(values.data_ptr(), room.address, out.data_ptr())
        return out

    return run
