"""The four arithmetic operations, and their fused forms."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import is_positive_zero
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import backend_for
from sparsum._ops.common.convert import to_format
from sparsum._ops.common.precision import WIDER
from sparsum._ops.elementwise.apply import Function, adopted, annihilating, everywhere, has_zero_fill
from sparsum._pattern.combine import is_equal, merge_operands, merged_pattern
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.dispatch import FUNCTIONS
from sparsum._tensor.mutation import in_place

FUSED_DTYPES = (torch.float32, torch.float64)


def _plain_sum(a: SparseTensor, b: SparseTensor) -> SparseTensor | None:
    """A + B in one pass where the two are alike and no derivative needs to know where each entry came from."""
    p, q, x, y = a._pattern, b._pattern, a._stored, b._stored
    if p.is_same(q):
        return None
    if p.shape != q.shape or (p.format == "coo") != (q.format == "coo") or x.dtype != y.dtype or x.device != y.device:
        return None
    if not (x.dtype in FUSED_DTYPES and is_positive_zero(a.fill_value) and is_positive_zero(b.fill_value)):
        return None
    x, y = values_of(a), values_of(b)
    if is_differentiated(x, y) or p.store.traced:
        return None
    if p.format != q.format:
        return _plain_sum(a, to_format(b, p.format))
    if is_equal(p, q):
        return wrap(p, x + y)
    first, second, columns = merge_operands(p, q)
    ptr, idx, values = backend_for(x, p.nnz + q.nnz).merge_add(*first, x, *second, y, columns)
    return wrap(p if len(idx) == p.nnz else merged_pattern(p, ptr, idx), values)


def _scaled_sum(function: Function, input: Any, other: Any, alpha: Any) -> Tensor:
    is_plain = type(alpha) is int and alpha == 1
    return everywhere(function if is_plain else functools.partial(function, alpha=alpha), input, other)


@implements("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    if (
        type(alpha) is int
        and alpha == 1
        and type(input) is type(other) is SparseTensor
        and (total := _plain_sum(input, other)) is not None
    ):
        return total
    return _scaled_sum(torch.add, input, other, alpha)


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _scaled_sum(torch.sub, input, other, alpha)


@implements("mul", "multiply")
def mul(input: Any, other: Any) -> Tensor:
    return annihilating(torch.mul, input, other)


@implements("div", "divide", "true_divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        return everywhere(functools.partial(torch.div, rounding_mode=rounding_mode), input, other)
    return annihilating(torch.div, input, other, factors=slice(1))


def _add_term(function: Function, term: Function, factors: slice, *operands: Any, value: Any) -> Tensor:
    """input + value * term(tensor1, tensor2), where an unstored zero among the `factors` annihilates the term."""
    input, *pair = operands
    if not any(map(has_zero_fill, adopted(pair)[factors])):
        return everywhere(lambda *args: function(*args[:3], value=args[3]), *operands, value)
    # All three operands decide the dtype, and the term must not be rounded or overflow before it is reached.
    probes = [torch.ones((1,) * min(x.dim(), 1), dtype=x.dtype, device=x.device) for x in operands]
    dtype = function(*probes, value=value).dtype
    working = WIDER.get(dtype, dtype)
    scaled = term(*(x.to(working) for x in pair))
    if not (isinstance(value, Tensor) or dtype.is_floating_point or dtype.is_complex):
        value = int(value)
    return add(input.to(working), mul(scaled, value)).to(dtype)


@implements("addcmul")
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return _add_term(torch.addcmul, mul, slice(None), input, tensor1, tensor2, value=value)


@implements("addcdiv")
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return _add_term(torch.addcdiv, div, slice(1), input, tensor1, tensor2, value=value)


for _name in ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "addcmul", "addcdiv"):
    implements(f"{_name}_")(in_place(FUNCTIONS[getattr(torch, _name)]))
