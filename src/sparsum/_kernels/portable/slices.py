"""Kernels that cut a part out of a matrix. Each returns the part's ptr, idx and values.

Without `values`, the third array holds the entry that each of the part's entries came from.
"""

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.products import lay_out_runs
from sparsum._kernels.portable.segments import gather


def _moved(values: Tensor | None, source: Tensor, ptr: Tensor) -> Tensor:
    return source.to(ptr.dtype) if values is None else gather(values, source)


def take_rows(ptr: Tensor, idx: Tensor, values: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The int64 `rows`, in any order and with repeats, in O(rows + their entries).

    The new ptr and idx have the old ones' dtype, unless the repeats need int64.
    """
    bounds, _, source = lay_out_runs(ptr[rows], ptr[rows + 1] - ptr[rows])
    dtype = torch.promote_types(ptr.dtype, arrays.index_dtype_for(len(rows), len(source)))
    return bounds.to(dtype), idx[source].to(dtype), _moved(values, source, ptr)


def slice_columns(
    ptr: Tensor, idx: Tensor, values: Tensor | None, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The columns in [start, stop), numbered from 0, in O(rows + entries). 0 <= start <= stop <= columns."""
    source = ((idx >= start) & (idx < stop)).nonzero()[:, 0]
    return torch.searchsorted(source, ptr.long()).to(ptr.dtype), idx[source] - start, _moved(values, source, ptr)
