"""The bilinear kernels. Each one's derivatives are the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from sparsum._autograd.primitive import BoundPrimitive, Options, Primitive
from sparsum._kernels import backend_for
from sparsum._kernels.backend import Bound
from sparsum._pattern import Pattern

Kind = TypeVar("Kind", bound=Primitive)
Forward = Callable[..., Any]
ShapeRule = Callable[..., Sequence[int]]

PLAIN: Options = (0,)
TRANSPOSED: Options = (1,)
# Follows either, where the caller will transpose the result.
BY_COLUMNS: Options = (1,)


def _spmm(pattern: Pattern, transposed: Options, values: Tensor, dense: Tensor) -> Bound:
    backend, dim = backend_for(dense), transposed[0]
    is_across = dim != pattern.major and pattern.format != "coo"
    if is_across and (run := pattern.analysed(1 - dim, backend).transposed_spmm(values, dense)):
        return run
    analysis = pattern.analysed(dim, backend)
    return analysis.spmm_by_columns(values, dense) if transposed[1:] else analysis.spmm(values, dense)


def _sddmm(pattern: Pattern, _: Options, left: Tensor, right: Tensor) -> Bound:
    if left.dim() == 1:
        of_columns = _sddmm(pattern, (), left[:, None], right[:, None])
        return lambda left, right: of_columns(left[:, None], right[:, None])
    analysis = pattern.analysed(pattern.major, backend_for(left))
    if not pattern.major:
        return analysis.sddmm(left, right)
    swapped = analysis.sddmm(right, left)
    return lambda left, right: swapped(right, left)


def spmm_and_sddmm(
    kind: type[Kind], multiply: Forward, sample: Forward, shapes: Sequence[ShapeRule | None] = (None, None)
) -> tuple[Kind, Kind]:
    """The two products of a sparse matrix and dense ones as primitives, each the other's derivative."""
    spmm: Kind = kind(
        multiply,
        [
            lambda where, flip, out, dense: sddmm(where, (), *((dense, out) if flip[0] else (out, dense))),
            lambda where, flip, values, out: spmm(where, (1 - flip[0], *flip[1:]), values, out),
        ],
        shapes[0],
        by_columns=True,
    )
    sddmm: Kind = kind(
        sample,
        [
            lambda where, _, out, right: spmm(where, PLAIN, out, right),
            lambda where, _, left, out: spmm(where, TRANSPOSED, out, left),
        ],
        shapes[1],
    )
    return spmm, sddmm


# spmm(pattern, PLAIN or TRANSPOSED, values, dense): A @ dense or A.T @ dense, for a vector or a matrix.
# sddmm(pattern, (), left, right): left[i] . right[j] at each entry (i, j).
spmm, sddmm = spmm_and_sddmm(
    BoundPrimitive,
    _spmm,
    _sddmm,
    (
        lambda pattern, flip, values, dense: (pattern.shape[flip[0]], *dense.shape[1:]),
        lambda pattern, *_: (pattern.nnz,),
    ),
)


def by_rows(pattern: Pattern, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ptr, idx, order = pattern.compressed(0)
    return ptr, idx, values if order is None else backend_for(values, len(order)).gather(values, order)


def _masked_spgemm(where: tuple[Pattern, Pattern, Pattern], _: Options, a_values: Tensor, b_values: Tensor) -> Tensor:
    mask, a, b = where
    backend, operands = backend_for(a_values), [by_rows(a, a_values), by_rows(b, b_values)]
    # The kernel reads its second operand's row for every entry, so that should be the one with shorter rows.
    swap = b.nnz * a.shape[0] > 2 * a.nnz * b.shape[0]
    ptr, idx, order = mask.compressed(int(swap))
    values: Tensor = backend.masked_spgemm(ptr, idx, *operands[swap], *operands[not swap], a.shape[1])
    return values if order is None else backend.scatter(values, order, mask.nnz)


# masked_spgemm((mask, a, b), (), a_values, b_values): A @ B.T at the mask's entries. All three are CSR or CSC.
masked_spgemm: Primitive = Primitive(
    _masked_spgemm,
    [
        lambda where, _, out, b: masked_spgemm((where[1], where[0], where[2].T), (), out, b),
        lambda where, _, a, out: masked_spgemm((where[2], where[0].T, where[1].T), (), out, a),
    ],
)


@dataclass
class Product:
    """The patterns of A @ B. One pass finds the result's pattern with its values, so the first call fills it in."""

    a: Pattern
    b: Pattern
    result: Pattern | None = None
    topk: int | None = None


def _spgemm(product: Product, _: Options, a_values: Tensor, b_values: Tensor) -> Tensor:
    backend, shape = backend_for(a_values), (product.a.shape[0], product.b.shape[1])
    if product.result is not None and product.topk is not None:  # A derivative, at the entries that were kept.
        return _masked_spgemm((product.result, product.a, product.b.T), (), a_values, b_values)
    operands = (*by_rows(product.a, a_values), *by_rows(product.b, b_values), shape[1])
    if product.result is not None:
        ptr, idx = product.result.arrays
        return backend.spgemm_values(ptr, idx, *operands)
    ptr, idx, values = backend.spgemm(*operands, None, product.topk)
    product.result = Pattern("csr", shape, ptr, idx)
    return values


# spgemm(product, (), a_values, b_values): the values of A @ B, on the CSR pattern `product.result`.
spgemm = Primitive(
    _spgemm,
    [
        lambda p, _, out, b: masked_spgemm((p.a, p.result, p.b), (), out, b),
        lambda p, _, a, out: masked_spgemm((p.b, p.a.T, p.result.T), (), a, out),
    ],
)
