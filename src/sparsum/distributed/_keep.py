"""Choosing entries. A line across the split axis is chosen from where it lies, and any other is first laid out so."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels import backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._ops.index import keep as serial
from sparsum._tensor import SparseTensor
from sparsum.distributed._array import Distributed
from sparsum.distributed._comm import on_all_ranks, require_same
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._elementwise import Blocks, check_ranks
from sparsum.distributed._halo_products import at_entries
from sparsum.distributed._redistribute import global_coords
from sparsum.distributed._types import Compressed, DCOO_tensor, DNDarray, Sparse


@DCOO_tensor._taken_by
@handles(Sparse.keep)
def keep(_: Function, input: Sparse, mask: Any) -> Sparse:
    if not isinstance(input, Sparse):
        raise unsupported("keep", "for a replicated array and a split mask")
    if not isinstance(mask, Distributed | Tensor):
        mask = checks.as_dense(mask, "the mask").to(input.device)
    if not checks.broadcasts_to(mask.shape, input.shape):
        raise RuntimeError(f"the mask's shape {tuple(mask.shape)} does not broadcast to {tuple(input.shape)}")
    check_ranks("keep", [mask], tuple(input.shape))
    block, blocks = input._block, Blocks(input, tuple(input.shape))
    if isinstance(input, Compressed) and isinstance(mask, DNDarray) and blocks.lies_across(mask):
        own = block.detach().with_values(at_entries(input, mask))
    else:
        own = blocks.of(mask)
    return type(input)(block.keep(own), input._partition)


def _chosen(name: str, input: Sparse, dim: int, choose: Callable[[Sparse], SparseTensor]) -> Sparse:
    if checks.checked_dim(dim, input.ndim) != input._axis:
        return type(input)(choose(input), input._partition)
    if not isinstance(input, Compressed):
        raise unsupported(name, "along the split axis of a DCOO_tensor")
    lines = input._laid_out(1 - input._axis, input._other_partition)
    return input._copy_of(type(lines)(choose(lines), lines._partition), input._partition)


@DCOO_tensor._taken_by
@handles(Sparse.keep_topk)
def keep_topk(_: Function, input: Sparse, k: int, dim: int, *, largest: bool) -> Sparse:
    return _chosen("keep_topk", input, dim, lambda lines: lines._block.keep_topk(k, dim, largest=largest))


@DCOO_tensor._taken_by
@handles(Sparse.keep_random)
def keep_random(
    _: Function, input: Sparse, k: int, dim: int, *, weighted: bool, generator: torch.Generator | None
) -> Sparse:
    """An entry's score follows from the seed and its global position, so the draw is the serial program's."""
    k, dim, comm = serial.checked_count(k), checks.checked_dim(dim, input.ndim), input._partition.comm
    seed = serial.draw_seed(generator)
    require_same(comm, {"the generator's state (call manual_seed with one seed)": str(seed)})

    def choose(lines: Sparse) -> SparseTensor:
        block = lines._block
        weights = on_all_ranks(comm, lambda: serial.checked_weights(block)) if weighted else None
        coords = global_coords(block._pattern, lines._partition, lines._axis)
        offsets = backend_for(coords, block.nnz).linearize(coords, lines.shape)
        chosen = serial.best_in_lines(block._pattern, serial.random_scores(seed, offsets, weights), k, dim)
        return keep_entries(block, chosen if weights is None else chosen & (weights > 0))

    return _chosen("keep_random", input, dim, choose)
