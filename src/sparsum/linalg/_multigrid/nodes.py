"""Finds which unknowns belong to one node, as the components of a displacement do."""

import torch
from torch import Tensor

from sparsum._pattern import Pattern

# A shell has three displacements and three rotations at a node.
LARGEST_NODE = 6
# A wrong node size leaves at most half of a translation in the span. Rows cleared at supports take a little off 1.
SPANNED = 0.75


def _sizes(rows: int, most: int) -> list[int]:
    return [size for size in range(min(most, LARGEST_NODE), 1, -1) if rows % size == 0 and rows > size]


def size_from_pattern(pattern: Pattern) -> int:
    """The most consecutive rows that always have one length, and the same first and last columns."""
    ptr, idx = pattern.arrays

    def is_alike(size: int, rows: int) -> bool:
        starts, stops = ptr[:rows], ptr[1 : rows + 1]
        marks = (stops - starts, idx[starts.clamp(max=len(idx) - 1)], idx[stops - 1])
        return all(bool((mark.view(-1, size) == mark[::size, None]).all()) for mark in marks)

    # The first node alone rules out most sizes.
    sizes = _sizes(pattern.shape[0], LARGEST_NODE) if len(idx) else []
    return next((size for size in sizes if is_alike(size, size) and is_alike(size, pattern.shape[0])), 1)


def size_from_modes(modes: Tensor) -> int:
    """The largest node whose translations lie in the span of the modes. It holds where zeros were not stored, too."""
    rows, count = modes.shape
    if not (sizes := _sizes(rows, count)):
        return 1
    inverse_gram = torch.linalg.pinv(modes.T @ modes, hermitian=True)
    for size in sizes:
        overlaps = modes.reshape(-1, size, count).sum(0)
        if ((overlaps @ inverse_gram * overlaps).sum(1) > SPANNED * rows / size).all():
            return size
    return 1


def translations(rows: int, size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64, device="cpu").repeat(rows // size, 1)
