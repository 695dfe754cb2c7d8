"""Elementwise functions: bring each operand to one partition, and call the function on the blocks."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._ops.elementwise import pointwise
from sparsum._tensor import SparseTensor, operators, wrap
from sparsum._tensor.dispatch import spellings
from sparsum._tensor.fill import checked_fill
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block, shared
from sparsum.distributed._comm import on_all_ranks
from sparsum.distributed._dispatch import HANDLERS, Function, handles, unsupported
from sparsum.distributed._halo_products import at_entries
from sparsum.distributed._redistribute import whole_rows
from sparsum.distributed._types import Compressed, DCOO_tensor, DNDarray, Sparse, from_blocks

ARITHMETIC = "add sub subtract mul multiply div divide true_divide addcmul addcdiv masked_fill fill zero copy"


def _named(names: str) -> set[Function]:
    return {function for name in names.split() for function in spellings(name)}


_PRODUCTS = {operator.mul, operator.imul, *_named("mul multiply mul_ multiply_")}
_QUOTIENTS = {operator.truediv, operator.itruediv, *_named("div divide true_divide div_ divide_ true_divide_")}
_DIVISIONS = {
    *(operator.floordiv, operator.ifloordiv, operator.mod, operator.imod, Tensor.__floordiv__, Tensor.__mod__),
    *_named("floor_divide floor_divide_ remainder remainder_ fmod fmod_"),
}


def _may_fail_on_values(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether torch checks the elements, so that one block may raise and another not."""
    if function not in _DIVISIONS and not kwargs.get("rounding_mode"):
        return function is functional.binary_cross_entropy
    divisor = args[1] if len(args) > 1 else kwargs.get("other")
    has_floats = any(x.dtype.is_floating_point for x in (*args, divisor) if isinstance(x, Distributed | Tensor))
    return not has_floats and (isinstance(divisor, Distributed | Tensor) or divisor == 0)


def _result_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    shapes = {tuple(x.shape) for x in operands if isinstance(x, Distributed | Tensor)}
    try:
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise RuntimeError(f"the shapes {' and '.join(map(str, sorted(shapes)))} do not broadcast") from None


def check_ranks(function: Any, operands: Sequence[Any], shape: tuple[int, ...]) -> None:
    if any(isinstance(x, Sparse) and x.ndim != len(shape) for x in operands):
        raise unsupported(function, f"for a distributed sparse operand and a result of more dimensions, {shape}")


def _can_lead(x: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(x, Distributed) and x.ndim == len(shape) and x.shape[x._axis] == shape[x._axis]


def _whole(x: Any) -> Any:
    return x.gather() if isinstance(x, Distributed) else asarray(x) if is_foreign_sparse(x) else x


class Blocks:
    """Cuts operands as `lead` is cut, and notes whether a sparse result must have its pattern."""

    def __init__(self, lead: Distributed, shape: tuple[int, ...]) -> None:
        self.lead, self.shape = lead, shape
        self.structure = lead._structure if isinstance(lead, Sparse) and lead.shape == shape else None

    def of(self, x: Any) -> Any:
        if not isinstance(x, Distributed | Tensor):
            return x
        axis, partition = self.lead._axis, self.lead._partition
        own_axis = axis - len(self.shape) + x.ndim
        is_cut = own_axis >= 0 and x.shape[own_axis] == self.shape[axis]
        if isinstance(x, Sparse) and is_cut:
            x = x._laid_out(axis, partition)
            self.structure = self.structure if x._structure is self.structure else None
            return x._block
        if isinstance(x, DNDarray) and is_cut:
            return whole_rows(x._block.T, x._partition, partition).T if own_axis else x._on(partition)
        # An operand that is broadcast along the cut is needed whole, and is no larger than a block of the result.
        whole = _whole(x)
        self.structure = None if isinstance(whole, SparseTensor) else self.structure
        return own_block(partition, whole, own_axis) if is_cut else shared(partition.comm, whole)

    def of_scales(self, scales: DNDarray) -> SparseTensor:
        """A factor for each line across the cut, at the lead's entries. Only those that are needed travel."""
        assert isinstance(self.lead, Compressed)
        values = at_entries(self.lead, scales)
        return wrap(self.lead._block._pattern, values, checked_fill(1, values.dtype))

    def lies_across(self, x: DNDarray) -> bool:
        """Whether `x` has one element for each line across the cut."""
        lead = self.lead
        return lead.shape == self.shape and x.shape == ((lead.shape[0], 1) if lead._axis else lead.shape[1:])

    def scales_across(self, x: Any) -> bool:
        lead = self.lead
        return isinstance(lead, Compressed) and isinstance(x, DNDarray) and lead.fill_value == 0 and self.lies_across(x)

    def call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        scales = (function in _PRODUCTS or (function in _QUOTIENTS and args[0] is self.lead)) and not kwargs
        blocks = [self.of_scales(x) if scales and self.scales_across(x) else self.of(x) for x in args]
        options = {name: self.of(x) for name, x in kwargs.items()}
        if _may_fail_on_values(function, args, kwargs):
            return on_all_ranks(self.lead._partition.comm, lambda: function(*blocks, **options))
        return function(*blocks, **options)


@DCOO_tensor._taken_by
def elementwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    """The result is cut as the first sparse operand is, or else as the first dense one."""
    operands = (*args, *kwargs.values())
    shape = _result_shape(operands)
    leads = sorted((x for x in operands if _can_lead(x, shape)), key=lambda x: not isinstance(x, Sparse))
    check_ranks(function, operands, shape)
    if not leads:  # The split operands are only broadcast over a replicated one.
        return function(*map(_whole, args), **{name: _whole(x) for name, x in kwargs.items()})
    blocks = Blocks(leads[0], shape)
    result = blocks.call(function, args, kwargs)
    return from_blocks(result, leads[0]._partition, leads[0]._axis, blocks.structure)


@DCOO_tensor._taken_by
def in_place(function: Function, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, Distributed):
        raise unsupported(function, "for writing split data to a replicated tensor")
    shape = _result_shape((target, *args, *kwargs.values()))
    if shape != target.shape:
        raise RuntimeError(f"the result's shape {shape} differs from the shape {tuple(target.shape)} that it writes to")
    check_ranks(function, (*args, *kwargs.values()), shape)
    blocks = Blocks(target, shape)
    blocks.call(function, (target, *args), kwargs)
    if isinstance(target, Sparse) and blocks.structure is None:
        target._note_new_pattern()
    return target


def _register(names: str, *owners: Any, writing: str = "{}_") -> None:
    for name in names.split():
        for owner in owners:
            for spelling, handler in ((name, elementwise), (writing.format(name.strip("_")), in_place)):
                if function := getattr(owner, spelling, None):
                    HANDLERS[function] = handler


_register(f"{pointwise.GENERAL} {pointwise.COMPARISONS} {pointwise.CONJUNCTIONS} {ARITHMETIC}", torch, Tensor)
_register(pointwise.SPECIAL, torch.special)
_register(pointwise.ACTIVATIONS, functional)
for _symbol in {*operators.BINARY, *operators.COMPARISONS, *operators.UNARY} - {"matmul"}:
    _register(f"__{_symbol}__", operator, Tensor, writing="__i{}__")
handles(Tensor.where, "conj", "positive", torch.real, torch.imag)(elementwise)


@DCOO_tensor._taken_by
@handles(torch.where)
def where(function: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise unsupported(function, "with one argument on a distributed array")
    return elementwise(function, *args, **kwargs)
