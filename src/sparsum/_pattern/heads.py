"""Patterns that give each entry of another a dense block, as attention's heads do."""

import copy
import math
import weakref

import torch

from sparsum._kernels import PORTABLE, arrays
from sparsum._pattern.arrange import check_element_count
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import Pattern, Shape


def with_heads(pattern: Pattern, block: Shape) -> Pattern:
    """Of a COO or CSR pattern. Entry e of it becomes a run of entries from e times the block's size."""

    def build() -> Pattern:
        shape, copies, device = (*pattern.shape, *block), math.prod(block), pattern.device
        check_element_count(shape)
        dtype = arrays.index_dtype_for(pattern.nnz * copies, *shape)
        coords = arrays.empty(dtype, len(shape), pattern.nnz, copies, device=device)
        coords[: len(pattern.shape)] = pattern.coords()[:, :, None]
        coords[len(pattern.shape) :] = PORTABLE.unravel(torch.arange(copies, device=device), block, dtype)[:, None]
        result = Pattern("coo", shape, coords.flatten(1))
        if len(pattern.shape) == 2 and len(block) == 1:
            # A strong reference to its store would keep the matrix for as long as `derived` keeps this.
            result.store.matrix = Pattern(pattern.format, pattern.shape, *pattern.arrays), weakref.ref(pattern.store)
        return result

    return derived(("flattened", block), [pattern], build)


def matrix_under(pattern: Pattern) -> Pattern | None:
    """The matrix to whose entries `with_heads` gave one more dimension. Its cache serves all heads."""
    if pattern.store.matrix is None:
        return None
    twin, original = pattern.store.matrix
    matrix: Pattern = copy.copy(twin)
    matrix.store = original() or twin.store
    return matrix
