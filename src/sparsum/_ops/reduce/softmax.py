"""logsumexp and softmax: over every position, and as torch.sparse has it, over the stored entries alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsum._autograd.attention import shifted_and_sums
from sparsum._autograd.groups import Groups, pool_max, pool_sum, wants_compact
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import to
from sparsum._ops.common.precision import widened
from sparsum._ops.elementwise.apply import densely
from sparsum._ops.reduce.apply import kept_dims, reduce, total
from sparsum._ops.reduce.extremes import best_of
from sparsum._pattern.heads import matrix_under
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.fill import require_zero_fill


def _log_sum_exp(groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    stored = widened(values)
    shift = best_of(groups, stored.real, fill.real, largest=True).nan_to_num(0, 0, 0)
    sums = total(groups, (stored - groups.spread(shift)).exp(), (fill - shift).exp())
    return [(sums.log() + shift).to(values.dtype)]


@implements("logsumexp", torch.special.logsumexp)
def logsumexp(input: SparseTensor, dim: Any, keepdim: bool = False) -> Tensor:
    return reduce(_log_sum_exp, to(input, torch.logsumexp(miniature(input), dim, keepdim).dtype), dim, keepdim)[0]


def _dense_softmax(function: Callable[..., Tensor], input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    return densely(lambda dense: function(dense, *args, **kwargs), [input])


for _owner in (torch, Tensor, F, torch.special):
    for _name in ("softmax", "log_softmax", "softmin"):
        if _function := getattr(_owner, _name, None):
            implements(_function)(functools.partial(_dense_softmax, _function))


def _stored_softmax(log: bool, input: SparseTensor, dim: int, dtype: torch.dtype | None = None) -> SparseTensor:
    """A fill of -inf says outright that unstored positions take no part, and log_softmax then keeps it."""
    dtype = torch.softmax(miniature(input), dim, dtype=dtype).dtype
    is_masked = input.fill_value == -torch.inf
    if not is_masked:
        require_zero_fill(f"torch.sparse.{'log_softmax' if log else 'softmax'}", input)
    pattern, values = input._pattern, widened(values_of(input).to(dtype))
    kept = kept_dims(pattern, dim)
    matrix = matrix_under(pattern) if pattern.nnz and 2 in kept else None
    if matrix is not None and not wants_compact(matrix, kept[:1]):
        shifted, weights, sums = (
            x.flatten() for x in shifted_and_sums(matrix, kept[0], values.reshape(matrix.nnz, -1))
        )
    else:
        shifted = values - pool_max(pattern, kept, values.detach())
        weights = shifted.exp()
        sums = pool_sum(pattern, kept, weights)
    result = shifted - sums.log() if log else weights / sums
    return wrap(pattern, result.to(dtype), -torch.inf if log and is_masked else None)


implements(torch.sparse.softmax)(functools.partial(_stored_softmax, False))
implements(torch.sparse.log_softmax)(functools.partial(_stored_softmax, True))
