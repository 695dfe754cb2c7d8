"""Kernels that cut a part out of a matrix. Each returns the part's ptr, idx and values.

Without `values`, the third array holds the entry that each of the part's entries came from.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import gather
from sparsum._kernels.portable.structure import expand_rows, lay_out_runs, sort_rows

Part = tuple[Tensor, Tensor, Tensor]


def _moved(values: Tensor | None, source: Tensor, ptr: Tensor) -> Tensor:
    return source.to(ptr.dtype) if values is None else gather(values, source)


def take_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, rows: Tensor) -> Part:
    """The int64 `rows`, in any order and with repeats, in O(rows + their entries).

    The new ptr and idx have the old ones' dtype, unless the repeats need int64.
    """
    bounds, _, source = lay_out_runs(ptr[rows], ptr[rows + 1] - ptr[rows])
    dtype = torch.promote_types(ptr.dtype, arrays.index_dtype_for(len(rows), len(source)))
    return bounds.to(dtype), idx[source].to(dtype), _moved(values, source, ptr)


def keep_entries(ptr: Tensor, idx: Tensor, values: Tensor | None, keep: Tensor) -> Part:
    """The entries for which the boolean vector `keep` is true."""
    source = keep.nonzero()[:, 0]
    return torch.searchsorted(source, ptr.long()).to(ptr.dtype), idx[source], _moved(values, source, ptr)


def slice_columns(ptr: Tensor, idx: Tensor, values: Tensor | None, start: int, stop: int) -> Part:
    """The columns in [start, stop), numbered from 0, in O(rows + entries). 0 <= start <= stop <= columns."""
    ptr, idx, moved = keep_entries(ptr, idx, values, (idx >= start) & (idx < stop))
    return ptr, idx - start, moved


def take_triangle(ptr: Tensor, idx: Tensor, values: Tensor | None, offset: int, upper: bool) -> Part:
    """The entries on and above, or on and below, a diagonal. -rows <= offset <= columns."""
    diagonals = idx.long() - expand_rows(ptr, len(idx))
    return keep_entries(ptr, idx, values, diagonals >= offset if upper else diagonals <= offset)


def take_columns(ptr: Tensor, idx: Tensor, values: Tensor | None, picked: Tensor, columns: int) -> Part:
    """The int64 columns `picked`, in any order and with repeats, of a matrix that has `columns`.

    The new ptr and idx have the old ones' dtype, unless the repeats need int64.
    """
    (ordered, place), wanted = picked.sort(stable=True), idx.long()
    first = torch.searchsorted(ordered, wanted)
    bounds, source, at = lay_out_runs(first, torch.searchsorted(ordered, wanted, right=True) - first)
    dtype = torch.promote_types(ptr.dtype, arrays.index_dtype_for(len(picked), len(source)))
    new_ptr, new_idx = bounds[ptr].to(dtype), place[at].to(dtype)
    return new_ptr, new_idx, _moved(values, source[sort_rows(new_ptr, new_idx, len(picked))], ptr)


def slice_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, first: int, stop: int) -> Part:
    """The rows in [first, stop), in O(those rows and their entries)."""
    start, end = int(ptr[first]), int(ptr[stop])
    moved = (
        torch.arange(start, end, dtype=ptr.dtype, device=ptr.device) if values is None else values[start:end].clone()
    )
    return ptr[first : stop + 1] - start, idx[start:end].clone(), moved


def stack_rows(blocks: Sequence[Sequence[Tensor]], shifts: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """ptr and idx of matrices, each a ptr and an idx, one below another and moved right by their shifts."""
    ptrs, idxs = zip(*blocks, strict=True)
    starts = [0, *itertools.accumulate(idx.shape[0] for idx in idxs)][:-1]
    return shifted([ptrs[0], *(ptr[1:] for ptr in ptrs[1:])], starts, dtype), shifted(idxs, shifts, dtype)


def shifted(parts: Sequence[Tensor], shifts: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """The arrays end to end along their last dimension, each with its shift, or one for each of its rows, added."""
    joined = torch.cat(list(parts), -1).to(dtype)
    if any(shifts):
        lengths = torch.tensor([part.shape[-1] for part in parts], device=joined.device)
        owners = torch.repeat_interleave(lengths, output_size=joined.shape[-1])
        joined += joined.new_tensor(shifts).index_select(0, owners).t()
    return joined
