"""Steps of two or three sparse terms, each made a matrix by numbering groups of its labels."""

from collections.abc import Sequence

from sparsum._autograd.moves import gather, scatter_sum
from sparsum._autograd.products import masked_spgemm
from sparsum._einsum.equation import among, without
from sparsum._einsum.estimates import volume
from sparsum._einsum.steps import Step
from sparsum._einsum.terms import Sizes, Term, dims_of, flattened, reordered, shape_of, summed_into
from sparsum._ops.product.matmul import sparse_product
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, convert
from sparsum._pattern.combine import intersection
from sparsum._pattern.matrices import Side, Table, as_matrices, unfolded
from sparsum._pattern.pattern import is_mostly_empty

# The labels of a matrix's rows and of its columns.
Sides = tuple[str, str]


def _matrices(
    patterns: Sequence[Pattern], labels: Sequence[str], sides: Sequence[Sides], sizes: Sizes
) -> tuple[list[tuple[Pattern, Source]], dict[str, Table]]:
    groups = list(dict.fromkeys(group for pair in sides for group in pair))
    entries = sum(pattern.nnz for pattern in patterns)
    is_compressed = [is_mostly_empty(volume(group, sizes), entries) for group in groups]
    are_matrices = all(len(own) == 2 and {*own} == {*pair} for own, pair in zip(labels, sides, strict=True))
    if are_matrices and not any(is_compressed):
        by_rows = [convert(pattern, "csr")[0] for pattern in patterns]
        own = [x if pair[0] == held[0] else x.T for x, held, pair in zip(by_rows, labels, sides, strict=True)]
        return [(pattern, None) for pattern in own], dict.fromkeys(groups)
    numbered = [
        (Side(dims_of(rows, held), groups.index(rows)), Side(dims_of(columns, held), groups.index(columns)))
        for held, (rows, columns) in zip(labels, sides, strict=True)
    ]
    matrices, tables = as_matrices(patterns, tuple(numbered))
    return matrices, dict(zip(groups, tables, strict=True))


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
    pattern = unfolded(matrix, (shape_of(rows, sizes), shape_of(columns, sizes)), (tables[rows], tables[columns]))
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
