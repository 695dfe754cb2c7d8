"""Products with dense arrays, a slab of multiplications at a time so that memory stays bounded."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator, gather, segment_reduce, signed
from sparsum._kernels.portable.structure import expand_rows, pointers
from sparsum._kernels.semirings import LOG, Semiring, for_dtype

# Multiplications in one slab: enough to hide Python's overhead, and some tens of MB of temporaries.
SLAB = 1 << 20


def entry_slabs(entries: int, width: int) -> Iterator[slice]:
    step = max(1, SLAB // max(1, width))
    return (slice(start, min(start + step, entries)) for start in range(0, entries, step))


def times(a: Tensor, b: Tensor, ring: Semiring | None = None) -> Tensor:
    wide = accumulator(a)
    return ring.multiply(a, b) if ring else a.to(wide) * b.to(wide)


def sum_segments(terms: Tensor, ptr: Tensor, ring: Semiring | None) -> Tensor:
    """No segment is empty."""
    if ring is not LOG:
        return segment_reduce(terms, ptr, ring.plus if ring else "sum")
    shift = segment_reduce(terms, ptr, "amax").nan_to_num(0, 0, 0)
    return segment_reduce((terms - gather(shift, expand_rows(ptr, len(terms)))).exp(), ptr, "sum").log() + shift


def sum_into_rows(
    ptr: Tensor,
    entries: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    terms: Callable[[slice], Tensor],
    ring: Semiring | None = None,
) -> Tensor:
    """Each row's sum of arrays of `shape`, which `terms` gives for a slab of entries."""
    out = arrays.zeros(dtype, len(ptr) - 1, *shape, device=ptr.device)
    rows = expand_rows(ptr, entries)
    carried_row, carry = -1, None
    for slab in entry_slabs(entries, math.prod(shape)):
        present, counts = rows[slab].unique_consecutive(return_counts=True)
        sums = sum_segments(terms(slab), pointers(counts), ring)
        if carry is not None and present[0] == carried_row:
            sums[:1] = sum_segments(torch.stack([carry, sums[0]]), ptr.new_tensor([0, 2]), ring)
        carried_row, carry = int(present[-1]), sums[-1]
        signed(out)[present] = signed(sums.to(dtype))
    return out


def spmm(
    ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, ring: Semiring | None = None
) -> Tensor:
    """A @ dense, for a vector or a matrix of any strides. With an `order`, entry e has the value values[order[e]].

    A semiring takes float32, float64 or bool. Under one, NaN wins, and what an empty row holds is left to the caller.
    """
    values, ring = values if order is None else gather(values, order), for_dtype(ring, values.dtype)
    matrix = dense[:, None] if dense.dim() == 1 else dense

    def terms(slab: slice) -> Tensor:
        return times(values[slab, None], gather(matrix, idx[slab]), ring)

    out = sum_into_rows(ptr, len(idx), matrix.shape[1:], values.dtype, terms, ring)
    return out if dense.dim() == 2 else out.squeeze_(1)


def sddmm(ptr: Tensor, idx: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """left[i] . right[j] at each entry (i, j), for two matrices of one width and any strides."""
    out = arrays.empty(left.dtype, len(idx), device=left.device)
    rows = expand_rows(ptr, len(idx))
    for slab in entry_slabs(len(idx), left.shape[1]):
        out[slab] = times(gather(left, rows[slab]), gather(right, idx[slab])).sum(1)
    return out
