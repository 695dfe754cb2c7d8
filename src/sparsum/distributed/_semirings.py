"""Products under a semiring. Each element of the result is reduced on one rank, by the serial code.

Fetched rows keep their order, so of the terms that tie, the one that wins is the serial program's.
"""

from typing import Any

from sparsum._einsum import matmul as serial_matmul
from sparsum._einsum import plan as serial
from sparsum._einsum.equation import Equation, parse
from sparsum._einsum.semiring import checked_semiring
from sparsum._tensor import SparseTensor
from sparsum.distributed._array import Distributed
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._einsum import Contraction, as_operand
from sparsum.distributed._products import split_along
from sparsum.distributed._types import Compressed, DCOO_tensor, Sparse, TransposedDNDarray, from_blocks


def _with_leader(equation: Equation, operands: list[Any]) -> int | None:
    """The operand that divides the work, once it is split along a label of the result. A sparse one comes first."""
    some = next(x for x in operands if isinstance(x, Distributed))._partition
    for number in sorted(range(len(operands)), key=lambda n: not isinstance(operands[n], Sparse | SparseTensor)):
        x, labels = operands[number], equation.inputs[number]
        kept = [
            axis for axis, label in enumerate(labels) if label in set(equation.spanned(number)) & {*equation.output}
        ]
        if isinstance(x, Distributed) and x._axis in kept:
            return number
        if kept and isinstance(x, Compressed):
            operands[number] = x._laid_out(kept[0], x._other_partition)
            return number
        if kept and isinstance(x, SparseTensor) and x.ndim == 2:
            operands[number] = split_along(x, kept[0], some.for_extent(x.shape[kept[0]]))
            return number
    return None


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles(serial.einsum)
def einsum(_: Function, text: str, *given: Any, semiring: str) -> Distributed:
    operands = list(map(as_operand, given))
    checked_semiring(semiring, [x._block if isinstance(x, Distributed) else x for x in operands])
    equation = parse(text, [tuple(x.shape) for x in operands])
    name = f"the product {str(equation)!r} under a semiring"
    if len(operands) > 2:  # Each rank would choose its own path, and the path settles ties.
        raise unsupported(name, "with a distributed array among more than two operands")
    for x, labels in zip(operands, equation.inputs, strict=True):
        if isinstance(x, Distributed) and x.shape[x._axis] != equation.sizes[labels[x._axis]]:
            raise unsupported(name, "with an array that is broadcast along its split axis")
    if (leader := _with_leader(equation, operands)) is None:
        raise unsupported(name, "where it sums over the split axis")
    contraction = Contraction(equation, operands, leader)
    axis = equation.output.index(contraction.label)
    if (axis and len(equation.output) > 2) or any(label in equation.output for label in contraction.owners):
        raise unsupported(name, "where the result keeps a split label after its first")
    part = serial.einsum(text, *map(contraction.block_of, range(len(operands))), semiring=semiring)
    return from_blocks(part, contraction.partition, axis)


@TransposedDNDarray._taken_by
@handles(serial_matmul.matmul)
def matmul(function: Function, a: Any, b: Any, *, semiring: str, topk: int | None) -> Distributed:
    a, b = as_operand(a), as_operand(b)
    if topk is not None or a.ndim > 2 or b.ndim > 2:
        raise unsupported("sparsum.matmul", "with topk=, or on batches under a semiring, for a distributed array")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[0]:
        raise RuntimeError(
            f"the shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied: "
            "the first's last dimension must match the second's rows"
        )
    if a.dtype != b.dtype:
        raise RuntimeError(f"matmul needs one dtype, but got {a.dtype} and {b.dtype}: convert one with .to(dtype)")
    rows, columns = "i" * (a.ndim - 1), "k" * (b.ndim - 1)
    return einsum(function, f"{rows}j,j{columns}->{rows}{columns}", a, b, semiring=semiring)
