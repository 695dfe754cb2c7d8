"""Picking elements along a dimension, by rank or at random, in memory for the entries and the result."""

from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._ops.common.checks import miniature
from sparsum._ops.reduce.apply import kept_dims
from sparsum._tensor import SparseTensor, implements, values_of, wrap


def _by_rank(groups: Groups, values: Tensor, fill: Any, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """For each group's k best elements: the entry, or -1 if it is unstored, and the position."""
    (ptr, order), positions = groups.pattern.grouped(groups.kept), groups.pattern.keys(groups.reduced)
    backend, filler = backend_for(values, len(values)), values.new_full((1,), fill)
    entries, found = backend.top_of_rows(
        ptr, gather(positions, order), gather(values, order), filler, groups.length, k, largest
    )
    return entries if order is None else gather(order, entries.flatten(), fill=-1), found


@implements("topk")
def topk(input: SparseTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    pattern, values = input._pattern, values_of(input)
    dim = checks.checked_dim(dim, len(pattern.shape))
    groups = Groups(pattern, kept_dims(pattern, dim), compact=False)
    if not 0 <= k <= groups.length:
        raise RuntimeError(f"selected index k out of range: k is {k}, but the dimension has size {groups.length}")
    probe = torch.topk(miniature(input), min(k, 1), dim)
    k = int(k) if pattern.shape else 1
    what = f"a dense result of {groups.count} x {k} values and indices"
    arrays.require_memory(groups.count * max(k, 1) * (values.itemsize + torch.int64.itemsize), values.device, what)
    entries, positions = _by_rank(groups, values.detach(), input.fill_value, k, largest)

    def shaped(found: Tensor) -> Tensor:
        return found.reshape(*groups.sizes, k).movedim(-1, dim).contiguous() if pattern.shape else found.reshape(())

    picked = gather(values, entries.flatten(), distinct=True, fill=input.fill_value)
    return type(probe)((shaped(picked), shaped(positions)))


def _drawn_with_replacement(weights: SparseTensor, samples: int, generator: torch.Generator | None) -> Tensor:
    """Inverts one running sum over all the rows, each of which is scaled to take up a length of 1."""
    weights = weights.tocsr() if weights.format == "csc" else weights
    weights = keep_entries(weights, values_of(weights) > 0)
    pattern, values = weights._pattern, values_of(weights)
    groups = Groups(pattern, kept_dims(pattern, -1), compact=False)
    # On the host, because a GPU's running sum rounds differently from run to run.
    running = (values / groups.spread(groups.sum(values))).cpu().cumsum(0).to(values.device)
    last = groups.stored.cumsum(0)[:, None] - 1
    first = last - groups.stored[:, None] + 1
    low = torch.where(first > 0, running[first - 1], 0)
    uniform = arrays.empty(values.dtype, groups.count, samples, device=values.device).uniform_(generator=generator)
    entries = torch.searchsorted(running, low + uniform * (running[last] - low), right=True).clamp(first, last)
    return groups.positions()[entries].reshape(*groups.sizes, samples)


@implements("multinomial")
def multinomial(
    input: SparseTensor, num_samples: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> Tensor:
    pattern, values = input._pattern, input._stored.detach()
    if len(pattern.shape) not in (1, 2) or not values.is_floating_point():
        raise RuntimeError(f"multinomial needs a floating-point vector or matrix, not {values.dtype} {pattern.shape}")
    if num_samples <= 0 or (num_samples > pattern.shape[-1] and not replacement):
        raise RuntimeError(
            f"cannot draw {num_samples} samples from {pattern.shape[-1]} categories with replacement={replacement}"
        )
    if input.fill_value != 0:
        raise NotImplementedError(
            f"torch.multinomial does not take a SparseTensor with a fill_value of {input.fill_value}: "
            "call to_dense() first, if the dense tensor fits"
        )
    if not ((values >= 0) & values.isfinite()).all():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    values = values.to(accumulator(values))
    rows = Groups(pattern, kept_dims(pattern, -1), compact=False)
    if rows.count > pattern.nnz or not (rows.sum(values) > 0).all():
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0): a row has no positive entry")
    if replacement:
        return _drawn_with_replacement(wrap(pattern, values), num_samples, generator)
    # Entries race with exponential times at the rates of their weights, and are drawn as they finish.
    speeds = values / torch.empty_like(values).exponential_(generator=generator)
    return topk(wrap(pattern, speeds), num_samples).indices  # type: ignore[no-any-return]
