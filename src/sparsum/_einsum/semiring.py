"""einsum under a semiring. It follows the ordinary plan's path, by products of matrices where it can."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.semirings import reduce_rows, reduce_terms, rows_at, semiring_spmm
from sparsum._einsum.equation import Equation, among, distinct, without
from sparsum._einsum.estimates import volume
from sparsum._einsum.terms import Sizes, Term, dims_of, flattened, matricised, reordered, shape_of, tidied
from sparsum._kernels.semirings import OR_AND, SEMIRINGS, Semiring
from sparsum._ops.common.convert import to_format
from sparsum._ops.common.precision import widened
from sparsum._ops.product.matmul import sparse_product
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import coalesce, format_for, project
from sparsum._pattern.matrices import Side, as_matrices, unfolded
from sparsum._tensor import SparseTensor, wrap

# A term, and its dimensions' labels.
Labelled = tuple[Term, str]


def checked_semiring(name: Any, operands: Sequence[Any]) -> Semiring:
    if not isinstance(name, str) or name not in SEMIRINGS:
        raise ValueError(f"semiring must be one of {', '.join(map(repr, SEMIRINGS))}, or None, not {name!r}")
    ring = SEMIRINGS[name]
    for x in operands:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"a product under a semiring takes tensors, not {type(x).__name__}: convert it with sparsum.asarray"
            )
        if not (x.dtype == torch.bool if ring is OR_AND else x.dtype.is_floating_point):
            remedy = "bool: pass x != 0" if ring is OR_AND else "floating-point values: convert with .double()"
            raise RuntimeError(f"the semiring {name!r} does not take {x.dtype}. It needs {remedy}")
        if isinstance(x, SparseTensor) and x.fill_value not in (0, ring.zero):
            raise ValueError(
                f"under {name!r} an unstored position stands for {ring.zero}, but an operand has the fill_value "
                f"{x.fill_value}: give it 0 or {ring.zero} with with_values(A.values(), fill_value=...)"
            )
    return ring


def _is_sparse(terms: Sequence[Labelled], result: str, sizes: Sizes, is_last: bool) -> bool:
    """Of a step whose first term is sparse. An intermediate that keeps two of its dimensions is never dense."""
    if not is_last and len(among(terms[0][1], result)) > 1:
        return True
    equation = Equation(tuple(labels for _, labels in terms), result, (), dict(sizes))
    return equation.has_sparse_result([term.pattern is not None for term, _ in terms])


def _at_entries(ring: Semiring, terms: Sequence[Labelled], result: str, sizes: Sizes, is_sparse: bool) -> Labelled:
    """One sparse term, which comes first, with dense ones that are read at its entries."""
    ((pattern, values), labels), *factors = terms
    assert pattern is not None
    free = without(distinct("".join(own for _, own in factors)), labels)
    kept, wide, summed = among(labels, result), among(free, result), without(free, result)
    width, depth = volume(wide, sizes), volume(summed, sizes)
    places = [pattern.offsets(dims_of(among(own, labels), labels)) for _, own in factors]
    matrices = [matricised(x, own, (among(own, labels), among(wide + summed, own)), sizes) for (_, x), own in factors]

    def products(slab: slice, values: Tensor, *matrices: Tensor) -> Tensor:
        count = slab.stop - slab.start
        found = values[slab].view(count, *[1] * len(free))
        for (_, own), index, matrix in zip(factors, places, matrices, strict=True):
            shape = [sizes[label] if label in own else 1 for label in wide + summed]
            found = ring.multiply(found, rows_at(matrix, index[slab]).view(count, *shape))
        index = torch.arange(count * width, device=values.device).repeat_interleave(depth)
        return reduce_terms(ring, found.flatten(), index, count * width) if summed else found

    if is_sparse:
        positions = project(pattern, dims_of(kept, labels)).pattern
        rows, height = (
            torch.searchsorted(positions.keys().long(), pattern.keys(dims_of(kept, labels)).long()),
            positions.nnz,
        )
    else:
        rows, height = pattern.offsets(dims_of(kept, labels)), volume(kept, sizes)
    sums = reduce_rows(ring, products, rows, (height, width), width * depth, values, *matrices)
    if is_sparse:
        return Term(*flattened(Term(positions, sums.view(height, *shape_of(wide, sizes))))), kept + wide
    return Term(None, sums.view(shape_of(kept + wide, sizes))), kept + wide


def _everywhere(term: Labelled) -> Labelled:
    """A dense term as a sparse one that stores every position."""
    (_, array), labels = term
    nothing = Pattern("coo", (), torch.empty(0, 1, dtype=torch.int64, device=array.device))
    pattern, values = flattened(Term(nothing, array[None]))
    return Term(pattern, values), labels


def _pair(ring: Semiring, first: Labelled, second: Labelled, result: str, sizes: Sizes) -> Labelled:
    """As a product of matrices, with a block on the diagonal for each member of a batch. The first is sparse."""
    ((a, a_values), a_labels), ((b, b_values), b_labels) = first, second
    assert a is not None
    inner = among(a_labels, b_labels)
    rows, columns = among(a_labels, result), among(without(b_labels, inner), result)
    if b is None:
        dense = matricised(b_values, b_labels, (inner, columns), sizes)
        if len(rows) == len(inner) == 1 and rows != inner:  # A matrix already, which keeps its analysis.
            sums = semiring_spmm(ring, a, a_labels.index(rows), a_values, dense)
        else:
            coords = torch.stack([a.keys(dims_of(group, a_labels)).long() for group in (rows, inner)])
            matrix, order, _ = coalesce(coords, (volume(rows, sizes), volume(inner, sizes)), "csr")
            sums = semiring_spmm(ring, matrix, 0, gather(a_values, order, distinct=True), dense)
        return Term(None, sums.view(shape_of(rows + columns, sizes))), rows + columns
    sides = [
        (Side(dims_of(x, own), axis), Side(dims_of(y, own), axis + 1))
        for axis, (x, y, own) in enumerate([(rows, inner, a_labels), (inner, columns, b_labels)])
    ]
    ((a, from_a), (b, from_b)), (row_table, _, column_table) = as_matrices([a, b], tuple(sides))
    a_values, b_values = gather(a_values, from_a, distinct=True), gather(b_values, from_b, distinct=True)
    matrix, values = sparse_product(a, a_values, b, b_values, "csr", ring)
    pattern = unfolded(matrix, (shape_of(rows, sizes), shape_of(columns, sizes)), (row_table, column_table))
    return Term(pattern, values), rows + columns


def _step(ring: Semiring, terms: Sequence[Labelled], needed: str, sizes: Sizes, is_last: bool = False) -> Labelled:
    terms = sorted(terms, key=lambda term: term[0].pattern is None)
    result = among(distinct("".join(labels for _, labels in terms)), needed)
    sparse = sum(term.pattern is not None for term, _ in terms)
    if len(terms) > 2 and sparse != 1:
        first = _step(ring, terms[:2], needed + "".join(labels for _, labels in terms[2:]), sizes)
        return _step(ring, [first, *terms[2:]], needed, sizes, is_last)
    if len(terms) == 2:
        for k, (own, other) in enumerate([terms, terms[::-1]]):
            if without(own[1], needed + other[1]):  # A label of one operand alone is summed first.
                pair = [_step(ring, [own], needed + other[1], sizes), other][:: 1 - 2 * k]
                return _step(ring, pair, needed, sizes, is_last)
    if not sparse:
        anchor = _everywhere(terms[0])
        term, labels = (
            _pair(ring, anchor, terms[1], result, sizes)
            if len(terms) == 2
            else _at_entries(ring, [anchor], result, sizes, False)
        )
        return _densified(ring, term), labels
    is_sparse = _is_sparse(terms, result, sizes, is_last)
    if sparse == 2 or (len(terms) == 2 and not is_sparse):
        return _pair(ring, terms[0], terms[1], result, sizes)
    return _at_entries(ring, terms, result, sizes, is_sparse)


def _densified(ring: Semiring, term: Term) -> Term:
    return term if term.pattern is None else Term(None, wrap(term.pattern, term.values, ring.zero).to_dense())


def contract(ring: Semiring, equation: Equation, operands: Sequence[Term], path: Sequence[Sequence[int]]) -> Tensor:
    dtype, sizes = functools.reduce(torch.promote_types, [term.values.dtype for term in operands]), equation.sizes
    terms = []
    for number, (pattern, values) in enumerate(operands):
        labels, term = equation.inputs[number], Term(pattern, widened(values.to(dtype)))
        if pattern is not None and pattern.major:
            labels, term = labels[::-1], Term(pattern.T, term.values)
        spanned = distinct(among(labels, equation.spanned(number)))
        terms.append((term if spanned == labels else tidied(term, labels, sizes), spanned))
    for step in [*path, (0,)] if len(terms) == 1 else path:
        taken = [terms.pop(place) for place in sorted(step, reverse=True)][::-1]
        terms.append(_step(ring, taken, equation.output + "".join(labels for _, labels in terms), sizes, not terms))
    ((term, labels),), order = terms, dims_of(equation.output, terms[0][1])
    if not equation.has_sparse_result([term.pattern is not None for term in operands]):
        return _densified(ring, term).values.permute(order).to(dtype)
    pattern, values = term if term.pattern is not None else _everywhere((term, labels))[0]
    assert pattern is not None
    pattern, values = reordered(pattern, values, order)
    like = next(term.pattern for term in operands if term.pattern is not None)
    return to_format(wrap(pattern, values.to(dtype), ring.zero), format_for(pattern.shape, like))
