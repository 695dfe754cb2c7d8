"""Dots and updates of a few real columns, each with its own factor. Torch's broadcasting is slow on such short rows.

A contiguous [n, k] array is read as longer rows, of whole repeats of k, so that the inner loops fill the vector units.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split

# In this many rows, the factors and the sums stay in the nearest cache for up to 32 columns.
ROWS_IN_A_TILE = 32


@Kernel
def _dots(task: Task, size: int, tiles: int, tile: int, x: Pointer, y: Pointer, sums: Pointer) -> int:
    (first, last), own = share(task, tiles), advance(sums, task.chunk * tile)
    for at in range(first, last):
        left, right = advance(x, at * tile), advance(y, at * tile)
        for j in range(min(tile, size - at * tile)):
            own[j] += left[j] * right[j]
    return 0


@Kernel
def _update(task: Task, size: int, tiles: int, tile: int, y: Pointer, x: Pointer, factors: Pointer) -> int:
    first, last = share(task, tiles)
    for at in range(first, last):
        out, other = advance(y, at * tile), advance(x, at * tile)
        for j in range(min(tile, size - at * tile)):
            out[j] = factors[j] * out[j] + factors[tile + j] * other[j]
    return 0


def _tiling(x: Tensor) -> tuple[int, int, int]:
    return x.numel(), -(-len(x) // ROWS_IN_A_TILE), ROWS_IN_A_TILE * x.shape[1]


def dots(x: Tensor, y: Tensor) -> Tensor:
    """Summed in double precision."""
    plan = split(x.numel())
    sums = x.new_zeros(plan.chunks * ROWS_IN_A_TILE, x.shape[1], dtype=torch.float64)
    _dots(plan, *_tiling(x), x, y, sums)
    return sums.sum(0)


def update(y: Tensor, of_y: NDArray[np.float64] | float, x: Tensor, of_x: NDArray[np.float64] | float) -> None:
    """y = of_y * y + of_x * x."""
    factors = np.empty((2, ROWS_IN_A_TILE, y.shape[1]))
    factors[0], factors[1] = of_y, of_x
    _update(split(y.numel()), *_tiling(y), y, x, torch.from_numpy(factors).to(y.dtype))
