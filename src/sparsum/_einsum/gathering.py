"""Steps of one sparse term with dense factors, which are read at its entries."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._autograd.contractions import Rows, contract, entry_dots, entry_sums
from sparsum._autograd.moves import spread
from sparsum._autograd.primitive import is_differentiated
from sparsum._autograd.products import sddmm, spmm
from sparsum._einsum.equation import Equation, among, distinct, unused_labels, without
from sparsum._einsum.estimates import volume
from sparsum._einsum.steps import Step
from sparsum._einsum.terms import Sizes, Term, dims_of, matricised, rows_of, shape_of, summed_into
from sparsum._kernels.pairwise import has_tiles, pair
from sparsum._pattern.heads import matrix_under


def _rows_at_entries(rows: Rows, array: Tensor) -> Tensor:
    """entries x n: the row of an array of n columns that each entry reads."""
    pattern = rows.pattern
    if rows.dims is None:
        return array
    if array.shape[1] == 1:
        return spread(pattern, rows.dims, array.reshape([pattern.shape[dim] for dim in rows.dims]))[:, None]
    return entry_sums((Rows(pattern), rows), 1, array.new_ones(pattern.nnz, 1), array[:, None])[:, 0]


def gathered(step: Step, terms: Sequence[Term], sizes: Sizes) -> Term:
    """Factors with the width are multiplied inside the kernel. The others become one weight an entry and head."""
    (anchor, *_), (pattern, values), result = step.nodes, terms[0], step.result
    assert pattern is not None
    assert anchor.sparse is not None
    labels, heads, width = anchor.sparse, step.heads, step.width
    if len(terms) == 3 and len(labels) == 2 and len(width) == 1 and not anchor.dense + result.dense:
        # The commonest case needs none of the views below, which cost as much as ten thousand entries.
        sides = {step.nodes[1].dense: terms[1].values, step.nodes[2].dense: terms[2].values}
        left, right = sides.get(labels[0] + width), sides.get(labels[1] + width)
        if labels == result.sparse and left is not None and right is not None:
            dots = sddmm(pattern, (), left, right)
            return Term(pattern, dots * values if is_differentiated(dots, values) else dots.mul_(values))
    arrays = [(Rows(pattern), values[:, None, None])]
    if anchor.dense:
        order = dims_of(among(heads + width, anchor.dense), anchor.dense)
        blocks = [volume(among(group, anchor.dense), sizes) for group in (heads, width)]
        arrays = [(Rows(pattern), values.permute(0, *(1 + dim for dim in order)).reshape(pattern.nnz, *blocks))]
    for node, term in zip(step.nodes[1:], terms[1:], strict=True):
        groups = among(node.dense, labels), among(heads, node.dense), among(width, node.dense)
        arrays.append((Rows(pattern, dims_of(groups[0], labels)), matricised(term.values, node.dense, groups, sizes)))
    has_width = [bool(width) and width[0] in node.dense for node in step.nodes]
    target, kept, shape = rows_of(result, pattern, labels)
    if not width and target.dims is not None:
        has_width[-1] = True  # A factor of width 1 is still better read inside the kernel.
    weights = [
        _rows_at_entries(rows, x[:, :, 0]) for (rows, x), wide in zip(arrays, has_width, strict=True) if not wide
    ]
    places = tuple(rows for (rows, _), wide in zip(arrays, has_width, strict=True) if wide)
    factors = [x for (_, x), wide in zip(arrays, has_width, strict=True) if wide]
    count, dims = volume(heads, sizes), [rows.dims for rows in places]
    is_matrix = len(labels) == 2 and not heads
    if factors and (not width or width[0] in result.dense):
        weight = functools.reduce(torch.mul, weights) if weights else values.new_ones(pattern.nnz, 1)
        if is_matrix and kept is None and (target.dims, *dims) in (((0,), (1,)), ((1,), (0,))):
            sums = spmm(pattern, target.dims or (), weight[:, 0], factors[0][:, 0])
        else:
            sums = entry_sums((target, *places), count, weight, *factors)
        return Term(kept, sums.view((*shape, *shape_of(heads + width, sizes))))
    if is_matrix and dims in ([(0,), (1,)], [(1,), (0,)]):
        weights.append(sddmm(pattern, (), *(factors[dims.index((dim,))][:, 0] for dim in (0, 1)))[:, None])
    elif factors:
        weights.append(entry_dots(places, count, *factors))
    # The dots are fresh and have every head, so the other weights can be multiplied into them.
    multiply = Tensor.mul_ if factors and not is_differentiated(*weights) else Tensor.mul
    products = functools.reduce(multiply, reversed(weights))
    if heads and heads[0] not in result.dense:
        products, heads = products.sum(1, dtype=products.dtype), ""
    return summed_into(result, pattern, labels, products.view((pattern.nnz, *shape_of(heads, sizes))))


def buffered(step: Step, terms: Sequence[Term], sizes: Sizes) -> Term:
    (anchor, factor), (pattern, values), array, result = step.nodes, terms[0], terms[1].values, step.result
    assert pattern is not None
    assert anchor.sparse is not None
    entry, own = next(unused_labels("".join(sizes))), factor.dense
    indexed, free, dense = among(own, anchor.sparse), without(own, anchor.sparse), without(result.dense, anchor.sparse)
    sizes = {**sizes, entry: pattern.nnz}
    if indexed:
        rows = Rows(pattern, dims_of(indexed, anchor.sparse))
        array = _rows_at_entries(rows, matricised(array, own, (indexed, free), sizes))
        array, own = array.reshape(shape_of(entry + free, sizes)), entry + free
    # Where no sparse label is left, the GEMM itself sums over the entries.
    keep = dense if indexed and result.labels == dense and result.sparse is None else entry + dense
    pairing = pair(
        entry + anchor.dense, own, keep, sizes, has_tiles(values.dtype, values.device) and type(values) is Tensor
    )
    product = contract(pairing, *pairing.ordered(values, array)).permute(dims_of(keep, pairing.out))
    return summed_into(result, pattern, anchor.sparse, product) if entry in keep else Term(None, product)


def over_heads(equation: Equation, terms: Sequence[Term]) -> Tensor | None:
    """Such as "ijh,jhd->ihd", on the matrix under the heads. None for any other contraction."""
    if len(terms) != 2 or (terms[0].pattern is None) == (terms[1].pattern is None):
        return None
    number, sizes, output = int(terms[0].pattern is None), equation.sizes, equation.output
    (pattern, values), labels, own = terms[number], equation.inputs[number], equation.inputs[1 - number]
    assert pattern is not None
    if (matrix := matrix_under(pattern)) is None or any(
        distinct(equation.spanned(k)) != equation.inputs[k] for k in (0, 1)
    ):
        return None
    summed, kept, head, width = among(labels[:2], own), without(labels[:2], own), labels[2], without(own, labels)
    if (
        len(kept) != 1
        or set(output) != set(kept + head + width)
        or equation.has_sparse_result([not number, bool(number)])
    ):
        return None
    places = Rows(matrix, dims_of(kept, labels)), Rows(matrix, dims_of(summed, labels))
    factor = matricised(terms[1 - number].values, own, (summed, among(head, own), width), sizes)
    sums = entry_sums(places, sizes[head], values.reshape(matrix.nnz, sizes[head]), factor)
    return sums.view(shape_of(kept + head + width, sizes)).permute(dims_of(output, kept + head + width))
