"""Random bits and coins, by SplitMix64: each is a hash of the seed and its place, the same on any back end."""

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU

# As int64, whose arithmetic wraps to the same bits.
STEP, FIRST_FACTOR, SECOND_FACTOR = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
COIN_BITS = 32


def _mixed(state: Tensor, shift: int) -> Tensor:
    return state ^ (state >> shift) & (1 << 64 - shift) - 1


def random_bits(seed: int, places: Tensor) -> Tensor:
    """A uniform int64 for each of the integers `places`. Distinct places get distinct ones."""
    state = (places.long() + 1) * STEP + seed
    return _mixed(_mixed(_mixed(state, 30) * FIRST_FACTOR, 27) * SECOND_FACTOR, 31)


def throw_coins(seed: int, count: int, threshold: int) -> Tensor:
    """On the CPU, float32 ones where a uniform number of COIN_BITS reaches the threshold, and zeros elsewhere."""
    return (random_bits(seed, torch.arange(count, device=CPU)) & (1 << COIN_BITS) - 1 >= threshold).float()
