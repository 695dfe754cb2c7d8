"""Finding single positions, at a cost in proportion to their number and not to the entries."""

import bisect

from sparsum._kernels.arrays import elements
from sparsum._pattern.pattern import Pattern, Shape, is_mostly_empty


def find_entry(pattern: Pattern, position: tuple[int, ...]) -> int | None:
    """The entry at a position that is in range, by bisection."""
    if pattern.format == "coo":
        coords, low, high = elements(pattern.arrays[0]), 0, pattern.nnz
        for dim, index in enumerate(position):
            row = dim * pattern.nnz
            low = bisect.bisect_left(coords, index, row + low, row + high) - row
            high = bisect.bisect_right(coords, index, row + low, row + high) - row
        return low if low < high else None
    (ptr, idx), (line, index) = map(elements, pattern.arrays), position[:: -1 if pattern.format == "csc" else 1]
    entry = bisect.bisect_left(idx, index, int(ptr[line]), stop := int(ptr[line + 1]))
    return entry if entry < stop and idx[entry] == index else None


def has_lines(pattern: Pattern) -> bool:
    """Whether it is a matrix that has pointers to its major lines, or can afford them."""
    if pattern.format != "coo":
        return True
    return len(pattern.shape) == 2 and not is_mostly_empty(pattern.shape[0], pattern.nnz)


def diagonal_length(shape: Shape, offset: int) -> int:
    """Negative where the diagonal lies outside the matrix."""
    return min(shape[0] + min(offset, 0), shape[1] - max(offset, 0))
