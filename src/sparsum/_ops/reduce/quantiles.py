"""Order statistics: medians, quantiles and the k-th least. Unstored positions take their place in the order."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import gather
from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator
from sparsum._kernels.portable.structure import find_keys
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import densified
from sparsum._ops.reduce.apply import reduce, total
from sparsum._ops.reduce.extremes import attached, has_derivative
from sparsum._tensor import SparseTensor, implements

# float32 counts no further, so ranks in longer groups need a wider type.
LONGEST_IN_FLOAT32 = 1 << 24
ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def _is_same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _at_ranks(groups: Groups, values: Tensor, fill: Any, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """The elements, and their positions, that a stable sort of each group puts at `ranks`, of shape (any, groups).

    The elements that equal the fill, stored or not, are one run of that order. Only the others are sorted.
    """
    length, device, filler = groups.length, values.device, values.new_full((), fill)
    # A key is an element's offset when the groups are laid end to end.
    origins = torch.arange(groups.count, device=device) * length
    keys, order = (groups.spread(origins) + groups.positions()).sort()
    in_order = gather(values.detach(), order)
    differs = ~_is_same(in_order, filler)
    others = keys[differs]
    labels = others // length
    starts = torch.searchsorted(others, origins)
    run_length = length - (torch.searchsorted(others, origins + length) - starts)
    run_start = groups.sum((values < filler if fill == fill else ~values.isnan()).long())
    is_in_run = (ranks >= run_start) & (ranks < run_start + run_length)

    by_value = in_order[differs].argsort(stable=True)
    ranked = others[by_value[labels[by_value].argsort(stable=True)]]
    slots = starts + torch.where(ranks < run_start, ranks, ranks - run_length)
    outside_run = gather(ranked, torch.where(is_in_run, -1, slots).flatten(), fill=0).view_as(ranks)

    # The run's n-th element lies n places on, and one more for each other element that comes before it.
    closed_up = others - (torch.arange(len(others), device=device) - starts[labels])
    wanted = (origins + ranks - run_start).contiguous()
    inside_run = wanted + torch.searchsorted(closed_up, wanted, right=True) - starts

    found = torch.where(is_in_run, inside_run, outside_run)
    entries = gather(order, find_keys(keys, found.flatten()), fill=-1)
    return gather(values, entries, fill=fill).view_as(ranks), found - origins


def _numbers(groups: Groups, values: Tensor, fill: Any) -> Tensor:
    """How many of each group's elements are not NaN. They are sorted first."""
    return total(groups, (~values.isnan()).long(), int(fill == fill))


@implements("kthvalue")
def kthvalue(input: SparseTensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    pair: Any = type(torch.kthvalue(miniature(input), 1, dim))
    size = input.shape[dim] if input.dim() else 1
    if not 1 <= k <= size:
        raise RuntimeError(f"kthvalue(): selected number k out of range: k is {k}, but the dimension has size {size}")

    def select(groups: Groups, values: Tensor, fill: Any) -> list[Tensor]:
        return [x[0] for x in _at_ranks(groups, values, fill, torch.full_like(groups.stored, k - 1)[None])]

    return pair(reduce(select, input, dim, keepdim))


def _median(name: str, input: SparseTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    function = getattr(torch, name)
    probe = function(miniature(input)) if dim is None else function(miniature(input), dim)
    if dim is None and input.numel() == 0:
        return function(densified(input))

    def select(groups: Groups, values: Tensor, fill: Any) -> list[Tensor]:
        numbers = _numbers(groups, values, fill)
        ranks = (numbers - 1).clamp_min(0) // 2
        if name == "median":
            ranks = torch.where(numbers < groups.length, numbers, ranks)
        if dim is not None or not has_derivative(values):
            return [x[0] for x in _at_ranks(groups, values, fill, ranks[None])]
        # With no index to name one of them, equal elements share the gradient.
        middle = _at_ranks(groups, values.detach(), fill, ranks[None])[0][0]
        ties = _is_same(values, middle)
        shares = total(groups, ties.long(), _is_same(middle.new_full((), fill), middle).long())
        return [attached(middle, groups, values, ties, shares)]

    results = reduce(select, input, dim, keepdim)
    return results[0] if dim is None else type(probe)(results)


def _quantile(
    name: str, input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    function, q = getattr(torch, name), densified(q)
    if not isinstance(input, SparseTensor):
        return function(input, q, dim, keepdim, interpolation=interpolation)  # type: ignore[no-any-return]
    function(miniature(input), q, dim, interpolation=interpolation)

    def select(groups: Groups, values: Tensor, fill: Any) -> list[Tensor]:
        dtype = values.dtype if groups.length <= LONGEST_IN_FLOAT32 else accumulator(values)
        shares = q.to(values.device, dtype) if isinstance(q, Tensor) else values.new_full((), q, dtype=dtype)
        arrays.require_memory(16 * shares.numel() * groups.count, values.device, "the ranks of the quantiles")
        numbers, last = _numbers(groups, values, fill), groups.length - 1
        # An empty `q` takes its result's shape from one quantile.
        shares = shares.reshape(-1, 1) if shares.numel() else shares.new_zeros(1, 1)
        ranks = shares * (numbers - 1).clamp_min(0)
        if name == "quantile":
            ranks = ranks.masked_fill(numbers < groups.length, last)
        exact = ranks.detach()
        if interpolation in ROUNDINGS:
            return list(_at_ranks(groups, values, fill, ROUNDINGS[interpolation](exact).long().clamp_max(last))[0])
        around = torch.cat([exact.floor(), exact.ceil()]).long().clamp_max(last)
        below, above = _at_ranks(groups, values, fill, around)[0].chunk(2)
        weights = ranks - exact.floor() if interpolation == "linear" else torch.full_like(exact, 0.5)
        return list(torch.lerp(below, above, weights.to(values.dtype)))

    results = reduce(select, input, dim, keepdim)
    if not (isinstance(q, Tensor) and q.dim()):
        return results[0]
    return torch.stack(results) if len(q) else results[0][None][:0]


for _prefix in ("", "nan"):
    implements(f"{_prefix}median")(functools.partial(_median, f"{_prefix}median"))
    implements(f"{_prefix}quantile")(functools.partial(_quantile, f"{_prefix}quantile"))
