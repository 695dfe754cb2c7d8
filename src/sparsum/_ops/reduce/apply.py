"""Applying any reduction: group the entries, reduce each group with its unstored positions, and shape the result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups, wants_compact
from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.convert import to_dense
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import reshape
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum._tensor.fill import evaluate

# (groups, values, fill) -> one or more vectors over the groups.
Reducer = Callable[[Groups, Tensor, Any], Sequence[Tensor]]


def kept_dims(pattern: Pattern, dim: Any) -> Shape:
    """The dimensions that a reduction over `dim` leaves. As in torch, an empty list names them all."""
    if dim is None or (isinstance(dim, Sequence) and not dim):
        return ()
    reduced = checks.checked_dims(dim, len(pattern.shape))
    return tuple(d for d in range(len(pattern.shape)) if d not in reduced)


def total(groups: Groups, terms: Tensor, filler: Any) -> Tensor:
    """Each group's sum, where every unstored position holds `filler`: a number, or a vector over the groups."""
    sums = groups.sum(terms)
    if not isinstance(filler, Tensor):
        if filler == 0:
            return sums
        filler = torch.full((), filler, dtype=terms.dtype, device=terms.device)
    unstored = groups.unstored
    return (sums + torch.where(unstored > 0, filler, 0).to(accumulator(terms)) * unstored).to(terms.dtype)


def reduce(reducer: Reducer, input: SparseTensor, dim: Any, keepdim: bool, sparse: bool = False) -> list[Tensor]:
    """The reducer's results. They are sparse if two or more dimensions remain, or if `sparse` asks for that."""
    pattern, values, fill = input._pattern, values_of(input), input.fill_value
    kept = kept_dims(pattern, dim)
    sparse = sparse or len(kept) > 1
    # A reducer makes several vectors over the groups. Where most groups are empty, only the result need be so long.
    groups = Groups(pattern, kept, compact=sparse or (not pattern.store.traced and wants_compact(pattern, kept)))
    shape = tuple(size if d in kept else 1 for d, size in enumerate(pattern.shape) if keepdim or d in kept)
    if not groups.compact:
        return [result.reshape(shape) for result in reducer(groups, values, fill)]

    @functools.cache
    def of_nothing() -> Sequence[Tensor]:
        nothing = Pattern("coo", (groups.length,), arrays.empty(torch.int64, 1, 0))
        return reducer(Groups(nothing, (), compact=False), arrays.empty(values.dtype, 0), fill)

    def of_empty_group(which: int) -> complex:
        return evaluate(lambda: of_nothing()[which])

    remaining = reshape(groups.occupied.pattern, shape, "coo")[0]
    results = reducer(groups, values, fill)
    tensors = [wrap(remaining, x.clone() if x is values else x, of_empty_group(i)) for i, x in enumerate(results)]
    return [tensor if sparse else to_dense(tensor) for tensor in tensors]
