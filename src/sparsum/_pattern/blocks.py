"""One pattern from several that lie apart. A source counts through the blocks' entries, one block after another."""

import itertools
import math
from collections.abc import Sequence

import torch

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.slices import shifted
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


def placed(blocks: Sequence[Pattern], corners: Sequence[Shape], shape: Shape, format: str) -> tuple[Pattern, Source]:
    """Blocks that do not overlap, each starting at its corner. Entries that arrive in order are not sorted."""
    coords = shifted([block.coords() for block in blocks], corners, arrays.index_dtype_for(*shape))
    return coalesce(coords, shape, format)[:2]


def _chained_rows(blocks: Sequence[Pattern], dims: Shape, shape: Shape) -> tuple[Pattern, Source]:
    """`chained` for CSR, which moves whole rows and so never sorts."""
    entries, shifts, width = 0, [], 0
    for block in blocks:
        shifts.append(width)
        entries, width = entries + block.nnz, width + block.shape[1] * (1 in dims)
    dtype, parts = arrays.index_dtype_for(entries, *shape), [block.arrays for block in blocks]
    ptr, idx = backend_for(parts[0][0], entries).stack_rows(parts, shifts, dtype)
    if 0 in dims:
        return Pattern("csr", shape, ptr, idx), None
    starts, lengths = (x.view(len(blocks), shape[0]).T.flatten() for x in (ptr[:-1], ptr.diff()))
    bounds, _, source = lay_out_runs(starts, lengths)
    idx = backend_for(idx, len(idx)).gather(idx, source)
    return Pattern("csr", shape, arrays.copy(bounds[:: len(blocks)], dtype), idx), source


def chained(blocks: Sequence[Pattern], dims: Shape, format: str) -> tuple[Pattern, Source]:
    """Each block starting where the last one ends along all of `dims`. They have one size along the others."""
    sizes = list(zip(*[block.shape for block in blocks], strict=True))
    shape = tuple([sum(along) if dim in dims else along[0] for dim, along in enumerate(sizes)])
    check_element_count(shape)

    def build() -> tuple[Pattern, Source]:
        if format == "coo" or {block.format for block in blocks} != {format}:
            starts = [starts_of(along) if dim in dims else [0] * len(blocks) for dim, along in enumerate(sizes)]
            return placed(blocks, list(zip(*starts, strict=True)), shape, format)
        if format == "csr":
            return _chained_rows(blocks, dims, shape)
        transposed, source = _chained_rows([block.T for block in blocks], tuple(1 - dim for dim in dims), shape[::-1])
        return transposed.T, source

    return derived(("chained", dims, format), blocks, build) if len(blocks) <= MOST_BLOCKS_REMEMBERED else build()
