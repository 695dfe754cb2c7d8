"""What is worked out once on a pattern, in a byte a row, to speed up its products with vectors."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import zeros
from sparsum._kernels.cpu.products.repeats import find_shifts
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, quotient
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Width
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.structure.rows import PIECE

# Entries of a long row, or rows of a stencil, that are multiplied at once: one AVX2 register of float32.
BLOCK_ROWS = 8
# The most whole blocks that a byte can count.
LONGEST_RUN = 120
# A stencil's values are read in tiles that reach this many entries before a short row.
TILE_DEPTH = 4
# Up to this length, a kernel compiled for a stencil's row length beats tiles. Its shuffles grow as the square.
DEEPEST_FIXED = 9
# What a byte can number. A window's entries then stay in cache while its rows are taken out of order.
WINDOW = 256
# With rows longer than this on average, a mispredicted branch a row costs less than reading them out of order.
LONGEST_TO_SORT = 16
# A branch predictor learns the lengths of fewer rows than this by heart.
FEWEST_TO_SORT = 1 << 14
# Longer rows are too few in a window to have neighbours of their own length.
LENGTH_CLASSES = 128


class SpmvAnalysis(NamedTuple):
    # Where most rows repeat the row above: how many there are from each to the end of its run. The count is
    # positive in a stencil, and negative where the columns stay the same.
    runs: Tensor | None
    # The length of a stencil's usual row, if it is short.
    depth: Width | None
    # Otherwise, each window's rows by length. In that order the branches of a row's loop are predictable.
    by_length: Tensor | None


NOTHING_FOUND = SpmvAnalysis(None, None, None)


@Kernel
def _mark_runs(task: Task, ptr: Pointer, rows: int, shifts: Pointer, runs: Pointer, by_depth: Pointer) -> int:
    """Returns the entries in runs. `by_depth` counts the stencils' short rows by their length."""
    covered, count, shift = 0, 0, -1
    for row in range(rows - 1, -1, -1):
        length, below = ptr[row + 1] - ptr[row], shifts[row + 1] if row + 1 < rows else -1
        count, shift = 1 if below < 0 else count + 1 if below == shift else 2, below
        if shift == 1 and count >= BLOCK_ROWS and length <= PIECE and ptr[row] >= TILE_DEPTH:
            runs[row] = min(count, LONGEST_RUN)
            covered += length * (BLOCK_ROWS if count == BLOCK_ROWS else 1)
            by_depth[length if length <= DEEPEST_FIXED else 0] += 1
        elif shift == 0 and BLOCK_ROWS <= length <= PIECE:
            runs[row] = -min(count, LONGEST_RUN)
            covered += length * (2 if count == 2 else 1)
        else:
            runs[row] = 0
    return covered


@inline
def _length_class(ptr: Pointer, row: int) -> int:
    length = ptr[row + 1] - ptr[row]
    return min(length, LENGTH_CLASSES - 2) + (length >= PIECE)  # type: ignore[no-any-return]


@Kernel
def _sort_windows(task: Task, ptr: Pointer, rows: int, counts: Pointer, by_length: Pointer) -> int:
    """A counting sort. Long rows count alike, but those that must be cut come last."""
    for window in range(quotient(rows, WINDOW)):
        own, order = advance(ptr, window * WINDOW), advance(by_length, window * WINDOW)
        for length in range(LENGTH_CLASSES + 1):
            counts[length] = 0
        for row in range(WINDOW):
            counts[_length_class(own, row) + 1] += 1
        for length in range(LENGTH_CLASSES):
            counts[length + 1] += counts[length]
        for row in range(WINDOW):
            length = _length_class(own, row)
            order[counts[length]] = row
            counts[length] += 1
    return 0


@inline
def is_sorted_window(ptr: Pointer, rows: int, row: int, by_length: Pointer) -> bool:
    """Whether the window that starts at `row` is whole, and has no row that must be cut."""
    if row + WINDOW > rows:
        return False
    longest = row + by_length[row + WINDOW - 1]
    return ptr[longest + 1] - ptr[longest] < PIECE  # type: ignore[no-any-return]


def analyse_for_spmv(ptr: Tensor, idx: Tensor, is_in_order: bool) -> SpmvAnalysis:
    """Runs are of use only where the values lie in the rows' own order."""
    rows, entries, room = ptr.numel() - 1, idx.numel(), Scratch()
    runs, by_depth = empty(torch.int8, rows), zeros(torch.int64, DEEPEST_FIXED + 1)
    if is_in_order and 2 * _mark_runs(SERIAL, ptr, rows, find_shifts(ptr, idx, room), runs, by_depth) > entries:
        count, depth = max((count, depth) for depth, count in enumerate(by_depth.tolist()) if depth)
        return SpmvAnalysis(runs, Width(depth) if 2 * count * depth > entries else None, None)
    if entries > LONGEST_TO_SORT * rows or rows < FEWEST_TO_SORT:
        return NOTHING_FOUND
    _sort_windows(SERIAL, ptr, rows, room.empty(torch.int64, LENGTH_CLASSES + 1), by_length := empty(torch.uint8, rows))
    return SpmvAnalysis(None, None, by_length)
