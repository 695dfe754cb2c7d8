"""Norms, and the distances and normalisations that are made of them."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsum._autograd.groups import Groups, wants_compact
from sparsum._ops.common import checks
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import densified, rearranged, to
from sparsum._ops.common.precision import widened
from sparsum._ops.elementwise.apply import adopted, broadcast_shape, everywhere, has_zero_fill
from sparsum._ops.reduce.apply import kept_dims, reduce, total
from sparsum._ops.reduce.extremes import shared_best
from sparsum._ops.reduce.norm_front_ends import front_ends
from sparsum._ops.reduce.sums import Dtype, power, squared_size
from sparsum._pattern.arrange import broadcast, format_for
from sparsum._tensor import SparseTensor, implements, values_at, values_of, wrap
from sparsum._tensor.fill import as_element, evaluate


def _term(x: Tensor, order: float) -> Tensor:
    """What an element adds to a norm, or under an infinite order what it competes with."""
    x = widened(x)
    if order == 0:
        return x.abs().sign().masked_fill(x.isnan(), 1)
    if order == 2:
        return squared_size(x)
    return x.abs() if order == 1 or math.isinf(order) else power(x.abs(), order)


def measure(order: float, groups: Groups, values: Tensor, fill: complex) -> list[Tensor]:
    terms = _term(values, order)
    filler = 0 if fill == 0 and order >= 0 else evaluate(lambda: _term(as_element(fill, values.dtype), order))
    if math.isinf(order):
        found = shared_best(order > 0, groups, terms, filler)[0]
    else:
        found = total(groups, terms, filler)
        found = found if order in (0, 1) else power(found, 1 / order)
    return [found.to(values.dtype.to_real())]


def _norm(input: SparseTensor, order: float, dim: Any, keepdim: bool, sparse: bool = False) -> Any:
    return reduce(functools.partial(measure, order), input, dim, keepdim, sparse)[0]


@implements(torch.linalg.vector_norm)
def vector_norm(
    input: SparseTensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor:
    torch.linalg.vector_norm(miniature(input), ord, dim, dtype=dtype)
    return _norm(input if dtype is None else to(input, dtype), float(ord), dim, keepdim)  # type: ignore[no-any-return]


def _line_sums(input: SparseTensor, dim: int, dtype: Dtype) -> Any:
    """They stay sparse, since there may be far more rows or columns than entries."""
    return _norm(input if dtype is None else to(input, dtype), 1, dim, keepdim=True, sparse=True)


def _refuse_spectral(ord: Any) -> Exception:
    return NotImplementedError(
        f"torch.linalg.matrix_norm with ord={ord!r} needs the singular values, so it does not take a SparseTensor: "
        "call to_dense() first, if the dense tensor fits"
    )


for _function, _handler in front_ends(vector_norm, _line_sums, _refuse_spectral).items():
    implements(_function)(_handler)


@implements("dist")
def dist(input: Tensor, other: Tensor, p: float = 2) -> Any:
    return torch.linalg.vector_norm(input - other, p)


@implements("pairwise_distance")
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


@implements(F.normalize)
def normalize(input: Tensor, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    if not (isinstance(input, SparseTensor) and has_zero_fill(input)):
        # Each group would need a fill of its own, so the quotient is dense.
        return input.div(densified(everywhere(lambda norms: norms.clamp_min(eps), input.norm(p, dim, keepdim=True))))
    miniature(input).norm(p, dim)
    pattern = input._pattern
    if isinstance(p, str) or p is None:
        norms = input.norm(p, dim, keepdim=True)
    else:
        norms = _norm(input, p, dim, keepdim=True, sparse=wants_compact(pattern, kept_dims(pattern, dim)))
    return wrap(pattern, values_of(input) / values_at(norms, pattern).clamp_min(eps))


@implements("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    operands = adopted([x1, x2])
    shape = broadcast_shape(operands)
    probes = [torch.ones([1] * x.dim(), dtype=x.dtype, device=x.device) for x in operands]
    dtype = torch.cosine_similarity(probes[0], probes[1], dim, eps).dtype
    dim = checks.checked_dim(dim, len(shape))

    def unit(x: Tensor) -> Tensor:
        # Only broadcasting along `dim` changes a norm, so the rest is left to the product.
        padded = (1,) * (len(shape) - x.dim()) + tuple(x.shape)
        full = tuple(shape[d] if d == dim else size for d, size in enumerate(padded))
        if not isinstance(x, SparseTensor):
            x = x.expand(full)
        elif full != x.shape:
            x = rearranged(x, *broadcast(x._pattern, full, format_for(full, x._pattern)), distinct=False)
        return F.normalize(x.to(dtype), dim=dim, eps=eps)

    return (unit(operands[0]) * unit(operands[1])).sum(dim)
