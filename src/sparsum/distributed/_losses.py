"""Losses. A mean divides the ranks' summed losses by their summed weights, since a rank may have no labelled row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import shared, total
from sparsum.distributed._comm import on_all_ranks
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._elementwise import elementwise
from sparsum.distributed._products import rows_on
from sparsum.distributed._types import Compressed, DNDarray

_BINARY = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)
_DISTANCES = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


def _take_reduction(function: Function, options: dict[str, Any]) -> str:
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise unsupported(function, "with size_average= or reduce= (use reduction=)")
    reduction: str = options.pop("reduction", "mean")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    return reduction


@handles(*_BINARY, *_DISTANCES)
def of_elements(function: Function, input: Any, target: Any, **options: Any) -> Any:
    reduction = _take_reduction(function, options)
    losses = elementwise(function, input, target, reduction="none", **options)
    if reduction == "mean" and function in _DISTANCES[:2] and options.get("weight") is not None:
        return losses.sum() / options["weight"].sum()
    return losses if reduction == "none" else getattr(losses, reduction)()


@handles(functional.cross_entropy, functional.nll_loss)
def of_classes(function: Function, input: Any, target: Any, weight: Tensor | None = None, **options: Any) -> Any:
    reduction = _take_reduction(function, options)
    if input.ndim < 2 or isinstance(weight, Distributed) or any(isinstance(x, Compressed) for x in (input, target)):
        raise unsupported(function, "but for dense rows of scores, with a replicated weight")
    if input.shape[:1] != target.shape[:1]:
        raise ValueError(f"the input has {len(input)} rows, but the target has the shape {tuple(target.shape)}")
    partition = (input if isinstance(input, Distributed) else target)._partition
    scores, labels = rows_on(partition, input), rows_on(partition, target)
    weight = None if weight is None else shared(partition.comm, weight)
    # A label may be out of range on one rank only.
    losses = on_all_ranks(partition.comm, lambda: function(scores, labels, weight, reduction="none", **options))
    if reduction == "none":
        return DNDarray(losses, partition)
    wide = torch.promote_types(losses.dtype, torch.float32)
    if labels.is_floating_point():
        count = losses.new_tensor(math.prod(losses.shape), dtype=wide)
    else:
        kept = labels[labels != options.get("ignore_index", -100)]
        count = losses.new_tensor(len(kept), dtype=wide) if weight is None else weight[kept.long()].sum(dtype=wide)
    summed, count = total(partition.comm, torch.stack([losses.sum(dtype=wide), count]))
    return (summed if reduction == "sum" else summed / count).to(losses.dtype)
