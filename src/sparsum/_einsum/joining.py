"""Steps of two or three sparse terms, each made a matrix by numbering groups of its labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._autograd.moves import gather, scatter_sum
from sparsum._autograd.products import masked_spgemm
from sparsum._einsum.equation import among, without
from sparsum._einsum.estimates import volume
from sparsum._einsum.steps import Step
from sparsum._einsum.terms import Sizes, Term, dims_of, flattened, reordered, shape_of, summed_into
from sparsum._kernels import arrays, backend_for
from sparsum._ops.product.matmul import sparse_product
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, check_element_count, coalesce, convert
from sparsum._pattern.combine import intersection
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import is_mostly_empty

# The labels of a matrix's rows and of its columns.
Sides = tuple[str, str]
# For each group of labels that is mostly empty, the offsets in use. The matrices count only those.
Tables = list[Tensor | None]


def _matrices(
    patterns: Sequence[Pattern], labels: Sequence[str], sides: Sequence[Sides], sizes: Sizes
) -> tuple[list[tuple[Pattern, Source]], dict[str, Tensor | None]]:
    groups = list(dict.fromkeys(group for pair in sides for group in pair))
    entries = sum(pattern.nnz for pattern in patterns)
    is_compressed = [is_mostly_empty(volume(group, sizes), entries) for group in groups]
    are_matrices = all(len(own) == 2 and {*own} == {*pair} for own, pair in zip(labels, sides, strict=True))
    if are_matrices and not any(is_compressed):
        by_rows = [convert(pattern, "csr")[0] for pattern in patterns]
        own = [x if pair[0] == held[0] else x.T for x, held, pair in zip(by_rows, labels, sides, strict=True)]
        return [(pattern, None) for pattern in own], dict.fromkeys(groups)
    dims = tuple(tuple(dims_of(group, held) for group in pair) for held, pair in zip(labels, sides, strict=True))

    def build() -> tuple[list[tuple[Pattern, Source]], Tables]:
        keys = [
            {group: pattern.keys(along).long() for group, along in zip(pair, own, strict=True)}
            for pattern, pair, own in zip(patterns, sides, dims, strict=True)
        ]
        tables = {
            group: torch.cat([own[group] for own in keys if group in own]).unique() if compress else None
            for group, compress in zip(groups, is_compressed, strict=True)
        }
        matrices = []
        for own, pair in zip(keys, sides, strict=True):
            numbered = [own[g] if (table := tables[g]) is None else torch.searchsorted(table, own[g]) for g in pair]
            shape = [volume(g, sizes) if (table := tables[g]) is None else len(table) for g in pair]
            matrices.append(coalesce(torch.stack(numbered), shape, "csr")[:2])
        return matrices, list(tables.values())

    shared = tuple(tuple(map(groups.index, pair)) for pair in sides)
    matrices, tables = derived(("matrices", dims, shared), patterns, build)
    return matrices, dict(zip(groups, tables, strict=True))


def _unfolded(matrix: Pattern, sides: Sides, tables: Sequence[Tensor | None], sizes: Sizes) -> Pattern:
    """The pattern over the labels that a CSR matrix's rows and columns number."""
    if all(len(group) == 1 and table is None for group, table in zip(sides, tables, strict=True)):
        return matrix
    shapes = tuple(shape_of(group, sizes) for group in sides)
    shape = (*shapes[0], *shapes[1])
    check_element_count(shape)
    dtype, parts = arrays.index_dtype_for(matrix.nnz, *shape), []
    for dim, table in enumerate(tables):
        keys = matrix.coordinate(dim).long() if table is None else gather(table, matrix.coordinate(dim))
        parts.append(backend_for(keys, len(keys)).unravel(keys, shapes[dim], dtype))
    return Pattern("coo", shape, torch.cat(parts))


def merged(step: Step, terms: Sequence[Term], sizes: Sizes) -> Term:
    (a, x), labels = flattened(terms[0]), step.nodes[0].labels
    b, y = reordered(*flattened(terms[1]), dims_of(labels, step.nodes[1].labels))
    pattern, (from_a, from_b) = intersection([a, b], a.shape, a.format)
    return summed_into(
        step.result, pattern, labels, gather(x, from_a, distinct=True) * gather(y, from_b, distinct=True)
    )


def multiplied(step: Step, terms: Sequence[Term], sizes: Sizes) -> Term:
    """Batch labels join both the rows and the inner dimension, which makes the first matrix block-diagonal."""
    (patterns, values), labels = zip(*map(flattened, terms), strict=True), [node.labels for node in step.nodes]
    shared = among(*labels)
    batch = among(shared, step.result.labels)
    rows, inner, columns = (
        batch + without(labels[0], shared),
        batch + without(shared, batch),
        without(labels[1], shared),
    )
    ((a, from_a), (b, from_b)), tables = _matrices(patterns, labels, [(rows, inner), (inner, columns)], sizes)
    x, y = gather(values[0], from_a, distinct=True), gather(values[1], from_b, distinct=True)
    matrix, products = sparse_product(a, x, b, y, "csr")
    name = ("unfolded", shape_of(rows, sizes), shape_of(columns, sizes))
    pattern = derived(
        name, [matrix], lambda: _unfolded(matrix, (rows, columns), (tables[rows], tables[columns]), sizes)
    )
    return summed_into(step.result, pattern, rows + columns, products)


def masked(step: Step, terms: Sequence[Term], sizes: Sizes) -> Term:
    (patterns, values), labels = zip(*map(flattened, terms), strict=True), [node.labels for node in step.nodes]
    shared = among(labels[1], labels[2])
    rows, columns = among(labels[0], labels[1]), among(labels[0], labels[2])
    matrices, _ = _matrices(patterns, labels, [(rows, columns), (rows, shared), (columns, shared)], sizes)
    (mask, order), (a, from_a), (b, from_b) = matrices
    dots = masked_spgemm(
        (mask, a, b), (), gather(values[1], from_a, distinct=True), gather(values[2], from_b, distinct=True)
    )
    if order is not None:
        dots = scatter_sum(dots, order, mask.nnz, distinct=True)
    return summed_into(step.result, patterns[0], labels[0], dots * values[0])
