"""einsum with the work divided along one label: the split axis of the lead, which is the first sparse split operand.

Operands that have this label are cut as the lead is. An operand that is split along another of the lead's labels sends
each rank the rows that its entries name, and that label is renumbered to those rows. Each rank then runs the serial
einsum on its blocks. If the split label is summed, so are the ranks' results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._einsum import plan as serial
from sparsum._einsum.equation import Equation, parse
from sparsum._kernels import arrays
from sparsum._ops.common import checks
from sparsum._ops.common.precision import widened
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._pattern import Pattern, Shape
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum._tensor.fill import require_zero_fill
from sparsum.distributed import _redistribute as redistribute
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block, shared, total
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._fetch import fetched, summed_onto_owners
from sparsum.distributed._halo import Request, request
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed, DCOO_tensor, DNDarray, Sparse, TransposedDNDarray, from_blocks


class _Named(NamedTuple):
    """The global indices along a label that the lead's block names, sorted, and the request for those rows."""

    indices: Tensor
    request: Request


def _axes(labels: str, label: str) -> Shape:
    return tuple(axis for axis, own in enumerate(labels) if own == label)


def _with_coords(pattern: Pattern, shape: list[int], replaced: dict[int, Tensor]) -> Pattern:
    """The same entries, with other coordinates along some axes. The order must stay as it is."""
    if not replaced:
        return pattern
    if pattern.format != "coo" and pattern.major not in replaced:
        ptr, dtype = pattern.arrays[0], arrays.index_dtype_for(pattern.nnz, *shape)
        return Pattern(pattern.format, shape, ptr.to(dtype), replaced[1 - pattern.major].to(dtype))
    coords = [replaced.get(axis, pattern.coordinate(axis)).long() for axis in range(len(shape))]
    return Pattern.from_sorted(torch.stack(coords), shape, pattern.format)


def _renumbering(pattern: Pattern, owners: tuple[tuple[Shape, Partition], ...]) -> tuple[Pattern | None, list[_Named]]:
    """The pattern with each group of axes numbered by the indices that occur there, and those indices.

    None stands for the pattern itself, whose cache holds this result.
    """
    shape, replaced, named = list(pattern.shape), {}, []
    for axes, partition in owners:
        indices, places = pattern.coords(axes).unique(return_inverse=True)
        named.append(_Named(indices.long(), request(partition, indices.long())))
        if len(indices) < partition.extent:
            for axis, coordinate in zip(axes, places, strict=True):
                shape[axis], replaced[axis] = len(indices), coordinate
    return _with_coords(pattern, shape, replaced) if replaced else None, named


class Contraction:
    def __init__(self, equation: Equation, operands: list[Any], leader: int) -> None:
        self.equation, self.operands, self.leader = equation, operands, leader
        self.lead: Distributed = operands[leader]
        self.partition, self.label = self.lead._partition, equation.inputs[leader][self.lead._axis]
        self.is_sparse = equation.has_sparse_result([isinstance(x, Sparse | SparseTensor) for x in operands])
        # The labels along which the lead's entries name rows of other ranks, and who owns those rows.
        self.owners: dict[str, Partition] = {}
        for number, operand in enumerate(operands):
            if isinstance(operand, Distributed) and self.label not in equation.spanned(number):
                self._plan_fetch(number)
        first = equation.output[:1]
        if first and self.label not in equation.output and not self.is_sparse and first in self._named_labels():
            self.owners.setdefault(first, self.partition.for_extent(equation.sizes[first]))
        self.pattern, self.named = self._renumbered()
        # For each label that has been renumbered, the global index of each local one.
        self.indices = {x: indices for x, (indices, _) in self.named.items() if len(indices) < equation.sizes[x]}

    def refusal(self, case: str) -> NotImplementedError:
        return unsupported(f"einsum {str(self.equation)!r}", f"with the work split along {self.label!r}, since {case}")

    def _named_labels(self) -> str:
        return self.equation.spanned(self.leader) if isinstance(self.lead, Sparse) else ""

    def _plan_fetch(self, number: int) -> None:
        operand, labels = self.operands[number], self.equation.inputs[number]
        usable = set(self._named_labels()) & set(self.equation.spanned(number))
        if isinstance(operand, Compressed) and labels[operand._axis] not in usable:
            self.operands[number] = operand = operand._laid_out(1 - operand._axis, operand._other_partition)
        if labels[operand._axis] not in usable or isinstance(operand, DCOO_tensor):
            raise self.refusal(f"every rank would need all of operand {number}")
        self.owners.setdefault(labels[operand._axis], operand._partition)

    def _renumbered(self) -> tuple[Pattern | None, dict[str, _Named]]:
        if not self.owners:
            return None, {}
        lead, labels = self.lead, self.equation.inputs[self.leader]
        assert isinstance(lead, Sparse)
        lead._check_pattern()
        owners = sorted((_axes(labels, label), label) for label in self.owners)
        key = tuple((axes, self.owners[label]) for axes, label in owners)
        pattern, named = lead._structure.plan(
            ("einsum", lead._axis, key), lambda: _renumbering(lead._block._pattern, key)
        )
        return pattern, {label: found for (_, label), found in zip(owners, named, strict=True)}

    def _cut(self, operand: Any, labels: str) -> tuple[Tensor, int | None]:
        """This rank's block of an operand, and the axis along which it has been cut or fetched already."""
        partition = self.partition
        axes = [axis for axis in _axes(labels, self.label) if operand.shape[axis] == partition.extent]
        if not isinstance(operand, Distributed):
            return (
                (own_block(partition, operand, axes[0]), axes[0]) if axes else (shared(partition.comm, operand), None)
            )
        own = operand._axis
        if not axes:
            return self._fetch(operand, labels[own]), own
        if own in axes:
            return operand._laid_out(own, partition)._block if isinstance(operand, Sparse) else operand._on(
                partition
            ), own
        if isinstance(operand, Compressed):
            return operand._laid_out(axes[0], partition)._block, axes[0]
        if operand.ndim != 2:
            raise self.refusal(f"an operand with the labels {labels!r} is split along another")
        rows = redistribute.whole_rows(operand._block if own else operand._block.T, operand._partition, partition)
        return rows if own else rows.T, axes[0]

    def _fetch(self, operand: Distributed, label: str) -> Tensor:
        owners, asked, axis = self.owners[label], self.named[label].request, operand._axis
        if not isinstance(operand, Sparse):
            return fetched(asked, (owners.length,), operand._on(owners).movedim(axis, 0)).movedim(0, axis)
        matrix = operand._laid_out(axis, owners)
        rows = redistribute.sending_rows(matrix._rows, asked.route, asked.rows)(matrix._block)
        return rows.T if axis else rows

    def block_of(self, number: int) -> Tensor:
        operand, labels, sizes = self.operands[number], self.equation.inputs[number], self.equation.sizes
        block, done = self._cut(operand, labels)
        if number == self.leader and self.pattern is not None:
            block = redistribute.on_pattern(self.pattern, block)  # type: ignore[arg-type]
        for axis, label in enumerate(labels):
            if axis == done or operand.shape[axis] != sizes[label]:
                continue
            if label == self.label:
                block = block.narrow(axis, self.partition.start, self.partition.length)
            elif label in self.indices and number != self.leader:
                block = block.index_select(axis, self.indices[label])
        return block

    def _in_global_numbers(self, part: Tensor, first_axis: int) -> Tensor:
        """A rank's result with the renumbering undone, from `first_axis` on."""
        output, sizes = self.equation.output, self.equation.sizes
        named = {axis: self.indices[x] for axis, x in enumerate(output) if x in self.indices and axis >= first_axis}
        shape = list(part.shape)
        if not isinstance(part, SparseTensor):
            for axis, indices in named.items():
                shape[axis] = sizes[output[axis]]
                part = part.new_zeros(shape).index_copy(axis, indices, part)
            return part
        pattern = part._pattern
        if self.pattern is not None and pattern.is_same(self.pattern) and output == self.equation.inputs[self.leader]:
            return wrap(self.lead._block._pattern, values_of(part))  # type: ignore[attr-defined]
        shape = [sizes[output[axis]] if axis in named else size for axis, size in enumerate(shape)]
        replaced = {axis: indices[pattern.coordinate(axis)] for axis, indices in named.items()}
        return wrap(_with_coords(pattern, shape, replaced), values_of(part))

    def joined(self, part: Tensor) -> Any:
        """The result that the ranks' parts make up."""
        output, sizes, comm = self.equation.output, self.equation.sizes, self.partition.comm
        if self.label in output:
            if (axis := output.index(self.label)) and len(output) > 2:
                raise self.refusal("that label is not the result's first")
            return from_blocks(self._in_global_numbers(part, 0), self.partition, axis)
        if isinstance(part, SparseTensor):
            if not output:
                raise self.refusal("the result is a sparse scalar")
            terms = self._in_global_numbers(part, 0)
            rows = self.partition.for_extent(sizes[output[0]])
            summation = redistribute.Summation(terms._pattern.coords(), terms.shape, rows)  # type: ignore[attr-defined]
            return from_blocks(summation(values_of(terms)), rows)  # type: ignore[arg-type]
        if output[:1] not in self.named:
            return total(comm, widened(self._in_global_numbers(part, 0))).to(part.dtype)
        rows, asked = self.owners[output[0]], self.named[output[0]].request
        block = summed_onto_owners(asked, (rows.length,), widened(self._in_global_numbers(part, 1)))
        return DNDarray(block.to(part.dtype), rows)


def as_operand(x: Any) -> Any:
    if isinstance(x, Distributed | SparseTensor):
        return x
    return asarray(x) if is_foreign_sparse(x) else checks.as_dense(x, "an operand of einsum")


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles(torch.einsum)
def einsum(_: Function, text: str, *given: Any, optimize: Any = "auto") -> Any:
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = tuple(given[0])
    operands = list(map(as_operand, given))
    equation = parse(text, [tuple(x.shape) for x in operands])
    require_zero_fill("einsum", *operands)
    for number, (x, labels) in enumerate(zip(operands, equation.inputs, strict=True)):
        if isinstance(x, Distributed) and x.shape[x._axis] != equation.sizes[labels[x._axis]]:
            operands[number] = x.gather()  # Its one row is broadcast.
    split = [number for number, x in enumerate(operands) if isinstance(x, Distributed)]
    if not split:
        return serial.einsum(text, *operands, optimize=optimize)
    contraction = Contraction(equation, operands, min(split, key=lambda n: not isinstance(operands[n], Sparse)))
    blocks = [contraction.block_of(number) for number in range(len(operands))]
    return contraction.joined(serial.einsum(text, *blocks, optimize=optimize))
