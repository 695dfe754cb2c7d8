"""Finds which unknowns belong to one node, as the components of a displacement do."""

import torch
from torch import Tensor

from sparsum._pattern import Pattern
from sparsum.linalg._multigrid.unknowns import Unknowns

# A shell has three displacements and three rotations at a node.
LARGEST_NODE = 6
# A wrong node size leaves at most half of a translation in the span. Rows cleared at supports take a little off 1.
SPANNED = 0.75


def _sizes(rows: int, most: int) -> list[int]:
    return [size for size in range(min(most, LARGEST_NODE), 1, -1) if rows % size == 0 and rows > size]


def size_from_pattern(pattern: Pattern, unknowns: Unknowns) -> int:
    """The most consecutive rows that always have one length, and the same first and last columns."""
    ptr, idx = pattern.arrays

    def is_alike(size: int, most: int) -> bool:
        # A node that is cut between two ranks is left out.
        first = -unknowns.start % size
        rows = max(0, min(most, pattern.shape[0] - first)) // size * size if len(idx) else 0
        starts, stops = ptr[first : first + rows], ptr[first + 1 : first + rows + 1]
        marks = (stops - starts, idx[starts.clamp(max=len(idx) - 1)], idx[stops - 1])
        differs = any(bool((mark.view(-1, size) != mark[::size, None]).any()) for mark in marks)
        return not unknowns.greatest(differs) and unknowns.total(rows) > 0

    # The first node alone rules out most sizes.
    sizes = _sizes(unknowns.extent, LARGEST_NODE)
    return next((size for size in sizes if is_alike(size, size) and is_alike(size, pattern.shape[0])), 1)


def size_from_modes(modes: Tensor, unknowns: Unknowns) -> int:
    """The largest node whose translations lie in the span of the modes. It holds where zeros were not stored, too."""
    rows, count = unknowns.extent, modes.shape[1]
    if not (sizes := _sizes(rows, count)):
        return 1
    inverse_gram = torch.linalg.pinv(unknowns.over_ranks(modes.T @ modes), hermitian=True)
    for size in sizes:
        components = (modes[(component - unknowns.start) % size :: size] for component in range(size))
        overlaps = unknowns.over_ranks(torch.stack([part.sum(0) for part in components]))
        if ((overlaps @ inverse_gram * overlaps).sum(1) > SPANNED * rows / size).all():
            return size
    return 1


def translations(rows: int, size: int, start: int) -> Tensor:
    """Their rows from `start` on."""
    return torch.eye(size, dtype=torch.float64, device="cpu").roll(-start, 0).repeat(-(-rows // size), 1)[:rows]
