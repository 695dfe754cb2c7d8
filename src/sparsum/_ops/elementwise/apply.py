"""Applying any elementwise function: line the operands up on one pattern, then call torch on values and on fills."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels import arrays
from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified
from sparsum._ops.create.construct import asarray
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import Source, check_element_count, format_for
from sparsum._pattern.combine import intersection, union
from sparsum._tensor import SparseTensor, unpacked, values_at, values_of, wrap
from sparsum._tensor.fill import as_element, evaluate
from sparsum._torch import autocast_is_on, is_view

Function = Callable[..., Tensor]

_CONSTANTS = frozenset({bool, int, float, complex, str, NoneType})
# Working out a fill takes longer than the function does on a few thousand entries, so this many are remembered.
MOST_FILLS = 1024
_fills: dict[Hashable, complex | None] = {}


def is_dense(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not isinstance(operand, SparseTensor)


def has_zero_fill(operand: Any) -> bool:
    return isinstance(operand, SparseTensor) and operand.fill_value == 0


def adopted(operands: Sequence[Any]) -> list[Any]:
    """The operands, with torch's own sparse tensors turned into ours."""
    return [asarray(x) if is_dense(x) and x.layout is not torch.strided else x for x in operands]


def _shape_of(tensor: Tensor) -> Shape:
    return tensor._pattern.shape if isinstance(tensor, SparseTensor) else tuple(tensor.shape)


def broadcast_shape(operands: Sequence[Any]) -> Shape:
    """The result's shape, having checked that the operands' shapes and devices go together."""
    shapes, placed = [], []
    for x in operands:
        if isinstance(x, Tensor):
            shapes.append(_shape_of(x))
            if (stored := x._stored if isinstance(x, SparseTensor) else x).dim() or not stored.is_cpu:
                placed.append(stored)
    checks.check_same_device(*placed)
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if shape[dim] != 1:
                if result[dim] != 1 and result[dim] != shape[dim]:
                    raise RuntimeError(
                        f"the shapes {' and '.join(map(str, shapes))} do not broadcast: size {result[dim]} must match "
                        f"size {shape[dim]} at dimension {len(result) + dim}"
                    )
                result[dim] = shape[dim]
    check_element_count(result)
    return tuple(result)


def _lined_up(operand: Any, pattern: Pattern, sources: dict[int, Source]) -> Any:
    """An operand's elements at the pattern's entries. Beside larger operands a 0-d one stays so, for promotion."""
    if not isinstance(operand, Tensor):
        return operand
    shape = _shape_of(operand)
    if pattern.shape and not shape:
        return densified(operand)
    if id(operand) not in sources:
        return values_at(operand, pattern)
    assert isinstance(operand, SparseTensor)
    return gather(values_of(operand), sources[id(operand)], distinct=shape == pattern.shape, fill=operand.fill_value)


def _alike(function: Function, operands: Sequence[Any], has_fill: bool) -> SparseTensor | None:
    """The result where all operands but plain numbers and options lie on one pattern, and need no lining up."""
    for x in operands:
        if type(x) not in _CONSTANTS and type(x) is not SparseTensor:
            return None
    pattern, key, lined_up = None, [function, torch.get_default_dtype()], list(operands)
    for at, x in enumerate(operands):
        if type(x) is SparseTensor:
            own, lined_up[at], own_fill = unpacked(x)
            if not (pattern is None or pattern is own or pattern.is_same(own)):
                return None
            pattern = own
            key += repr(own_fill), lined_up[at].dtype, not own.shape
        else:
            key.append(repr(x))  # Text keeps 0.0 from -0.0, and 1 from True.
    if pattern is None:
        return None
    values = _applied(function, lined_up)
    if not has_fill:
        return wrap(pattern, values)
    if (fill := _fills.get(found := tuple(key))) is None or autocast_is_on():
        fill = fill_of(function, operands, pattern)
        # A closure or a partial function is made anew for each call, and may hold tensors.
        is_lasting = type(function) is not functools.partial and not getattr(function, "__closure__", None)
        if is_lasting and not autocast_is_on():
            if len(_fills) >= MOST_FILLS:
                _fills.clear()
            _fills[found] = fill
    return wrap(pattern, values, fill)


def _applied(function: Function, lined_up: list[Any]) -> Tensor:
    values = function(*lined_up)
    # Some functions, such as `positive` and `real`, hand back their argument or a view of it.
    return values.clone() if is_view(values) or id(values) in map(id, lined_up) else values


def on_entries(
    function: Function, operands: Sequence[Any], leaders: Sequence[SparseTensor], intersect: bool
) -> tuple[Pattern, Tensor]:
    """The union or intersection of the leaders' patterns, and the function's values there."""
    shape = broadcast_shape(operands)
    format = format_for(shape, next(x for x in operands if isinstance(x, SparseTensor))._pattern)
    pattern, found = (intersection if intersect else union)([x._pattern for x in leaders], shape, format)
    sources = dict(zip(map(id, leaders), found, strict=True))
    return pattern, _applied(function, [_lined_up(x, pattern, sources) for x in operands])


def fill_of(function: Function, operands: Sequence[Any], pattern: Pattern) -> complex | None:
    """The function of the operands' fills. Any dense operand is 0-d."""

    def element(x: Any) -> Any:
        if isinstance(x, SparseTensor):
            return as_element(x.fill_value, x._stored.dtype, len(x._pattern.shape))
        return x.detach().cpu() if isinstance(x, Tensor) else x

    if any(is_dense(x) and type(x) not in (Tensor, torch.nn.Parameter) for x in operands) or any(
        isinstance(x, torch.SymInt | torch.SymFloat) for x in operands
    ):
        raise NotImplementedError("a fill that depends on a traced value cannot be compiled")
    try:
        return evaluate(lambda: function(*map(element, operands)))
    except RuntimeError:
        # An integer divided by a fill of 0 is no error where no position holds that fill.
        if pattern.nnz == pattern.numel:
            return None
        raise


def densely(function: Function, operands: Sequence[Any]) -> Tensor:
    shape = broadcast_shape(operands)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    arrays.require_dense(shape, max(x.element_size() for x in tensors), tensors[0].device)
    return function(*map(densified, operands))


def everywhere(function: Function, *operands: Any, scalar_tensors: bool = False) -> Tensor:
    """A function that can change every element: dense if any operand is, and otherwise sparse with a new fill.

    With `scalar_tensors`, a dense 0-d operand counts as a number.
    """
    if (result := _alike(function, operands, has_fill=True)) is not None:
        return result
    given = adopted(operands)
    if any(is_dense(x) and (x.dim() or not scalar_tensors) for x in given):
        return densely(function, given)
    pattern, values = on_entries(function, given, [x for x in given if isinstance(x, SparseTensor)], intersect=False)
    return wrap(pattern, values, fill_of(function, given, pattern))


def annihilating(function: Function, *operands: Any, factors: slice = slice(None)) -> Tensor:
    """A function that is 0 wherever one of `operands[factors]` has an unstored zero, whatever the others hold."""
    if any(map(has_zero_fill, operands[factors])) and (result := _alike(function, operands, False)) is not None:
        return result
    given = adopted(operands)
    zeros = [x for x in given[factors] if has_zero_fill(x)]
    return wrap(*on_entries(function, given, zeros, intersect=True)) if zeros else everywhere(function, *given)
