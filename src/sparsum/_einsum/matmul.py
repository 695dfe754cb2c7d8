"""`sparsum.matmul`: the matrix product under a semiring, or only its rows' largest entries."""

import operator

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.semirings import in_slabs, slabs_of
from sparsum._einsum.plan import distributed_among, einsum
from sparsum._einsum.semiring import checked_semiring
from sparsum._kernels import arrays
from sparsum._kernels.semirings import Semiring
from sparsum._ops.common.convert import to_format
from sparsum._ops.common.precision import WIDER, widened
from sparsum._ops.product.matmul import operands_of, product, sparse_product
from sparsum._pattern import Pattern, plain
from sparsum._tensor import SparseTensor, eager_only, wrap


def matmul(a: Tensor, b: Tensor, *, semiring: str | None = None, topk: int | None = None) -> Tensor:
    """torch.matmul for any mix of dense and sparse operands, differentiable in both.

    Args:
        a: A vector, a matrix or a batch of matrices.
        b: The same.
        semiring: What stands for + and *: "min_plus", "max_plus", "max_times", "max_min", "log" or "or_and".
            An unstored position is its zero, and a stored 0 is a real 0.
        topk: Keep only this many of the largest entries in each row of a product of matrices, as a sparse tensor.
            The whole product is never held. Ties go to the lower column.
    """
    return a @ b if semiring is None and topk is None else _matmul(a, b, semiring, topk)


@eager_only
def _matmul(a: Tensor, b: Tensor, semiring: str | None, topk: int | None) -> Tensor:
    if (split := distributed_among((a, b))) is not None:
        return split.__torch_function__(matmul, (), (a, b), {"semiring": semiring, "topk": topk})  # type: ignore[no-any-return]
    ring = None if semiring is None else checked_semiring(semiring, (a, b))
    if topk is not None:
        return _largest(a, b, semiring, ring, operator.index(topk))
    is_sparse = isinstance(a, SparseTensor) or isinstance(b, SparseTensor)
    if is_sparse and a.dtype not in WIDER and a.dim() <= 2 and b.dim() <= 2:
        return product(a, b, ring)
    operands_of(a, b, ring)
    rows, columns = "i" * (a.dim() > 1), "k" * (b.dim() > 1)
    if is_sparse and a.dim() <= 2 and b.dim() <= 2:
        return product(widened(a), widened(b), ring).to(a.dtype)
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", a, b, semiring=semiring)


def _largest(a: Tensor, b: Tensor, semiring: str | None, ring: Semiring | None, k: int) -> SparseTensor:
    (left, x, shape), (right, y, other_shape) = operands_of(a, b, ring)
    if k < 0:
        raise ValueError(f"topk must be 0 or more, not {k}")
    if len(shape) != 2 or len(other_shape) != 2 or x.is_complex():
        raise RuntimeError(
            f"topk needs two real matrices, but got {tuple(shape)} and {tuple(other_shape)} of {x.dtype}"
        )
    for values in (x, y):  # They decide the pattern, so this refuses vmap over them.
        plain(values)
    fill = ring and ring.zero
    if left is not None and right is not None:
        pattern, values = sparse_product(left, widened(x), right, widened(y), left.format, ring, k)
        return wrap(pattern, values.to(x.dtype), fill)
    (height, _), width, k = shape, other_shape[1], min(k, other_shape[1])

    def whole(rows: slice, x: Tensor, y: Tensor) -> Tensor:
        return matmul(
            (x if left is None else wrap(left, x))[rows], y if right is None else wrap(right, y), semiring=semiring
        )

    slabs, columns = slabs_of(height, width, x, y), arrays.empty(torch.int64, height, k, device=x.device)
    chosen: set[int] = set()

    def kept(rows: slice, x: Tensor, y: Tensor) -> Tensor:
        dense = whole(rows, x, y)
        if rows.start not in chosen:  # A backward pass comes here again.
            columns[rows] = _best_columns(dense.detach(), k)
            chosen.add(rows.start)
        starts = torch.arange(len(dense), device=x.device)[:, None] * width
        return gather(dense.flatten(), (starts + columns[rows]).flatten(), distinct=True)

    values = in_slabs(kept, slabs, x, y)
    dtype = arrays.index_dtype_for(height * k, height + 1, width)
    ptr = torch.arange(height + 1, dtype=dtype, device=x.device) * k
    found = wrap(Pattern("csr", (height, width), ptr, columns.flatten().to(dtype)), values, fill)
    return to_format(found, (left or right or found._pattern).format)


def _best_columns(dense: Tensor, k: int) -> Tensor:
    """In order. torch.topk settles ties as it pleases, so rows with one at the cut are sorted."""
    dense = dense.to(torch.uint8) if dense.dtype == torch.bool else dense
    best = dense.topk(min(k + 1, dense.shape[1]))
    columns = best.indices[:, :k]
    if 0 < k < dense.shape[1] and len(tied := (~(best.values[:, k - 1] > best.values[:, k])).nonzero()[:, 0]):
        columns[tied] = dense[tied].argsort(dim=1, descending=True, stable=True)[:, :k]
    return columns.sort().values
