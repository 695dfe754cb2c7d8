"""Sums over any dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import collect, gather, segment_reduce
from sparsum._ops import checks
from sparsum._pattern.arrange import project, reshape
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.fill import as_element, cast_fill, evaluate


@implements("sum")
def sum_(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    pattern, values = input._pattern, values_of(input)
    every = tuple(range(len(pattern.shape)))
    summed = every if dim is None or dim in ((), []) else checks.checked_dims(dim, len(every))
    kept = tuple(d for d in every if d not in summed)
    shape = tuple(1 if d in summed else size for d, size in enumerate(pattern.shape) if keepdim or d in kept)
    dtype = dtype or (values.dtype if values.is_floating_point() or values.is_complex() else torch.int64)
    fill, values = cast_fill(input.fill_value, values.dtype, dtype), values.to(dtype)
    count = math.prod(pattern.shape[d] for d in summed)

    def add_up(terms: Tensor) -> Tensor:
        if len(kept) < 2:
            return collect(pattern, kept, terms) if kept else terms.sum(dtype=terms.dtype)
        _, order, runs = project(pattern, kept)
        return segment_reduce(gather(terms, order, distinct=True), runs, "sum")

    def times_fill(unstored: Tensor) -> Tensor:
        wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
        return torch.where(unstored > 0, unstored.to(wide) * fill, 0).to(dtype)

    sums = add_up(values)
    if fill != 0:
        sums = sums + times_fill(count - add_up(torch.ones_like(values, dtype=torch.int64)))
    if len(kept) < 2:
        return sums.reshape(shape)
    total_fill = evaluate(lambda: times_fill(as_element(count, torch.int64)))
    return wrap(reshape(project(pattern, kept).pattern, shape, "coo")[0], sums.clone(), total_fill)
