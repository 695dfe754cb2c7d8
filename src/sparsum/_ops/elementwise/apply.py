"""Applying any elementwise function: line the operands up on one pattern, then call torch on values and on fills."""

from collections.abc import Callable, Sequence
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
from sparsum._tensor import SparseTensor, values_at, values_of, wrap
from sparsum._tensor.fill import as_element, evaluate
from sparsum._torch import is_view

Function = Callable[..., Tensor]


def is_dense(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not isinstance(operand, SparseTensor)


def has_zero_fill(operand: Any) -> bool:
    return isinstance(operand, SparseTensor) and operand.fill_value == 0


def adopted(operands: Sequence[Any]) -> list[Any]:
    """The operands, with torch's own sparse tensors turned into ours."""
    return [asarray(x) if is_dense(x) and x.layout != torch.strided else x for x in operands]


def _shape_of(tensor: Tensor) -> Shape:
    return tensor._pattern.shape if isinstance(tensor, SparseTensor) else tuple(tensor.shape)


def broadcast_shape(operands: Sequence[Any]) -> Shape:
    """The result's shape, having checked that the operands' shapes and devices go together."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shapes = [_shape_of(tensor) for tensor in tensors]
    if len(tensors) > 1:
        stored = [x._stored if isinstance(x, SparseTensor) else x for x in tensors]
        checks.check_same_device(*(x for x in stored if x.dim() or not x.is_cpu))
    if all(shape == shapes[0] for shape in shapes[1:]):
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


def on_entries(
    function: Function, operands: Sequence[Any], leaders: Sequence[SparseTensor], intersect: bool
) -> tuple[Pattern, Tensor]:
    """The union or intersection of the leaders' patterns, and the function's values there."""
    shape = broadcast_shape(operands)
    format = format_for(shape, next(x for x in operands if isinstance(x, SparseTensor))._pattern)
    pattern, found = (intersection if intersect else union)([x._pattern for x in leaders], shape, format)
    sources = dict(zip(map(id, leaders), found, strict=True))
    lined_up = [_lined_up(x, pattern, sources) for x in operands]
    values = function(*lined_up)
    # Some functions, such as `positive` and `real`, hand back their argument or a view of it.
    return pattern, values.clone() if is_view(values) or any(values is x for x in lined_up) else values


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
    size = torch.Size(shape).numel() * max(x.element_size() for x in tensors)
    arrays.require_memory(size, tensors[0].device, f"a dense result of shape {shape}")
    return function(*map(densified, operands))


def everywhere(function: Function, *operands: Any, scalar_tensors: bool = False) -> Tensor:
    """A function that can change every element: dense if any operand is, and otherwise sparse with a new fill.

    With `scalar_tensors`, a dense 0-d operand counts as a number.
    """
    given = adopted(operands)
    if any(is_dense(x) and (x.dim() or not scalar_tensors) for x in given):
        return densely(function, given)
    pattern, values = on_entries(function, given, [x for x in given if isinstance(x, SparseTensor)], intersect=False)
    return wrap(pattern, values, fill_of(function, given, pattern))


def annihilating(function: Function, *operands: Any, factors: slice = slice(None)) -> Tensor:
    """A function that is 0 wherever one of `operands[factors]` has an unstored zero, whatever the others hold."""
    given = adopted(operands)
    zeros = [x for x in given[factors] if has_zero_fill(x)]
    return wrap(*on_entries(function, given, zeros, intersect=True)) if zeros else everywhere(function, *given)
