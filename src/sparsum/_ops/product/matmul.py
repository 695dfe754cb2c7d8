"""The matrix product, in every mix of sparse and dense, matrix and vector."""

from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import collect, gather, scatter_sum
from sparsum._autograd.primitive import Options
from sparsum._autograd.products import BY_COLUMNS, PLAIN, TRANSPOSED, Product, spgemm, spmm
from sparsum._autograd.semirings import reduce_terms, semiring_spgemm, semiring_spmm
from sparsum._kernels import backend_for
from sparsum._kernels.semirings import Semiring, for_dtype
from sparsum._ops.common import checks
from sparsum._ops.common.precision import autocast, rounded_once, widened
from sparsum._ops.create.construct import asarray
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import convert, follow, reshape
from sparsum._pattern.derived import derived, recall, remember
from sparsum._pattern.matrices import Side, as_matrices, unfolded
from sparsum._pattern.pattern import is_mostly_empty
from sparsum._tensor import SparseTensor, implements, unpacked, values_of, wrap
from sparsum._tensor.dense_copy import readable
from sparsum._tensor.fill import require_zero_fill
from sparsum._torch import autocast_is_on

# The first operand's columns and the second's rows are one axis.
_SIDES = (Side((0,), 0), Side((1,), 1)), (Side((0,), 1), Side((1,), 2))

# The pattern, if the operand is sparse; its values or elements; and its shape.
Operand = tuple[Pattern | None, Tensor, Shape]


def _unpacked(operand: Any, ring: Semiring | None = None) -> Operand:
    if type(operand) is not SparseTensor:
        if not isinstance(operand, Tensor):
            raise TypeError(f"matmul takes tensors, not {type(operand).__name__}: scale with * instead")
        if operand.layout is torch.strided:
            return None, readable(operand), operand.shape
        operand = asarray(operand)
    pattern, values, fill = unpacked(operand)
    if fill != 0 and not ring:
        require_zero_fill("matmul", operand)
    return pattern, values, pattern.shape


def _transposed(pattern: Pattern) -> Pattern:
    return (convert(pattern, "csr")[0] if pattern.format == "coo" else pattern).T


def sparse_product(
    a: Pattern,
    a_values: Tensor,
    b: Pattern,
    b_values: Tensor,
    format: str,
    ring: Semiring | None = None,
    topk: int | None = None,
) -> tuple[Pattern, Tensor]:
    """The pattern, in `format`, and the values of the product of two matrices."""
    if is_mostly_empty(max(*a.shape, *b.shape), a.nnz + b.nnz):
        ((small_a, from_a), (small_b, from_b)), (rows, _, columns) = as_matrices([a, b], _SIDES)
        a_values, b_values = gather(a_values, from_a, distinct=True), gather(b_values, from_b, distinct=True)
        small, values = sparse_product(small_a, a_values, small_b, b_values, "csr", ring, topk)
        result, source = convert(unfolded(small, (a.shape[:1], b.shape[1:]), (rows, columns)), format)
        return result, gather(values, source, distinct=True)
    if format == "csc" and topk is None:
        result, values = sparse_product(_transposed(b), b_values, _transposed(a), a_values, "csr", ring)
        return result.T, values
    a, b = (convert(p, "csr")[0] if p.format == "coo" else p for p in (a, b))
    product = Product(a, b, known := recall("product", [a, b]) if topk is None else None, topk)
    values = semiring_spgemm(ring, product, a_values, b_values) if ring else spgemm(product, (), a_values, b_values)
    assert product.result is not None
    if known is None and topk is None:
        remember("product", [a, b], product.result)
    result, source = convert(known or product.result, format)
    return result, gather(values, source, distinct=True)


def _touched_lines(
    matrix: Pattern, dim: int, values: Tensor, vector: Pattern, factors: Tensor, ring: Semiring | None
) -> Tensor:
    """The sum of the rows (0) or columns (1) that a sparse vector picks. No other is read."""
    (ptr, idx, order), size = matrix.compressed(dim), matrix.shape[1 - dim]
    backend, ring = backend_for(ptr, vector.nnz), for_dtype(ring, values.dtype)
    bounds, places, source = backend.take_rows(ptr, idx, None, vector.coordinate(0).long())
    own = gather(values, follow(order, source), distinct=True)
    beside = gather(factors, backend.expand_rows(bounds, len(places)))
    if ring:
        return reduce_terms(ring, ring.multiply(own, beside), places, size)
    return scatter_sum(widened(own) * widened(beside), places, size).to(values.dtype)


def _as_matrix(pattern: Pattern, vector_shape: Shape) -> Pattern:
    return pattern if len(pattern.shape) == 2 else reshape(pattern, vector_shape, "coo")[0]


def block_diagonal(batch: SparseTensor) -> SparseTensor:
    """A batch of matrices as the blocks of one. Entries keep their order."""
    pattern, (count, rows, columns) = batch._pattern, batch.shape

    def build() -> Pattern:
        block, row, column = pattern.coords().long()
        coords = torch.stack([block * rows + row, block * columns + column])
        return Pattern.from_sorted(coords, (count * rows, count * columns))

    return wrap(derived("block diagonal", [pattern], build), values_of(batch))


def _batched(a: Tensor, b: Tensor) -> Tensor:
    """Each case folds into one product of matrices. A lone matrix is never copied for each member of the batch."""
    if b.dim() == 1 and isinstance(a, SparseTensor):
        return rounded_once(lambda a, b: (a * b).sum(-1, dtype=a.dtype), a, b)
    if a.dim() == 1:
        return _batched(b.mT, a)
    if b.dim() <= 2:
        return _own(matmul(a.flatten(0, -2), b).reshape(*a.shape[:-1], *b.shape[1:]))
    if a.dim() == 2 or not isinstance(a, SparseTensor):
        return _own(_batched(b.mT, a.mT).mT)
    batch = tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    blocks = a.expand(*batch, -1, -1).flatten(0, -3)
    assert isinstance(blocks, SparseTensor)
    stacked = b.expand(*batch, -1, -1).flatten(0, -2)
    return _own(matmul(block_diagonal(blocks), stacked).reshape(*batch, a.shape[-2], b.shape[-1]))


def _own(result: Tensor) -> Tensor:
    """A reshaped product as a tensor in its own right: contiguous if dense, and open to writes if sparse."""
    if isinstance(result, SparseTensor):
        return wrap(result._pattern, values_of(result))
    return result.contiguous()


@implements("matmul", torch.linalg.matmul)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if type(input) is SparseTensor and not autocast_is_on() and type(other) is not SparseTensor:
        pattern, values, fill = unpacked(input)
        # A kernel is bound only to operands that have passed the checks below.
        if fill == 0 and (run := spmm.ready(pattern, PLAIN, values, other)):
            return run(values, other)
    return product(input, other)


def operands_of(input: Any, other: Any, ring: Semiring | None) -> tuple[Operand, Operand]:
    """Checked. Under a semiring, the fills are the caller's to check."""
    (a, x, a_shape), (b, y, b_shape) = _unpacked(input, ring), _unpacked(other, ring)
    if autocast_is_on() and not ring:
        x, y = autocast(x), autocast(y)
    if x.dtype is not y.dtype:
        raise RuntimeError(f"matmul needs one dtype, but got {x.dtype} and {y.dtype}: convert one with .to(dtype)")
    if not (x.is_cpu and y.is_cpu):
        checks.check_same_device(x, y)
    if not a_shape or not b_shape or a_shape[-1] != b_shape[-min(2, len(b_shape))]:
        raise RuntimeError(
            f"the shapes {tuple(a_shape)} and {tuple(b_shape)} cannot be multiplied: "
            "the first's last dimension must match the second's rows"
        )
    return (a, x, a_shape), (b, y, b_shape)


def product(input: Any, other: Any, ring: Semiring | None = None) -> Tensor:
    """One operand at least is sparse. Under a semiring, neither is a batch."""
    (a, x, a_shape), (b, y, b_shape) = operands_of(input, other, ring)
    if len(a_shape) > 2 or len(b_shape) > 2:
        return _batched(x if a is None else wrap(a, x), y if b is None else wrap(b, y))

    def multiply(pattern: Pattern, options: Options, values: Tensor, dense: Tensor) -> Tensor:
        return (
            semiring_spmm(ring, pattern, options[0], values, dense) if ring else spmm(pattern, options, values, dense)
        )

    if b is None:
        assert a is not None
        if len(a_shape) == 2:
            return multiply(a, PLAIN, x, y)
        return multiply(_as_matrix(a, (1, *a_shape)), PLAIN, x, y).squeeze(0)
    if a is None:
        columns = multiply(_as_matrix(b, (*b_shape, 1)), TRANSPOSED + BY_COLUMNS, y, x.t())
        return columns.t().contiguous().view((*a_shape[:-1], *b_shape[1:]))
    if len(a_shape) == len(b_shape) == 2:
        return wrap(*sparse_product(a, x, b, y, a.format, ring), ring and ring.zero)
    if len(a_shape) != len(b_shape) and not is_mostly_empty(b_shape[0], a.nnz + b.nnz):
        return _touched_lines(b, 0, y, a, x, ring) if len(a_shape) == 1 else _touched_lines(a, 1, x, b, y, ring)
    pattern, values = sparse_product(_as_matrix(a, (1, *a_shape)), x, _as_matrix(b, (*b_shape, 1)), y, "coo", ring)
    dense = wrap(pattern, values, ring.zero).to_dense() if ring else collect(pattern, (0, 1), values)
    return dense.view((*a_shape[:-1], *b_shape[1:]))
