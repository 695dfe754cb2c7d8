"""The four arithmetic operations, and their fused forms."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import is_positive_zero
from sparsum._autograd.primitive import is_differentiated
from sparsum._kernels import backend_for
from sparsum._ops.common.convert import to_format
from sparsum._ops.common.precision import WIDER, widened
from sparsum._ops.elementwise.apply import Function, adopted, annihilating, everywhere, has_zero_fill
from sparsum._pattern.combine import is_known_equal, merge_operands, merged_pattern, note_equal
from sparsum._tensor import SparseTensor, implements, unpacked, wrap
from sparsum._tensor.dispatch import FUNCTIONS
from sparsum._tensor.mutation import in_place

FUSED_DTYPES = (torch.float32, torch.float64)


def _plain_sum(a: SparseTensor, b: SparseTensor) -> SparseTensor | None:
    """A + B in one pass, where the two are alike or no derivative needs to know where each entry came from."""
    p, x, a_fill = unpacked(a)
    q, y, b_fill = (p, x, a_fill) if b is a else unpacked(b)
    if x.dtype not in FUSED_DTYPES or x.dtype is not y.dtype or a_fill or b_fill:
        return None
    if p is q:
        return wrap(p, x + y, a_fill + b_fill)
    if p.shape != q.shape or p.store.traced or (p.format == "coo") != (q.format == "coo") or x.device != y.device:
        return None
    if is_differentiated(x, y) or not (is_positive_zero(a_fill) and is_positive_zero(b_fill)):
        return None
    if p.format != q.format:
        return _plain_sum(a, to_format(b, p.format))
    if is_known_equal(p, q):
        return wrap(p, x + y, 0.0)
    first, second, columns = merge_operands(p, q)
    ptr, idx, values = backend_for(x, p.nnz + q.nnz).merge_add(*first, x, *second, y, columns)
    if idx.shape[0] == p.nnz == q.nnz:
        note_equal(p, q)
    return wrap(p if idx.shape[0] == p.nnz else merged_pattern(p, ptr, idx), values, 0.0)


def _scaling(function: Function, alpha: Any, input: Any, other: Any) -> Tensor:
    """On the last few elements of an array, torch rounds alpha * other to a half float, which may overflow."""
    if (dtype := torch.result_type(input, other)) not in WIDER:
        return function(input, other, alpha=alpha)
    return function(*(widened(x) if isinstance(x, Tensor) else x for x in (input, other)), alpha=alpha).to(dtype)


@implements("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    if type(alpha) is not int or alpha != 1:
        return everywhere(functools.partial(_scaling, torch.add, alpha), input, other)
    total = _plain_sum(input, other) if type(input) is type(other) is SparseTensor else None
    return everywhere(torch.add, input, other) if total is None else total


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    is_plain = type(alpha) is int and alpha == 1
    return everywhere(torch.sub if is_plain else functools.partial(_scaling, torch.sub, alpha), input, other)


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
