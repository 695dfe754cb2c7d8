"""Finding single positions, at a cost in proportion to their number and not to the entries."""

import bisect

from sparsum._kernels.arrays import elements
from sparsum._pattern.pattern import Pattern, Shape, is_mostly_empty


def entries_under(pattern: Pattern, prefix: tuple[int, ...]) -> tuple[int, int]:
    """The run of entries whose first indices, in the format's own order, are these. They are in range."""
    low, high = 0, pattern.nnz
    if pattern.format != "coo":
        ptr = elements(pattern.arrays[0])
        low, high, prefix = int(ptr[prefix[0]]), int(ptr[prefix[0] + 1]), prefix[1:]
    for dim, index in enumerate(prefix):
        coords, row = elements(pattern.arrays[-1]), dim * pattern.nnz
        low = bisect.bisect_left(coords, index, row + low, row + high) - row
        high = bisect.bisect_right(coords, index, row + low, row + high) - row
    return low, high


def has_lines(pattern: Pattern) -> bool:
    """Whether it is a matrix that has pointers to its major lines, or can afford them."""
    if pattern.format != "coo":
        return True
    return len(pattern.shape) == 2 and not is_mostly_empty(pattern.shape[0], pattern.nnz)


def diagonal_length(shape: Shape, offset: int) -> int:
    """Negative where the diagonal lies outside the matrix."""
    return min(shape[0] + min(offset, 0), shape[1] - max(offset, 0))
