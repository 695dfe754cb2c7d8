"""Choosing entries: by a mask, by rank in their line, or at random. Those that are dropped become unstored."""

import operator
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import wants_compact
from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._pattern import Pattern, plain
from sparsum._pattern.arrange import Source, project
from sparsum._tensor import SparseTensor, method, values_at
from sparsum._tensor.fill import require_zero_fill


@method
def keep(tensor: SparseTensor, mask: Any) -> SparseTensor:
    pattern = tensor._pattern
    if not isinstance(mask, Tensor):
        mask = checks.as_dense(mask, "the mask").to(pattern.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"keep needs a bool mask, not {mask.dtype}: compare it with something, as in mask != 0")
    if not checks.broadcasts_to(mask.shape, pattern.shape):
        remedy = ". For one flag an entry, pass A.with_values(mask)" if mask.shape == (pattern.nnz,) else ""
        raise RuntimeError(f"the mask's shape {tuple(mask.shape)} does not broadcast to {pattern.shape}{remedy}")
    checks.check_same_device(tensor, mask)
    return keep_entries(tensor, values_at(mask, pattern))


def checked_count(k: Any, name: str = "k") -> int:
    try:
        count = operator.index(k)
    except TypeError:
        raise TypeError(f"{name} is the most entries to keep in a line, so it must be an integer, not {k!r}") from None
    if count < 0:
        raise ValueError(f"{name} is the most entries to keep in a line, so it cannot be negative, but is {count}")
    return count


def _lines(pattern: Pattern, dim: int) -> tuple[Tensor, Source]:
    """Pointers to the lines along `dim`, perhaps without the empty ones, and their entries by rising index."""
    others = tuple(other for other in range(len(pattern.shape)) if other != dim)
    if not others:
        return torch.tensor([0, pattern.nnz], dtype=pattern.index_dtype, device=pattern.device), None
    if not wants_compact(pattern, others):
        return pattern.grouped(others)
    _, order, runs = project(pattern, others)
    return torch.arange(pattern.nnz + 1, device=pattern.device) if runs is None else runs, order


def best_in_lines(pattern: Pattern, scores: Tensor, k: int, dim: int, largest: bool = True) -> Tensor:
    """Whether each entry's score is among the k best of its line along `dim`."""
    (ptr, order), backend = _lines(pattern, dim), backend_for(scores, pattern.nnz)
    chosen = backend.best_in_rows(ptr, gather(scores, order), min(k, pattern.nnz), largest)
    return chosen if order is None else backend.scatter(chosen, order, pattern.nnz)


def _real_values(name: str, tensor: SparseTensor) -> Tensor:
    if tensor.is_complex():
        raise TypeError(f"{name} needs real values, but complex ones have no order: choose from A.abs() instead")
    return plain(tensor._stored.detach())


@method
def keep_topk(tensor: SparseTensor, k: Any, dim: Any, largest: bool) -> SparseTensor:
    k, dim, values = checked_count(k), checks.checked_dim(dim, tensor.dim()), _real_values("keep_topk", tensor)
    if values.dtype == torch.uint64:  # The kernels compare signed integers.
        values = values.view(torch.int64) ^ ~arrays.INT64_MAX
    return keep_entries(tensor, best_in_lines(tensor._pattern, values, k, dim, bool(largest)))


def checked_weights(tensor: SparseTensor) -> Tensor:
    """The values, as the widest floats."""
    require_zero_fill("keep_random with weighted=True", tensor)
    weights = _real_values("keep_random with weighted=True", tensor)
    weights = weights.to(accumulator(weights.new_empty(0, dtype=torch.float32)))
    if not (is_valid := (weights >= 0) & (weights < torch.inf)).all():
        entry = int(is_valid.logical_not().nonzero()[0])
        raise ValueError(
            f"weights must be finite and not negative, but the one at {tuple(tensor.indices()[:, entry].tolist())} is "
            f"{float(weights[entry])}: correct it, or pass weighted=False"
        )
    return weights


def draw_seed(generator: torch.Generator | None) -> int:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator must be a torch.Generator, not {generator!r}: pass torch.Generator().manual_seed(s)"
        )
    device = arrays.CPU if generator is None else generator.device
    return int(torch.randint(arrays.INT64_MAX, (), generator=generator, device=device))


def random_scores(seed: int, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """Scores whose k largest are a draw without replacement. Each is a hash of the seed and its entry's offset."""
    bits = backend_for(offsets, offsets.shape[0]).random_bits(seed, offsets)
    if weights is None:
        return bits
    # Gumbel's noise on the weights' logarithms. Half a step keeps the uniform number away from 0 and 1.
    step = torch.finfo(weights.dtype).eps
    uniform = (bits & round(1 / step) - 1).to(weights.dtype).add_(0.5).mul_(step)
    return weights.log().sub_(uniform.log_().neg_().log_())


@method
def keep_random(
    tensor: SparseTensor, k: Any, dim: Any, weighted: bool, generator: torch.Generator | None
) -> SparseTensor:
    pattern, k, dim = tensor._pattern, checked_count(k), checks.checked_dim(dim, tensor.dim())
    weights = checked_weights(tensor) if weighted else None
    chosen = best_in_lines(pattern, random_scores(draw_seed(generator), pattern.keys(), weights), k, dim)
    return keep_entries(tensor, chosen if weights is None else chosen & (weights > 0))
