"""One pattern from several that lie apart. A source counts through the blocks' entries, one block after another."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.structure import lay_out_runs
from sparsum._pattern.arrange import Source, check_element_count, coalesce
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import Pattern, Shape

# A model joins the same few patterns at every step. More are a batch of samples, which will not come again.
MOST_BLOCKS_REMEMBERED = 4


def full(shape: Shape, format: str, device: torch.device) -> Pattern:
    """Every position of `shape`."""
    if format == "csc":
        return full(shape[::-1], "csr", device).T
    keys = torch.arange(count := math.prod(shape), out=arrays.empty(torch.int64, count, device=device))
    coords = backend_for(keys, count).unravel(keys, shape, arrays.index_dtype_for(count, *shape))
    return Pattern.from_sorted(coords, shape, format)


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Where each of `sizes` starts when they are laid end to end."""
    return [0, *itertools.accumulate(sizes)][:-1]


def _shifted(parts: Sequence[Tensor], shifts: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """The arrays end to end along their last dimension, each with its shift, or one for each of its rows, added."""
    lengths = [part.shape[-1] for part in parts]
    joined = arrays.empty(dtype, *parts[0].shape[:-1], sum(lengths), device=parts[0].device)
    torch.cat(list(parts), -1, out=joined)
    if joined.dim() == 1 and len(parts) <= MOST_BLOCKS_REMEMBERED:
        for start, length, shift in zip(starts_of(lengths), lengths, shifts, strict=False):
            if shift:
                joined[start : start + length].add_(shift)
    elif any(shifts):
        owners = torch.repeat_interleave(torch.tensor(lengths, device=joined.device), output_size=joined.shape[-1])
        joined += joined.new_tensor(shifts).index_select(0, owners).t()
    return joined


def placed(blocks: Sequence[Pattern], corners: Sequence[Shape], shape: Shape, format: str) -> tuple[Pattern, Source]:
    """Blocks that do not overlap, each starting at its corner. Entries that arrive in order are not sorted."""
    coords = _shifted([block.coords() for block in blocks], corners, arrays.index_dtype_for(*shape))
    return coalesce(coords, shape, format)[:2]


def _chained_rows(blocks: Sequence[Pattern], dims: Shape, shape: Shape) -> tuple[Pattern, Source]:
    """`chained` for CSR, which moves whole rows and so never sorts."""
    counts = [block.nnz for block in blocks]
    dtype = arrays.index_dtype_for(sum(counts), *shape)
    ptrs, idxs = zip(*(block.arrays for block in blocks), strict=True)
    ptr = _shifted([ptrs[0], *(own[1:] for own in ptrs[1:])], starts_of(counts), dtype)
    idx = _shifted(idxs, starts_of([block.shape[1] for block in blocks]) if 1 in dims else (), dtype)
    if 0 in dims:
        return Pattern("csr", shape, ptr, idx), None
    starts, lengths = (x.view(len(blocks), shape[0]).T.flatten() for x in (ptr[:-1], ptr.diff()))
    bounds, _, source = lay_out_runs(starts, lengths)
    idx = backend_for(idx, len(idx)).gather(idx, source)
    return Pattern("csr", shape, arrays.copy(bounds[:: len(blocks)], dtype), idx), source


def chained(blocks: Sequence[Pattern], dims: Shape, format: str) -> tuple[Pattern, Source]:
    """Each block starting where the last one ends along all of `dims`. They have one size along the others."""
    sizes = list(zip(*(block.shape for block in blocks), strict=True))
    shape = tuple(sum(along) if dim in dims else along[0] for dim, along in enumerate(sizes))
    check_element_count(shape)

    def build() -> tuple[Pattern, Source]:
        if format == "coo" or any(block.format != format for block in blocks):
            starts = [starts_of(along) if dim in dims else [0] * len(blocks) for dim, along in enumerate(sizes)]
            return placed(blocks, list(zip(*starts, strict=True)), shape, format)
        if format == "csr":
            return _chained_rows(blocks, dims, shape)
        transposed, source = _chained_rows([block.T for block in blocks], tuple(1 - dim for dim in dims), shape[::-1])
        return transposed.T, source

    return derived(("chained", dims, format), blocks, build) if len(blocks) <= MOST_BLOCKS_REMEMBERED else build()
