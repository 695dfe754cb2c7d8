"""Distributed arrays from the whole or from blocks. The ranks compare what they were given before going on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.create.construct import Device, asarray, is_foreign_sparse
from sparsum._pattern.arrange import check_element_count
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum.distributed._array import Distributed, tracked
from sparsum.distributed._collectives import own_block
from sparsum.distributed._comm import compare_lent, numbers_of_all, on_all_ranks, require_same
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._exchange import Communicator, as_communicator, calling
from sparsum.distributed._gradients import check_block_gradient, mark_block
from sparsum.distributed._lineage import Lineage, checksum
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import (
    DCOO_tensor,
    DCSC_matrix,
    DCSR_matrix,
    DNDarray,
    Sparse,
    TransposedDNDarray,
    from_blocks,
)

Axis = int | None


def check_split(name: str, axis: int, rank: int, split: Axis, is_split: Axis) -> None:
    if split is not None and is_split is not None:
        raise ValueError("give split= with the whole or is_split= with this rank's block, and not both")
    for given in (split, is_split):
        if given is not None and (type(given) is not int or given not in (axis, axis - rank)):
            raise ValueError(f"{name} can be split along axis {axis} only, not {given!r}")


def new_lineage(comm: Communicator) -> AbstractContextManager[None]:
    """For making an array from nothing distributed. The count of exchanges tells it from every other array."""
    return calling(comm, Lineage(comm._exchanges + 1))


def _agreed(
    name: str, axis: int, obj: Any, convert: Callable[[], Tensor], split: Axis, is_split: Axis, comm: Communicator
) -> tuple[Tensor, Partition]:
    """This rank's block, and the partition."""

    def checked() -> Tensor:
        tensor = convert()
        if not tensor.dim():
            raise ValueError(f"{name} needs at least one dimension: use a plain Tensor for a scalar")
        check_split(name, axis, tensor.dim(), split, is_split)
        return tensor

    tensor = on_all_ranks(comm, checked)
    sizes = ["any" if is_split is not None and dim == axis else str(size) for dim, size in enumerate(tensor.shape)]
    facts = {
        "the kind of array": name,
        "split": f"is_split={axis}" if is_split is not None else f"split={None if split is None else axis}",
        "the shape": f"({', '.join(sizes)})",
        "the dtype": str(tensor.dtype),
        "the kind of device": tensor.device.type,
        "requires_grad": str(tensor.requires_grad),
    }
    if isinstance(tensor, SparseTensor):
        facts["the fill_value"] = str(tensor.fill_value)
        facts["the number of entries"] = str(tensor.nnz if is_split is None else "any")
    if is_split is None and comm.size > 1:
        facts["the contents of the whole (a rank's own block goes with is_split=)"] = f"checksum {checksum(tensor):x}"
    require_same(comm, facts)
    check_gpus(comm, tensor.device)
    if is_split is not None:
        lengths, lent = numbers_of_all(comm, tensor.shape[axis], len(comm._lent))
        if any(lent):
            compare_lent(comm)
        if tensor.requires_grad:
            check_block_gradient(comm, obj if isinstance(obj, Tensor) else tensor)
        mark_block(tensor)
        partition = Partition.of_lengths(comm, lengths)
        check_element_count([*tensor.shape[:axis], partition.extent, *tensor.shape[axis + 1 :]])
        return tensor, partition
    if split is None:
        return tensor, Partition.even(comm._alone, tensor.shape[axis])
    partition = Partition.even(comm, tensor.shape[axis])
    block = own_block(partition, tensor, axis)
    # A copy lets the whole be freed, and may be written to.
    if isinstance(block, SparseTensor):
        return wrap(block._pattern, values_of(block).clone(), block.fill_value), partition
    return block.clone(), partition


def _resplit(name: str, axis: int, obj: Any, split: Axis, is_split: Axis, comm: Any) -> Partition | None:
    """The even partition for a split array that is to be laid out anew, or None if `obj` is not one."""
    if not isinstance(obj, Distributed) or obj.split is None:
        return None
    if comm is not None and as_communicator(comm) is not obj.comm:
        raise ValueError("an array cannot move to another communicator: gather() it first")
    check_split(name, axis, obj.ndim, split, is_split)
    if is_split is not None and obj._axis == axis:
        return obj._partition
    if split is None and is_split is None:
        raise ValueError("this array is already split: pass split=, or call gather() to replicate it")
    return Partition.even(obj.comm, obj.shape[axis])


def _check_rank(kind: type[Sparse], shape: torch.Size) -> None:
    if (kind is DCOO_tensor) == (len(shape) == 2):
        remedy = "sparse_csr_matrix" if len(shape) == 2 else "sparse_coo_tensor"
        raise ValueError(f"a {kind.__name__} cannot have the shape {tuple(shape)}: use {remedy}")


def _sparsified(x: DNDarray) -> Distributed:
    return from_blocks(asarray(x._block), x._partition)


def _sparse(kind: type[Sparse], obj: Any, dtype: Any, split: Axis, is_split: Axis, device: Device, comm: Any) -> Any:
    axis = kind._axis
    if isinstance(obj, Distributed):
        _check_rank(kind, obj.shape)
    if isinstance(obj, TransposedDNDarray):
        obj = obj.T.to_sparse_csr().T
    if isinstance(obj, DNDarray) and obj.split is not None:
        obj = tracked(_sparsified)(obj)
    if partition := _resplit(kind.__name__, axis, obj, split, is_split, comm):
        return tracked(kind._copy_of)(obj, partition).to(device=device, dtype=dtype)

    def convert() -> Tensor:
        given = obj._block if isinstance(obj, Distributed) else obj
        tensor = asarray(given, format=kind.format, dtype=dtype, device=device)
        _check_rank(kind, tensor.shape)
        return tensor

    with new_lineage(comm := _comm_for(obj, comm)):
        block, partition = _agreed(kind.__name__, axis, obj, convert, split, is_split, comm)
        assert isinstance(block, SparseTensor)
        return kind(block, partition)


def _comm_for(obj: Any, comm: Any) -> Communicator:
    return obj.comm if comm is None and isinstance(obj, Distributed) else as_communicator(comm)


def sparse_csr_matrix(
    obj: Any,
    dtype: torch.dtype | None = None,
    split: int | None = None,
    is_split: int | None = None,
    device: Device = None,
    comm: Any = None,
) -> DCSR_matrix:
    """A CSR matrix from anything that `sparsum.asarray` takes, or from a distributed array. All ranks must call this.

    With `split=0` each rank passes the whole and keeps a copy of its rows; the first `n % size` ranks get one more.
    With `is_split=0` each passes its own rows, with global column numbers. With neither, the matrix is replicated.
    `comm` is an mpi4py Comm or a ProcessGroup, and `MPI_WORLD` by default.
    """
    return _sparse(DCSR_matrix, obj, dtype, split, is_split, device, comm)  # type: ignore[no-any-return]


def sparse_csc_matrix(
    obj: Any,
    dtype: torch.dtype | None = None,
    split: int | None = None,
    is_split: int | None = None,
    device: Device = None,
    comm: Any = None,
) -> DCSC_matrix:
    """As `sparse_csr_matrix`, but CSC, and split along axis 1."""
    return _sparse(DCSC_matrix, obj, dtype, split, is_split, device, comm)  # type: ignore[no-any-return]


def sparse_coo_tensor(
    obj: Any,
    dtype: torch.dtype | None = None,
    split: int | None = None,
    is_split: int | None = None,
    device: Device = None,
    comm: Any = None,
) -> DCOO_tensor:
    """As `sparse_csr_matrix`, for a tensor of one dimension, or of three or more. It is COO, and split along axis 0."""
    return _sparse(DCOO_tensor, obj, dtype, split, is_split, device, comm)  # type: ignore[no-any-return]


def array(
    obj: Any,
    dtype: torch.dtype | None = None,
    *,
    split: int | None = None,
    is_split: int | None = None,
    device: Device = None,
    comm: Any = None,
) -> DNDarray:
    """A dense array, split along axis 0 or replicated. The options are those of `sparse_csr_matrix`."""
    if isinstance(obj, TransposedDNDarray) and obj.split is not None:
        obj = tracked(lambda x: from_blocks(x._block, x._partition, 1))(obj)
    if isinstance(obj, Sparse):
        raise TypeError("array() takes dense data: call to_dense() on a sparse matrix")
    if partition := _resplit("DNDarray", 0, obj, split, is_split, comm):
        return obj._moved_to(partition).to(device=device, dtype=dtype, copy=True)  # type: ignore[no-any-return]

    def convert() -> Tensor:
        if isinstance(obj, SparseTensor) or is_foreign_sparse(obj):
            raise TypeError("array() takes dense data: use sparse_csr_matrix(), or call to_dense()")
        return checks.as_dense(obj._block if isinstance(obj, Distributed) else obj, "the input", dtype).to(device)

    with new_lineage(comm := _comm_for(obj, comm)):
        return DNDarray(*_agreed("DNDarray", 0, obj, convert, split, is_split, comm))
