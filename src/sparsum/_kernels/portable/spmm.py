"""Products with dense arrays, a slab of multiplications at a time so that memory stays bounded."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator, gather, segment_reduce, signed
from sparsum._kernels.portable.structure import expand_rows, pointers

# Multiplications in one slab: enough to hide Python's overhead, and some tens of MB of temporaries.
SLAB = 1 << 20


def entry_slabs(entries: int, width: int) -> Iterator[slice]:
    step = max(1, SLAB // max(1, width))
    return (slice(start, min(start + step, entries)) for start in range(0, entries, step))


def times(a: Tensor, b: Tensor) -> Tensor:
    wide = accumulator(a)
    return a.to(wide) * b.to(wide)


def sum_into_rows(
    ptr: Tensor, entries: int, shape: tuple[int, ...], dtype: torch.dtype, terms: Callable[[slice], Tensor]
) -> Tensor:
    """Each row's sum of arrays of `shape`, which `terms` gives for a slab of entries."""
    out = arrays.zeros(dtype, len(ptr) - 1, *shape, device=ptr.device)
    rows = expand_rows(ptr, entries)
    carried_row, carry = -1, None
    for slab in entry_slabs(entries, math.prod(shape)):
        present, counts = rows[slab].unique_consecutive(return_counts=True)
        sums = segment_reduce(terms(slab), pointers(counts), "sum")
        if carry is not None and present[0] == carried_row:
            sums[0] += carry
        carried_row, carry = int(present[-1]), sums[-1]
        signed(out)[present] = signed(sums.to(dtype))
    return out


def spmm(ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor) -> Tensor:
    """A @ dense, for a vector or a matrix of any strides. With an `order`, entry e has the value values[order[e]]."""
    values = values if order is None else gather(values, order)
    matrix = dense[:, None] if dense.dim() == 1 else dense

    def terms(slab: slice) -> Tensor:
        return times(values[slab, None], gather(matrix, idx[slab]))

    out = sum_into_rows(ptr, len(idx), matrix.shape[1:], values.dtype, terms)
    return out if dense.dim() == 2 else out.squeeze_(1)


def spmm_argmax(ptr: Tensor, idx: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """For each row i and column c, the first entry e = (i, j) with the largest values[e] * dense[j, c], or -1.

    Values are floats, and NaN is the largest.
    """
    out = arrays.empty(torch.int64, len(ptr) - 1, dense.shape[1], device=dense.device)
    rows, entry = expand_rows(ptr, len(idx)), torch.arange(len(idx), device=idx.device)[:, None]
    for columns in entry_slabs(dense.shape[1], len(idx)):
        products = values[:, None] * gather(dense[:, columns], idx)
        is_best = (products == gather(segment_reduce(products, ptr, "amax"), rows)) | products.isnan()
        out[:, columns] = segment_reduce(torch.where(is_best, entry, len(idx)), ptr, "amin")
    return out.masked_fill_((ptr.diff() == 0)[:, None], -1)


def sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """left[i] . right[j] at each entry (i, j), for two matrices of one width and any strides."""
    out = arrays.empty(left.dtype, len(idx), device=left.device)
    rows = expand_rows(ptr, len(idx))
    for slab in entry_slabs(len(idx), left.shape[1]):
        out[slab] = times(gather(left, rows[slab]), gather(right, idx[slab])).sum(1)
    return out
