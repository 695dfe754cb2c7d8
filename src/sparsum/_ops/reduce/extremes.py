"""The largest and least elements, and where they are. Unstored positions compete like any other."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.primitive import is_differentiated
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.precision import widened
from sparsum._ops.reduce.apply import reduce
from sparsum._tensor import SparseTensor, implements


def _ties(values: Tensor, best: Tensor) -> Tensor:
    """Where a group holds a NaN, that is its best."""
    return (values == best) | values.isnan()


def best_of(groups: Groups, values: Tensor, fill: Any, largest: bool) -> Tensor:
    """Each group's largest or least element, with no gradient."""
    stored = groups.extreme(values, largest)
    filler = torch.full((), fill, dtype=values.dtype, device=values.device)
    both = (torch.maximum if largest else torch.minimum)(stored, filler)
    return torch.where(groups.unstored == 0, stored, torch.where(groups.stored == 0, filler, both))


def attached(best: Tensor, groups: Groups, values: Tensor, winners: Tensor, shares: Tensor | int) -> Tensor:
    """`best`, with its gradient divided by `shares` and sent to each of the winners."""
    values = widened(values)
    # These terms are 0, or else an infinity or NaN that leaves `best` as it is.
    terms = torch.where(winners, values.detach().nan_to_num(0, 0, 0) - values, 0)
    return best - (groups.sum(terms) / shares).to(best.dtype)


def has_derivative(values: Tensor) -> bool:
    return values.is_floating_point() and is_differentiated(values)


def shared_best(largest: bool, groups: Groups, values: Tensor, fill: Any) -> list[Tensor]:
    best = best_of(groups, values, fill, largest)
    if not has_derivative(values):
        return [best]
    winners = _ties(values, groups.spread(best))
    shares = groups.sum(winners.long()) + groups.unstored * _ties(best.new_full((), fill), best)
    return [attached(best, groups, values, winners, shares)]


def first_best(largest: bool, groups: Groups, values: Tensor, fill: Any) -> list[Tensor]:
    best, positions = best_of(groups, values, fill, largest), groups.positions()
    first = groups.extreme(torch.where(_ties(values, groups.spread(best)), positions, groups.length), largest=False)
    first = torch.where(_ties(best.new_full((), fill), best), torch.minimum(first, groups.first_unstored()), first)
    if has_derivative(values):
        best = attached(best, groups, values, positions == groups.spread(first), 1)
    return [best, first]


def extreme(largest: bool, input: SparseTensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    torch.amax(miniature(input), () if dim is None else dim)
    return reduce(functools.partial(shared_best, largest), input, dim, keepdim)[0]


def _arg_extreme(largest: bool, input: SparseTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    torch.argmax(miniature(input), dim)
    by_rows = input.detach().tocsr() if dim is None and input.format == "csc" else input.detach()
    return reduce(functools.partial(first_best, largest), by_rows, dim, keepdim)[1]


def _max_or_min(largest: bool, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    if other is not None or isinstance(dim, Tensor):
        return (torch.maximum if largest else torch.minimum)(input, dim if other is None else other)
    if dim is None:
        torch.max(miniature(input))
        return extreme(largest, input)
    pair = type((torch.max if largest else torch.min)(miniature(input), dim))
    return pair(reduce(functools.partial(first_best, largest), input, dim, keepdim))


for _name, _largest in {"max": True, "min": False}.items():
    implements(_name)(functools.partial(_max_or_min, _largest))
    implements(f"a{_name}")(functools.partial(extreme, _largest))
    implements(f"arg{_name}")(functools.partial(_arg_extreme, _largest))


@implements("aminmax")
def aminmax(input: SparseTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    pair: Any = type(torch.aminmax(miniature(input), dim=dim))
    return pair([extreme(largest, input, dim, keepdim) for largest in (False, True)])
