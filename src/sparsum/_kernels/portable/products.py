"""Products, formed a slab of multiplications at a time so that memory stays bounded."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator, gather, segment_reduce, signed
from sparsum._kernels.portable.structure import compress_rows, expand_rows, find_keys, row_keys

# Multiplications in one slab: enough to hide Python's overhead, and some tens of MB of temporaries.
SLAB = 1 << 20


def entry_slabs(entries: int, width: int) -> Iterator[slice]:
    step = max(1, SLAB // max(1, width))
    return (slice(start, min(start + step, entries)) for start in range(0, entries, step))


def _work_slabs(work: Tensor) -> Iterator[slice]:
    """Runs of items that hold about a slab of work each, given the work before each item and the total."""
    marks = torch.arange(0, int(work[-1]), SLAB, device=work.device)
    starts = (torch.searchsorted(work, marks, right=True) - 1).unique().tolist()
    return map(slice, starts, [*starts[1:], len(work) - 1])


def _pointers(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def lay_out_runs(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lay ranges end to end: pointers to them, and each element's range and value."""
    bounds = _pointers(lengths)
    total = int(bounds[-1])
    arrays.require_memory(total * 16, starts.device, f"a result with {total:,} entries")
    owner = expand_rows(bounds, total)
    return bounds, owner, torch.arange(total, device=starts.device) + (starts - bounds[:-1])[owner]


def _runs(ptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return lay_out_runs(ptr[rows], ptr[rows + 1] - ptr[rows])


def _times(a: Tensor, b: Tensor) -> Tensor:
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
        sums = segment_reduce(terms(slab), _pointers(counts), "sum")
        if carry is not None and present[0] == carried_row:
            sums[0] += carry
        carried_row, carry = int(present[-1]), sums[-1]
        signed(out)[present] = signed(sums.to(dtype))
    return out


def row_notes(ptr: Tensor, idx: Tensor) -> object:
    """Notes on the rows that speed up the same back end's `spmm` of a vector with no `order`, or None."""
    return None


def spmm(ptr: Tensor, idx: Tensor, values: Tensor, order: Tensor | None, dense: Tensor, notes: object = None) -> Tensor:
    """A @ dense, for a vector or a matrix of any strides. With an `order`, entry e has the value values[order[e]]."""
    values = values if order is None else gather(values, order)
    matrix = dense[:, None] if dense.dim() == 1 else dense

    def terms(slab: slice) -> Tensor:
        return _times(values[slab, None], gather(matrix, idx[slab]))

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
        out[slab] = _times(gather(left, rows[slab]), gather(right, idx[slab])).sum(1)
    return out


def spgemm(
    a_ptr: Tensor, a_idx: Tensor, a_values: Tensor, b_ptr: Tensor, b_idx: Tensor, b_values: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """ptr, idx and values of A @ B, with sorted columns. Zeros that arise by cancellation stay stored."""
    a_rows = expand_rows(a_ptr, len(a_idx)).long()
    keys, values, entries = [a_rows[:0]], [a_values[:0]], 0
    for rows in _work_slabs(_pointers(b_ptr.diff()[a_idx])[a_ptr]):
        slab = slice(int(a_ptr[rows.start]), int(a_ptr[rows.stop]))
        _, in_a, in_b = _runs(b_ptr, a_idx[slab])
        ordered, order = (a_rows[slab][in_a] * columns + b_idx[in_b]).sort(stable=True)
        distinct, counts = ordered.unique_consecutive(return_counts=True)
        entries += len(distinct)
        arrays.require_memory(entries * 2 * (8 + a_values.itemsize), a_values.device, "the start of the product")
        products = _times(gather(a_values[slab], in_a[order]), gather(b_values, in_b[order]))
        keys.append(distinct)
        values.append(segment_reduce(products, _pointers(counts), "sum").to(a_values.dtype))
    every_key = torch.cat(keys)
    dtype = arrays.index_dtype_for(entries, len(a_ptr), columns)
    ptr = compress_rows(every_key // columns, len(a_ptr) - 1, dtype)
    return ptr, (every_key % columns).to(dtype), torch.cat(values)


def spgemm_values(
    ptr: Tensor,
    idx: Tensor,
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
) -> Tensor:
    """The values that `spgemm` gives, bit for bit, when its ptr and idx are already known."""
    return spgemm(a_ptr, a_idx, a_values, b_ptr, b_idx, b_values, columns)[2]


def masked_spgemm(
    ptr: Tensor,
    idx: Tensor,
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
) -> Tensor:
    """A[i] . B[j] at each entry (i, j) of a mask: A @ B.T there. A and B both have `columns` columns.

    Each dot product walks the shorter of its two rows, so a hub costs no more than its neighbours do.
    """
    out = arrays.zeros(accumulator(a_values), len(idx), device=idx.device)
    a, b = (a_ptr, a_idx, a_values, expand_rows(ptr, len(idx))), (b_ptr, b_idx, b_values, idx)
    a_is_shorter = a_ptr.diff()[a[3]] <= b_ptr.diff()[b[3]]
    for chosen, short, long in ((a_is_shorter, a, b), (~a_is_shorter, b, a)):
        (short_ptr, short_idx, short_values, short_rows), (long_ptr, long_idx, long_values, long_rows) = short, long
        long_keys, entries = row_keys(long_ptr, long_idx, columns), chosen.nonzero()[:, 0]
        for slab in _work_slabs(_pointers(short_ptr.diff()[short_rows[entries]])):
            some = entries[slab]
            bounds, owner, in_short = _runs(short_ptr, short_rows[some])
            in_long = find_keys(long_keys, long_rows[some].long()[owner] * columns + short_idx[in_short])
            products = _times(gather(short_values, in_short), gather(long_values, in_long, 0))
            out[some] = segment_reduce(products.masked_fill_(in_long < 0, 0), bounds, "sum")
    return out.to(a_values.dtype)
