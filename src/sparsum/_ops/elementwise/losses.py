"""Losses that compare element by element. Their mean counts unstored positions, as a dense one does."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional

from sparsum._ops.elementwise.apply import Function, everywhere
from sparsum._tensor import implements

LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss")


def _loss(function: Function, input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce", "weight")):
        raise NotImplementedError(
            f"{function.__name__} on a SparseTensor takes no weight, size_average or reduce: "
            "use reduction='none' and weigh the result, or call to_dense()"
        )
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    each = everywhere(functools.partial(function, reduction="none", **options), input, target)
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


for _name in LOSSES:
    implements(getattr(functional, _name))(functools.partial(_loss, getattr(functional, _name)))
