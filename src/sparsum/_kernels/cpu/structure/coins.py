"""Coins for dropout, by SplitMix64."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.portable.coins import COIN_BITS, FIRST_FACTOR, SECOND_FACTOR, STEP


@inline
def _mixed(state: int, shift: int) -> int:
    return state ^ (state >> shift) & (1 << 64 - shift) - 1


@Kernel
def _throw_coins(task: Task, seed: int, step: int, count: int, threshold: int, out: Pointer) -> int:
    start, stop = share(task, count)
    for i in range(start, stop):
        state = _mixed(_mixed(_mixed((i + 1) * step + seed, 30) * FIRST_FACTOR, 27) * SECOND_FACTOR, 31)
        out[i] = state & (1 << COIN_BITS) - 1 >= threshold
    return 0


def throw_coins(seed: int, count: int, threshold: int) -> Tensor:
    _throw_coins(split(count), seed, STEP, count, threshold, out := empty(torch.float32, count))
    return out
