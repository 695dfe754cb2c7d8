"""Random bits and coins, by SplitMix64."""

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


@inline
def _bits_at(place: int, seed: int, step: int) -> int:
    return _mixed(_mixed(_mixed((place + 1) * step + seed, 30) * FIRST_FACTOR, 27) * SECOND_FACTOR, 31)


@Kernel
def _random_bits(task: Task, seed: int, step: int, places: Pointer, count: int, out: Pointer) -> int:
    start, stop = share(task, count)
    for i in range(start, stop):
        out[i] = _bits_at(places[i], seed, step)
    return 0


def random_bits(seed: int, places: Tensor) -> Tensor:
    count = places.shape[0]
    _random_bits(split(count), seed, STEP, places, count, out := empty(torch.int64, count))
    return out


@Kernel
def _throw_coins(task: Task, seed: int, step: int, count: int, threshold: int, out: Pointer) -> int:
    start, stop = share(task, count)
    for i in range(start, stop):
        out[i] = _bits_at(i, seed, step) & (1 << COIN_BITS) - 1 >= threshold
    return 0


def throw_coins(seed: int, count: int, threshold: int) -> Tensor:
    _throw_coins(split(count), seed, STEP, count, threshold, out := empty(torch.float32, count))
    return out
