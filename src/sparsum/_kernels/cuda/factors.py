"""Dense arrays read at a list of entries: how they are laid over a program's threads, and their product.

A kernel takes its factors as five tuples: arrays, indices, and strides along rows, heads and columns. (Triton loses
the constants in nested tuples.) An index of None means the entry's own number, and a stride of None that one element
stands for the whole dimension. Any strides are read in place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsum._torch import is_zero_tensor

# An index, an array, and its strides along rows, heads and columns.
Factor = tuple[Tensor | None, Tensor, int, int, int]

# The dtypes that have kernels, and what their sums are held in.
ACCUMULATORS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
# The most that a thread loads at once. Triton also knows only whether an address is a multiple of this.
VECTOR_BYTES = 16
# Columns that a thread takes of a column-major array: each index serves that many loads, and registers still suffice.
MOST_HELD = 4


class Strip(NamedTuple):
    """The columns that a program covers at once.

    Neighbouring threads should read neighbouring addresses. In a row-major array, several `threads` share one row
    and take a `vector` each. In a column-major array they take neighbouring entries, and each has all the columns.
    """

    columns: int
    threads: int
    vector: int


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def is_stored(array: Tensor) -> bool:
    """Whether its memory holds its values."""
    return not (array.is_neg() or is_zero_tensor(array))


def stored(array: Tensor) -> Tensor:
    return array if is_stored(array) else array.clone()


def factor(index: Tensor | None, array: Tensor, axes: str) -> Factor:
    """`axes` names the array's dimensions: rows, and perhaps heads and columns."""
    strides, shape = array.stride(), array.shape
    head = strides[1] if "h" in axes and shape[1] > 1 else 0
    column = strides[-1] if "c" in axes and shape[-1] > 1 else 0
    return index, array, strides[0], head, column


def lay_out(factors: Sequence[Factor], width: int, most_threads: int) -> tuple[Strip, tuple[Any, ...]]:
    """The strip that suits these factors, and their indices and strides as a kernel takes them."""
    itemsize = factors[0][1].itemsize
    # The lowest bit that is set in any of these is the longest vector that divides them all.
    multiples, is_row_major = width | VECTOR_BYTES // itemsize, True
    for _, array, row, head, column in factors:
        if column:
            multiples |= row | head | bool(array.data_ptr() % VECTOR_BYTES)
            is_row_major &= column == 1
    vector = multiples & -multiples if is_row_major else 1
    columns = min(power_of_two_from(width), most_threads * vector if is_row_major else MOST_HELD)
    strip = Strip(columns, columns // vector if is_row_major else 1, vector)
    # Strides are counted in vectors, which shows the compiler that every vector is aligned.
    described = [
        (index, row // vector, head // vector or None, column) if column else (index, row, head or None, None)
        for index, _, row, head, column in factors
    ]
    return strip, tuple(zip(*described, strict=True))


@triton.jit
def product(
    sources: tl.tuple,
    indices: tl.tuple,
    row_strides: tl.tuple,
    head_strides: tl.tuple,
    column_strides: tl.tuple,
    entry: tl.tensor,
    is_entry: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    VECTOR: tl.constexpr,
    TIMES: tl.constexpr,
) -> tl.tensor:
    """The factors' product in the accumulator's type, and 0 where there is no entry. Offsets are all int64."""
    for slot in tl.static_range(len(sources)):
        row = entry
        if indices[slot] is not None:
            row = tl.load(indices[slot] + entry, is_entry, 0).to(tl.int64)
        offset = row * row_strides[slot]
        if head_strides[slot] is not None:
            offset += head * head_strides[slot]
        if column_strides[slot] is None:
            term = tl.load(sources[slot] + offset, is_entry, 0.0)
        else:
            term = tl.load(sources[slot] + (offset * VECTOR + column * column_strides[slot]), is_entry & is_column, 0.0)
        if term.dtype != tl.float64:
            term = term.to(tl.float32)
        if slot == 0:
            result = term
        elif TIMES == "add":
            result = result + term
        elif TIMES == "minimum":
            result = tl.where((term < result) | (term != term), term, result)
        else:
            result = result * term
    return result
