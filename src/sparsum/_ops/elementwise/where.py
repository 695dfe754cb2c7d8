"""Choosing between elements, and comparing whole tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.create.construct import asarray
from sparsum._ops.elementwise.apply import Function, adopted, everywhere, fill_of, is_dense, on_entries
from sparsum._tensor import SparseTensor, implements, values_at, wrap
from sparsum._tensor.fill import is_same_fill
from sparsum._tensor.mutation import in_place


def _select(function: Function, condition: Any, a: Any, b: Any) -> Tensor:
    """`function(condition, a, b)` picks from a and b. A dense condition keeps it sparse if their fills agree."""
    condition, *choices = operands = adopted([condition, a, b])
    if not is_dense(condition) or any(map(is_dense, choices)):
        return everywhere(function, *operands)
    leaders = [x for x in choices if isinstance(x, SparseTensor)]
    pattern = leaders[0]._pattern
    first, second = (
        fill_of(lambda *pair, flag=flag: function(torch.tensor(flag, device="cpu"), *pair), choices, pattern)
        for flag in (True, False)
    )
    if not is_same_fill(first, second):
        return everywhere(function, *operands)
    return wrap(*on_entries(function, operands, leaders, intersect=False), first)


@implements(torch.where)
def where(condition: Tensor, input: Any = None, other: Any = None, *, self: Any = None) -> Any:
    if other is None:
        return torch.nonzero(condition, as_tuple=True)
    return _select(torch.where, condition, self if input is None else input, other)


implements(Tensor.where)(lambda input, condition, other: where(condition, input, other))


@implements("masked_fill")
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.dim():
        raise RuntimeError(
            f"masked_fill only supports a 0-dimensional value tensor, but got {value.dim()} dimension(s)"
        )

    def fill(mask: Tensor, input: Tensor, value: Any) -> Tensor:
        # With 0-d operands throughout, the value arrives lined up like them.
        if isinstance(value, Tensor) and value.dim():
            return torch.where(mask, value.to(input.dtype), input)
        return input.masked_fill(mask, value)

    return _select(fill, mask, input, value)


implements("masked_fill_")(in_place(masked_fill))


@implements(Tensor.sparse_mask)
def sparse_mask(input: Tensor, mask: Tensor) -> SparseTensor:
    if is_dense(mask) and mask.layout == torch.strided:
        raise RuntimeError("sparse_mask needs a sparse mask: convert it with sparsum.asarray(mask)")
    if not checks.broadcasts_to(input.shape, mask.shape):
        raise RuntimeError(
            f"sparse_mask needs a shape that broadcasts to the mask's, {tuple(mask.shape)}, but got "
            f"{tuple(input.shape)}: for one value a row, pass t[:, None]"
        )
    checks.check_same_device(input, mask)
    pattern = asarray(mask)._pattern
    return wrap(pattern, values_at(input, pattern).clone(memory_format=torch.contiguous_format))


def _holds_everywhere(compare: Function, a: Tensor, b: Tensor) -> bool:
    found = everywhere(compare, a, b, scalar_tensors=True)
    if not isinstance(found, SparseTensor):
        return bool(found.all())
    return bool(found._stored.all()) and (found.fill_value or found.nnz == found.numel())


@implements("allclose")
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return _holds_everywhere(functools.partial(torch.isclose, rtol=rtol, atol=atol, equal_nan=equal_nan), input, other)


@implements("equal")
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and _holds_everywhere(torch.eq, input, other)
