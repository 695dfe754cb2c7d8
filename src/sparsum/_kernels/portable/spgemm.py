"""Products of two sparse matrices, a slab of multiplications at a time so that memory stays bounded."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator, gather, segment_reduce
from sparsum._kernels.portable.spmm import SLAB, sum_segments, times
from sparsum._kernels.portable.structure import compress_rows, expand_rows, find_keys, lay_out_runs, pointers, row_keys
from sparsum._kernels.semirings import Semiring, for_dtype


def _work_slabs(work: Tensor) -> Iterator[slice]:
    """Runs of items that hold about a slab of work each, given the work before each item and the total."""
    marks = torch.arange(0, int(work[-1]), SLAB, device=work.device)
    starts = (torch.searchsorted(work, marks, right=True) - 1).unique().tolist()
    return map(slice, starts, [*starts[1:], len(work) - 1])


def _runs(ptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return lay_out_runs(ptr[rows], ptr[rows + 1] - ptr[rows])


def row_slabs(a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor) -> list[slice]:
    """Runs of the rows of A @ B that take about a slab of multiplications each."""
    return list(_work_slabs(pointers(b_ptr.diff()[a_idx])[a_ptr]))


def multiplications(
    a_ptr: Tensor, a_idx: Tensor, b_ptr: Tensor, b_idx: Tensor, columns: int, rows: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """For each in some rows of A @ B: its position's row-major offset, and its entries of A and of B."""
    ptr = a_ptr[rows.start : rows.stop + 1]
    first, stop = int(ptr[0]), int(ptr[-1])
    _, in_a, in_b = _runs(b_ptr, a_idx[first:stop])
    a_rows = expand_rows(ptr - first, stop - first).long() + rows.start
    return a_rows[in_a] * columns + b_idx[in_b], in_a + first, in_b


def spgemm(
    a_ptr: Tensor,
    a_idx: Tensor,
    a_values: Tensor,
    b_ptr: Tensor,
    b_idx: Tensor,
    b_values: Tensor,
    columns: int,
    ring: Semiring | None = None,
    topk: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """ptr, idx and values of A @ B, with sorted columns. Zeros that arise by cancellation stay stored.

    With `topk`, only each row's so many largest: NaN first, and the lower column of two that tie.
    """
    keys, values, entries, ring = [a_ptr[:0].long()], [a_values[:0]], 0, for_dtype(ring, a_values.dtype)
    for rows in row_slabs(a_ptr, a_idx, b_ptr):
        positions, in_a, in_b = multiplications(a_ptr, a_idx, b_ptr, b_idx, columns, rows)
        ordered, order = positions.sort(stable=True)
        distinct, counts = ordered.unique_consecutive(return_counts=True)
        products = times(gather(a_values, in_a[order]), gather(b_values, in_b[order]), ring)
        sums = sum_segments(products, pointers(counts), ring).to(a_values.dtype)
        if topk is not None:
            kept = _largest(distinct // columns, sums, topk)
            distinct, sums = distinct[kept], sums[kept]
        entries += len(distinct)
        arrays.require_memory(entries * 2 * (8 + a_values.itemsize), a_values.device, "the start of the product")
        keys.append(distinct)
        values.append(sums)
    every_key = torch.cat(keys)
    dtype = arrays.index_dtype_for(entries, len(a_ptr), columns)
    ptr = compress_rows(every_key // columns, len(a_ptr) - 1, dtype)
    return ptr, (every_key % columns).to(dtype), torch.cat(values)


def _largest(rows: Tensor, values: Tensor, k: int) -> Tensor:
    """The entries that are among their row's k largest, in order. `rows` is sorted."""
    order = values.argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    return order[torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows) < k].sort().values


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
        for slab in _work_slabs(pointers(short_ptr.diff()[short_rows[entries]])):
            some = entries[slab]
            bounds, owner, in_short = _runs(short_ptr, short_rows[some])
            in_long = find_keys(long_keys, long_rows[some].long()[owner] * columns + short_idx[in_short])
            products = times(gather(short_values, in_short), gather(long_values, in_long, 0))
            out[some] = segment_reduce(products.masked_fill_(in_long < 0, 0), bounds, "sum")
    return out.to(a_values.dtype)
