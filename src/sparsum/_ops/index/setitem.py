"""Assignment to a subscript.

A number or a dense value stores every position of the region, unless the number is the fill: that only resets the
entries that are there. A sparse value's entries replace the region's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.access import keep_entries
from sparsum._ops.common.convert import densified, rearranged
from sparsum._ops.create.construct import assemble
from sparsum._ops.elementwise.apply import adopted
from sparsum._ops.index.subscripts import ALL, MASKS, as_tuple, densified_all, parse
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import broadcast, follow, reshape
from sparsum._pattern.combine import union
from sparsum._pattern.selection import Selection, covered, is_last, placed
from sparsum._tensor import SparseTensor, implements, values_at, values_of, wrap
from sparsum._tensor.fill import evaluate, is_same_fill, require_zero_fill
from sparsum._tensor.mutation import before_write, overwrite

# Storing a region takes about this many int64 arrays for each dimension and each position, while it is sorted.
WORKING_ARRAYS = 4


def as_fill(number: Any, dtype: torch.dtype) -> complex:
    """`number` in `dtype`, or torch's error where it is no number or does not fit."""

    def cast() -> Tensor:
        element = torch.empty(1, dtype=dtype, device=arrays.CPU)
        element[0] = number
        return element

    return evaluate(cast)


def reset(tensor: SparseTensor, entries: Tensor, number: complex) -> SparseTensor:
    values = values_of(tensor)
    return wrap(tensor._pattern, torch.where(entries, values.new_full((), number), values), tensor.fill_value)


def fitted_shape(value: Tensor, shape: Shape) -> Shape:
    """The value's shape without the leading 1s that the region lacks, having checked that it broadcasts there."""
    own = tuple(value.shape)
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(value.shape)} cannot be broadcast to indexing result "
            f"of shape {list(shape)}"
        )
    return own


def spread_over(value: Tensor, shape: Shape) -> SparseTensor:
    """The value broadcast to a region, in COO. A dense one has every position stored."""
    own = fitted_shape(value, shape)
    if isinstance(value, SparseTensor):
        squeezed, first = reshape(value._pattern, own, "coo")
        pattern, then = broadcast(squeezed, shape, "coo")
        return rearranged(value, pattern, follow(first, then), distinct=False)
    count = math.prod(shape)
    arrays.require_memory(8 * WORKING_ARRAYS * len(shape) * count, value.device, f"storing a region of shape {shape}")
    offsets = torch.arange(count, device=value.device)
    coords = backend_for(offsets, count).unravel(offsets, shape, torch.int64)
    return wrap(Pattern("coo", shape, coords), value.reshape(own).expand(shape).flatten())


def _put(input: SparseTensor, selection: Selection, value: Tensor, accumulate: bool) -> SparseTensor:
    shape, format, is_sparse = input._pattern.shape, input.format, isinstance(value, SparseTensor)
    if accumulate:
        require_zero_fill("adding to a part of a SparseTensor", value)
    elif isinstance(value, SparseTensor) and not is_same_fill(value.fill_value, input.fill_value):
        raise ValueError(
            f"the result would need two fills, the target's {input.fill_value} and the value's {value.fill_value}: "
            "assign value.to_dense(), which stores the whole region"
        )
    entries = spread_over(value, selection.shape)
    coords, values = entries._pattern.coords().long(), values_of(entries)
    if not accumulate and selection.block is not None:
        kept = is_last(coords, selection, shape).nonzero()[:, 0]
        coords, values = coords[:, kept], gather(values, kept, distinct=True)
    new = assemble(placed(coords, selection, shape), values, shape, format)
    if accumulate:
        return torch.add(input, new)  # type: ignore[return-value]
    old = keep_entries(input, ~covered(input._pattern, selection)) if is_sparse else input
    pattern, (from_old, from_new) = union([old._pattern, new._pattern], shape, format)
    # The old values stay in the graph even when all are overwritten, so that their gradient is 0 and not missing.
    stays = values.new_zeros((), dtype=torch.bool) if from_new is None else from_new < 0
    before = gather(values_of(old), from_old, distinct=True, fill=0)
    after = gather(values_of(new), from_new, distinct=True, fill=0)
    return wrap(pattern, torch.where(stays, before, after), input.fill_value)


def assigned(input: Tensor, key: Any, value: Any, accumulate: bool = False) -> Tensor:
    """A copy of `input` after `input[key] = value`, or after adding `value` at every mention of a position."""
    assert isinstance(input, SparseTensor)
    selection, own = parse(key, input._pattern), input._stored
    if not isinstance(value, Tensor):
        number = as_fill(value, own.dtype)
        if is_same_fill(number, input.fill_value) and not accumulate:
            return reset(input, covered(input._pattern, selection), number)
        value = own.new_full((), number)
    return _put(input, selection, adopted([value])[0].to(own.device, own.dtype), accumulate)


def check_source(name: str, input: Tensor, source: Tensor) -> None:
    if source.dim():
        checks.check_same_device(input, source)
    if input.dtype != source.dtype:
        raise RuntimeError(
            f"{name} requires the source and destination dtypes match, got {input.dtype} for the destination "
            f"and {source.dtype} for the source: convert it with .to()"
        )


def _is_mask_for(input: Tensor, mask: Tensor) -> bool:
    return mask.dtype == torch.bool and mask.shape == input.shape and mask.device == input.device


def _after_setitem(input: SparseTensor, key: tuple[Any, ...], value: Any) -> Tensor:
    """Assignments to everything, and through a sparse mask, can change the fill rather than store a region."""
    pattern, dtype = input._pattern, input.dtype
    is_everything = all(item is ... or (type(item) is slice and item == ALL) for item in key)
    if isinstance(value, Tensor):
        is_filling = value.numel() == 1 and any(getattr(item, "dtype", None) in MASKS for item in key)
        if value.dtype != dtype and not is_filling and parse(key, pattern).block is not None:
            check_source("Index put", input, value)
        if is_everything and isinstance(value, SparseTensor):
            return spread_over(value, parse(key, pattern).shape)
    elif is_everything:
        parse(key, pattern)
        return torch.fill(input, as_fill(value, dtype))
    elif len(key) == 1 and isinstance(mask := key[0], SparseTensor) and _is_mask_for(input, mask):
        number = as_fill(value, dtype)
        if is_same_fill(number, input.fill_value):
            return reset(input, values_at(mask, pattern), number)
        return input.masked_fill(mask, number)
    return assigned(input, key, value)


@implements(Tensor.__setitem__)
def setitem(target: Tensor, key: Any, value: Any) -> None:
    if not isinstance(target, SparseTensor):
        target[densified_all(key)] = densified(value)
        return
    old = before_write(target, value)
    overwrite(target, _after_setitem(old, as_tuple(key), old if value is target else value))  # type: ignore[arg-type]
