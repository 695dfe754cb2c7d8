"""The graph of a symmetric pattern, as the ordering kernels read it. Every array is int32."""

from typing import NamedTuple

from sparsum._kernels.cpu.runtime.compiler import inline, out_of_line
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, quotient

NONE = -1
HASH_MASK = (1 << 31) - 1


class Graph(NamedTuple):
    """Each edge is stored at both of its ends, and none is a loop. A node weighs the rows that it stands for."""

    nodes: int
    ptr: Pointer
    idx: Pointer
    weight: Pointer


@out_of_line
def fill(array: Pointer, size: int, value: int) -> None:
    for at in range(size):
        array[at] = value


@inline
def scrambled(number: int) -> int:
    """31 bits that look random. Sums of them tell sets apart, where sums of the numbers collide on every grid."""
    number = (number + 1) * 0x2545F4914F6CDD1D
    return ((number ^ (number >> 29)) * 0x5851F42D4C957F2D >> 33) & HASH_MASK


@inline
def below(bits: int, limit: int) -> int:
    """Map 31 random bits into range(limit)."""
    return quotient(bits * limit, 1 << 31)  # type: ignore[no-any-return]
