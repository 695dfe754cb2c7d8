"""`@` for every pairing of sparse, dense and replicated operands."""

import operator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._autograd.products import PLAIN, TRANSPOSED
from sparsum._ops.common import checks
from sparsum._ops.common.precision import autocast
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import SparseTensor, values_of
from sparsum._tensor.fill import require_zero_fill
from sparsum.distributed import _redistribute as redistribute
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block, shared, total
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._halo_products import closure_of, halo_of, halo_spmm
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed, DCSC_matrix, DNDarray, TransposedDNDarray, from_blocks

Operand = Distributed | Tensor


def rows_on(partition: Partition, dense: Operand) -> Tensor:
    """This rank's rows of a dense operand, split or replicated."""
    if not isinstance(dense, DNDarray):
        return own_block(partition, dense)  # type: ignore[arg-type]
    dense._vouch()
    return dense._on(partition)


def _times_dense(matrix: Compressed, dense: Operand) -> Distributed:
    partition, by_columns = matrix._partition, isinstance(matrix, DCSC_matrix)
    result = matrix._other_partition if by_columns else partition
    if partition.comm.size == 1:
        return DNDarray(matrix._block @ (dense._block if isinstance(dense, Distributed) else dense), result)
    if isinstance(dense, Tensor) and not by_columns:
        return DNDarray(matrix._block @ shared(partition.comm, dense), result)
    if by_columns:
        halo, flip, block = halo_of(matrix, result), TRANSPOSED, rows_on(partition, dense)
    else:
        assert isinstance(dense, DNDarray)
        halo, flip, block = halo_of(matrix, dense._partition), PLAIN, dense._block
    values, block = autocast(values_of(matrix._block)), autocast(block)
    if values.dtype != block.dtype:
        raise RuntimeError(f"matmul needs one dtype, but got {values.dtype} and {block.dtype}: convert one with .to()")
    checks.check_same_device(values, block)
    return DNDarray(halo_spmm(halo, flip, values, block), result)


def _times_sparse(a: Compressed, b: Compressed | SparseTensor) -> Distributed:
    if isinstance(a, DCSC_matrix):
        if isinstance(b, SparseTensor):
            b = split_along(b, 1, a._partition.for_extent(b.shape[1]))
        elif not isinstance(b, DCSC_matrix):
            b = cast(Compressed, b._laid_out(1, b._other_partition))
        return _times_sparse(b.T, a.T).T  # type: ignore[no-any-return]
    comm = a._partition.comm
    if isinstance(b, SparseTensor) or comm.size == 1:
        return from_blocks(a._block @ shared(comm, b if isinstance(b, SparseTensor) else b._block), a._partition)
    if isinstance(b, DCSC_matrix):
        b = cast(Compressed, b._laid_out(0, b._other_partition))
    (asked, route), renumbered = closure_of(a, b._partition)
    rows = b._rows
    fetch = a._structure.plan(("rows of", b._structure.serial), lambda: redistribute.sending_rows(rows, route, asked))
    return from_blocks(redistribute.on_pattern(renumbered, a._block) @ fetch(b._block), a._partition)


def split_along(whole: SparseTensor, axis: int, partition: Partition) -> Compressed:
    return from_blocks(own_block(partition, whole, axis), partition, axis)  # type: ignore[return-value]


def _dense_first(a: Operand, b: Operand) -> Any:
    if a.ndim == 1 and isinstance(b, Compressed):
        return _times_dense(b.T, a)
    if a.ndim == 1 and not isinstance(b, SparseTensor):
        partition = (a if isinstance(a, Distributed) else b)._partition  # type: ignore[union-attr]
        return total(partition.comm, rows_on(partition, a) @ rows_on(partition, b))
    if isinstance(a, DNDarray) and isinstance(b, Tensor):
        if a.ndim == 1:
            return _times_dense(split_along(b, 0, a._partition).T, a)  # type: ignore[arg-type]
        return DNDarray(a._block @ shared(a._partition.comm, b), a._partition)
    if isinstance(a, Tensor) and isinstance(b, DNDarray):
        partition = b._partition
        return total(partition.comm, own_block(partition, a, -1) @ b._block)
    raise unsupported("matmul", f"for a dense matrix times a {type(b).__name__}")


def _with_transposed(a: Any, b: Any) -> Any:
    """X.T @ Y sums over the split axis. The other products are the transposes of those with X itself."""
    if isinstance(a, TransposedDNDarray) and isinstance(b, DNDarray | Tensor) and not isinstance(b, SparseTensor):
        return total(a._partition.comm, a._block @ rows_on(a._partition, b))
    if a.ndim > 2 or (isinstance(b, TransposedDNDarray) and isinstance(a, Distributed)):
        raise unsupported("matmul", "for a split array, or a batch, times the transpose of a DNDarray")
    return (b.t() @ a.t()).t()


@TransposedDNDarray._taken_by
@handles(operator.matmul, "matmul", "mm", "mv", torch.linalg.matmul, torch.sparse.mm, Tensor.__matmul__)
def matmul(function: Function, input: Operand, other: Operand, reduce: str = "sum") -> Any:
    if reduce != "sum":
        raise unsupported(function, f"with reduce={reduce!r} on a distributed array")
    a, b = (asarray(x) if is_foreign_sparse(x) else x for x in (input, other))
    if not isinstance(a, Operand) or not isinstance(b, Operand):
        raise TypeError(f"matmul takes arrays, not {type(a).__name__} and {type(b).__name__}: scale with * instead")
    if b.ndim > 2 or (a.ndim > 2 and not isinstance(a, DNDarray)):
        raise unsupported("matmul", "on batches of distributed matrices")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[0]:
        raise RuntimeError(
            f"the shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied: "
            "the first's last dimension must match the second's rows"
        )
    require_zero_fill("matmul", a, b)
    if any(isinstance(x, SparseTensor) and x.ndim == 1 for x in (a, b)):
        raise unsupported("matmul", "for a sparse vector and a distributed array")
    if isinstance(a, TransposedDNDarray) or isinstance(b, TransposedDNDarray):
        return _with_transposed(a, b)
    if isinstance(a, SparseTensor):
        assert isinstance(b, Distributed)
        axis = int(a.format == "csc")
        a = split_along(a, axis, b._partition.for_extent(a.shape[axis]))
    if not isinstance(a, Compressed):
        return _dense_first(a, b)
    return _times_sparse(a, b) if isinstance(b, Compressed | SparseTensor) else _times_dense(a, b)


@handles("dot", "vdot")
def dot(function: Function, input: Operand, other: Operand) -> Tensor:
    if input.ndim != 1 or input.shape != other.shape:
        raise RuntimeError(f"dot needs vectors of one length, but got {tuple(input.shape)} and {tuple(other.shape)}")
    partition = (input if isinstance(input, Distributed) else other)._partition  # type: ignore[union-attr]
    return total(partition.comm, function(rows_on(partition, input), rows_on(partition, other)))


@handles(functional.linear)
def linear(function: Function, input: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    if not isinstance(weight, Tensor):
        raise unsupported(function, "with a distributed weight")
    product = matmul(function, input, weight.t())
    if bias is None:
        return product
    if (dtype := autocast(torch.empty(0, dtype=bias.dtype, device=bias.device)).dtype) != product.dtype:
        raise RuntimeError(f"linear needs one dtype, but got {product.dtype} and {dtype}: convert one with .to()")
    return product + bias.to(dtype)
