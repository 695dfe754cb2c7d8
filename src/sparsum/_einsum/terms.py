"""Operands and intermediates as plain records, and the changes of form that several steps need."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from sparsum._autograd.contractions import Rows, entry_sums
from sparsum._autograd.moves import collect, combined, gather
from sparsum._einsum.equation import among, distinct, without
from sparsum._einsum.estimates import Node, volume
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import permute, project
from sparsum._pattern.derived import derived
from sparsum._pattern.heads import with_heads

Sizes = Mapping[str, int]


class Term(NamedTuple):
    """What a node stands for. A pattern is COO or CSR, and `values` then has its entries as a first dimension."""

    pattern: Pattern | None
    values: Tensor


def shape_of(labels: str, sizes: Sizes) -> Shape:
    return tuple(map(sizes.__getitem__, labels))


def dims_of(labels: str, within: str | None) -> Shape:
    return tuple(map((within or "").index, labels))


def tidied(term: Term, labels: str, sizes: Sizes) -> Term:
    """An operand without the dimensions that it broadcasts, and on its diagonal where a label repeats."""
    pattern, values = term
    shape = values.shape if pattern is None else pattern.shape
    spanned = [dim for dim, label in enumerate(labels) if shape[dim] == sizes[label]]
    if pattern is None:
        values, labels = values.reshape([shape[dim] for dim in spanned]), "".join(labels[dim] for dim in spanned)
        while labels != distinct(labels):
            last = max(dim for dim, label in enumerate(labels) if labels.index(label) < dim)
            first = labels.index(labels[last])
            values, labels = values.diagonal(0, first, last).movedim(-1, first), labels[:last] + labels[last + 1 :]
        return Term(None, values)
    firsts = tuple(map(labels.index, labels))
    dims = tuple(dim for dim in spanned if firsts[dim] == dim)

    def build() -> tuple[Pattern, Tensor]:
        coords = pattern.coords()
        source = (coords == coords[list(firsts)]).all(0).nonzero()[:, 0]
        return Pattern.from_sorted(coords[list(dims)][:, source], [shape[dim] for dim in dims]), source

    tidy, source = derived(("tidied", firsts, dims), [pattern], build)
    return Term(tidy, gather(values, source, distinct=True))


def flattened(term: Term) -> tuple[Pattern, Tensor]:
    """A sparse term with the dense dimensions of its values written into its pattern."""
    pattern, values = term
    assert pattern is not None
    if values.dim() == 1:
        return pattern, values
    return with_heads(pattern, tuple(values.shape[1:])), values.reshape(-1)


def reordered(pattern: Pattern, values: Tensor, dims: Shape) -> tuple[Pattern, Tensor]:
    """The same entries with their dimensions in another order. The transpose of CSR comes back as CSC."""
    if dims == tuple(sorted(dims)):
        return pattern, values
    if pattern.format != "coo":
        return pattern.T, values
    pattern, source = permute(pattern, dims)
    return pattern, gather(values, source, distinct=True)


def rows_of(result: Node, pattern: Pattern, labels: str) -> tuple[Rows, Pattern | None, Shape]:
    """Where a pattern's entries fall in a result: the rows, the result's pattern, and the shape of its rows."""
    dims = dims_of(among(labels, result.labels), labels)
    if result.sparse is None:
        return Rows(pattern, dims), None, tuple(pattern.shape[dim] for dim in dims)
    if result.sparse == labels:
        return Rows(pattern), pattern, (pattern.nnz,)
    kept = project(pattern, dims).pattern
    return Rows(pattern, dims, compact=True), kept, (kept.nnz,)


def summed_into(result: Node, pattern: Pattern, labels: str, values: Tensor) -> Term:
    """Add up the entries' values, which have the result's dense labels, over the labels that it drops."""
    rows, kept, shape = rows_of(result, pattern, labels)
    if rows.dims is None:
        return Term(kept, values)
    if values.dim() > 1:
        blocks = values.reshape(pattern.nnz, 1, math.prod(values.shape[1:]))
        sums = entry_sums((rows, Rows(pattern)), 1, values.new_ones(pattern.nnz, 1), blocks)
        return Term(kept, sums.view((*shape, *values.shape[1:])))
    if kept is None:
        return Term(None, collect(pattern, rows.dims, values) if rows.dims else values.sum(dtype=values.dtype))
    return Term(kept, combined(values, project(pattern, rows.dims)))


def matricised(values: Tensor, labels: str, groups: tuple[str, ...], sizes: Sizes) -> Tensor:
    """A dense array with one dimension for each group of its labels."""
    return values.permute(dims_of("".join(groups), labels)).reshape([volume(group, sizes) for group in groups])


def summed(node: Node, term: Term, result: Node) -> Term:
    pattern, values = term
    if pattern is None:
        return Term(None, values.sum(dims_of(without(node.dense, result.dense), node.dense), dtype=values.dtype))
    return summed_into(result, pattern, node.labels, values)
