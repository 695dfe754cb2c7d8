"""Coins for dropout, by SplitMix64: each is a hash of the seed and its own place, so any back end throws the same."""

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU

# As int64, whose arithmetic wraps to the same bits.
STEP, FIRST_FACTOR, SECOND_FACTOR = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
COIN_BITS = 32


def _mixed(state: Tensor, shift: int) -> Tensor:
    return state ^ (state >> shift) & (1 << 64 - shift) - 1


def throw_coins(seed: int, count: int, threshold: int) -> Tensor:
    """On the CPU, float32 ones where a uniform number of COIN_BITS reaches the threshold, and zeros elsewhere."""
    state = torch.arange(1, count + 1, device=CPU) * STEP + seed
    state = _mixed(_mixed(_mixed(state, 30) * FIRST_FACTOR, 27) * SECOND_FACTOR, 31)
    return (state & (1 << COIN_BITS) - 1 >= threshold).float()
