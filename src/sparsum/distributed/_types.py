"""The kinds of distributed array."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._ops.common.convert import to_format
from sparsum._ops.create.construct import asarray
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum.distributed import _redistribute as redistribute
from sparsum.distributed._array import Distributed, dispatch, tracked
from sparsum.distributed._collectives import Route, concatenated
from sparsum.distributed._dispatch import Function, unsupported
from sparsum.distributed._partition import Partition
from sparsum.distributed._structure import Structure, agree_on_structure


class DNDarray(Distributed):
    """A dense array whose rows are divided among the ranks. `sparsum.distributed.array` makes one."""

    def counts_displs(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Each rank's number of rows, and its first row."""
        return self._counts_displs(self._partition)

    @property
    @tracked
    def T(self) -> "DNDarray | TransposedDNDarray":
        """The transpose of a matrix, for a product such as `X.T @ Y`. It shares the values, and nothing moves."""
        if self.ndim > 2:
            raise unsupported("T", "on a distributed array of more than two dimensions")
        return self if self.ndim == 1 else TransposedDNDarray(self._block.T, self._partition)

    def reordered(self, order: "DNDarray | Tensor") -> "DNDarray":
        """A copy whose row i is this array's row `order[i]`.

        Args:
            order: A permutation, such as `partition` gives. If it is split, the result is split as it is.
        """
        return dispatch(DNDarray.reordered, self, order)  # type: ignore[no-any-return]

    def _whole(self) -> Tensor:
        return concatenated(self._partition, self._block)

    @tracked
    def to_sparse_csr(self) -> "DCSR_matrix":
        return DCSR_matrix(asarray(self._block, format="csr"), self._partition)

    @tracked
    def to_sparse_csc(self) -> "DCSC_matrix":
        return self.to_sparse_csr().tocsc()

    def _on(self, partition: Partition) -> Tensor:
        return self._block if partition == self._partition else Route.between(self._partition, partition)(self._block)

    @tracked
    def _moved_to(self, partition: Partition) -> "DNDarray":
        return DNDarray(self._on(partition), partition)

    def __repr__(self) -> str:
        return self._describe(larray=self._block)


class TransposedDNDarray(Distributed):
    """`X.T`, whose columns are divided among the ranks. It takes part in products, and in nothing else."""

    _axis = 1
    _handlers: ClassVar[set[Function]] = set()

    @property
    @tracked
    def T(self) -> DNDarray:
        return DNDarray(self._block.T, self._partition)

    def _whole(self) -> Tensor:
        return self.T._whole().T

    def _on(self, partition: Partition) -> Tensor:
        return self.T._on(partition).T

    def __repr__(self) -> str:
        return self._describe(larray=self._block)


class Sparse(Distributed):
    """What the ranks know together about a sparse array, and how its entries move between them."""

    _block: SparseTensor
    format: ClassVar[str]

    def __init__(self, block: SparseTensor, partition: Partition, structure: Structure | None = None) -> None:
        super().__init__(block, partition)
        # Aliases share this list, so that each learns of a write that changes the pattern.
        self._agreed = [structure or agree_on_structure(block._pattern, partition)]

    @property
    def _structure(self) -> Structure:
        return self._agreed[0]

    @property
    def _traits(self) -> tuple[Any, ...]:
        return self.dtype, self.fill_value

    def _note_new_pattern(self) -> None:
        self._agreed[0] = agree_on_structure(self._block._pattern, self._partition)

    def _alias(self, block: SparseTensor) -> Any:
        alias = _kind_of(block)(block, self._partition, self._structure)
        alias._agreed = self._agreed
        return alias

    @tracked
    def detach(self) -> Self:
        """This array outside autograd. It shares the pattern and the values."""
        return self._alias(self._block.detach())  # type: ignore[no-any-return]

    def _with(self, block: SparseTensor) -> Self:
        return type(self)(block, self._partition, self._structure)

    @classmethod
    def _of_rows(cls, rows: SparseTensor, partition: Partition) -> Self:
        return cls(redistribute.on_pattern(rows._pattern.T, rows) if cls._axis else rows, partition)

    def _check_pattern(self) -> None:
        if not self._structure.describes(self._block._pattern):
            raise RuntimeError(
                f"the pattern of larray has changed on rank {self.comm.rank}, and the other ranks cannot know: "
                "make a new matrix from it with is_split="
            )

    @property
    def _rows(self) -> Pattern:
        """The block's pattern with the split axis first."""
        self._check_pattern()
        return self._block._pattern.T if self._axis else self._block._pattern

    @property
    def _entries(self) -> Partition:
        self._check_pattern()
        return Partition.of_lengths(self._partition.comm, self._structure.counts)

    @property
    def larray(self) -> SparseTensor:
        """This rank's block, with global numbers along the axis that is not split. It shares values and autograd."""
        return self._lend_block()  # type: ignore[no-any-return]

    @property
    def nnz(self) -> int:
        """The number of entries on all ranks together."""
        return self._entries.extent

    gnnz = nnz

    @property
    def lnnz(self) -> int:
        return self._block.nnz

    @property
    def fill_value(self) -> complex:
        return self._block.fill_value  # type: ignore[no-any-return]

    @property
    def ldata(self) -> Tensor:
        return self.larray.values()

    def counts_displs(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Each rank's number of entries, and the place of its first one among all."""
        return self._counts_displs(self._entries)

    counts_displs_nnz = counts_displs

    def keep(self, mask: Distributed | Tensor) -> Self:
        """The entries at which `mask` is true, as `SparseTensor.keep` gives them.

        Args:
            mask: A bool array that broadcasts: dense or sparse, split or plain.
        """
        return dispatch(Sparse.keep, self, mask)  # type: ignore[no-any-return]

    def keep_topk(self, k: int, dim: int = -1, *, largest: bool = True) -> Self:
        """Each line's best entries, as `SparseTensor.keep_topk` gives them.

        Args:
            k: The most entries that a line keeps.
            dim: The dimension along which the lines run.
            largest: False keeps the least.
        """
        return dispatch(Sparse.keep_topk, self, k, dim, largest=largest)  # type: ignore[no-any-return]

    def keep_random(
        self, k: int, dim: int = -1, *, weighted: bool = False, generator: torch.Generator | None = None
    ) -> Self:
        """A sample of each line's entries, the very one that `SparseTensor.keep_random` draws from the whole.

        Args:
            k: The most entries that a line keeps.
            dim: The dimension along which the lines run.
            weighted: Whether an entry's chance is in proportion to its value.
            generator: It must be in one state on every rank. By default torch's own.
        """
        return dispatch(Sparse.keep_random, self, k, dim, weighted=weighted, generator=generator)  # type: ignore[no-any-return]

    @tracked
    def eliminate_zeros(self) -> Self:
        """A new array without the entries that equal the fill."""
        return type(self)(self._block.eliminate_zeros(), self._partition)

    def _move_to(self, axis: int, partition: Partition) -> redistribute.Move:
        plan = redistribute.repartitioning if axis == self._axis else redistribute.transposing
        return plan(self._rows, self._partition, partition)

    @classmethod
    def _copy_of(cls, matrix: "Sparse", partition: Partition) -> Self:
        return cls._of_rows(matrix._move_to(cls._axis, partition)(matrix._block), partition)

    def _laid_out(self, axis: int, partition: Partition) -> "Sparse":
        """This matrix as an operand beside another. The plan is kept, since operands meet again in the next step."""
        if (axis, partition) == (self._axis, self._partition):
            return self
        key = "layout", axis == self._axis, partition
        move = self._structure.plan(key, lambda: self._move_to(axis, partition))
        return (type(self) if axis == self._axis else KINDS[axis])._of_rows(move(self._block), partition)

    def _on(self, partition: Partition) -> Tensor:
        rows = self._move_to(self._axis, partition)(self._block)
        return redistribute.on_pattern(rows._pattern.T, rows) if self._axis else rows

    def __repr__(self) -> str:
        fill = {"fill_value": self.fill_value} if self.fill_value != 0 else {}
        return self._describe(nnz=sum(self._structure.counts), lnnz=self.lnnz, **fill)


class Compressed(Sparse):
    """A sparse matrix. CSC is the CSR of the transpose, so the work is written once, on rows."""

    @property
    def lindptr(self) -> Tensor:
        return as_dense_view(arrays.copy(self._block._pattern.arrays[0], torch.int64))

    @property
    def lindices(self) -> Tensor:
        return as_dense_view(arrays.copy(self._block._pattern.arrays[1], torch.int64))

    @property
    @tracked
    def indptr(self) -> Tensor:
        """The pointers of the whole matrix. Like `indices` and `data`, it is a read-only copy from all ranks."""
        return as_dense_view(self._gathered_pointers())

    def _gathered_pointers(self) -> Tensor:
        return redistribute.pointers(concatenated(self._partition, self._rows.arrays[0].diff().long()))

    @property
    @tracked
    def indices(self) -> Tensor:
        return as_dense_view(concatenated(self._entries, self._rows.arrays[1].long()))

    @property
    @tracked
    def data(self) -> Tensor:
        return as_dense_view(concatenated(self._entries, values_of(self._block)))

    gindptr, gindices, gdata = indptr, indices, data

    @tracked
    def global_indptr(self) -> DNDarray:
        """`indptr` as a split array: each rank has the pointers of its own lines, and the last also the end."""
        rows, is_last = self._partition, self._partition.comm.rank == self._partition.comm.size - 1
        ptr = self._rows.arrays[0][: rows.length + is_last].long() + self._entries.start
        return DNDarray(ptr, Partition(rows.comm, (*rows.offsets[:-1], rows.extent + 1)))

    def reordered(self, order: DNDarray | Tensor) -> Self:
        """The square matrix `A[order][:, order]`, with its rows and its columns renumbered alike.

        Args:
            order: A permutation, such as `partition` gives. If it is split, the result is split as it is.
        """
        return dispatch(Compressed.reordered, self, order)  # type: ignore[no-any-return]

    @property
    @tracked
    def T(self) -> "Compressed":
        """The transpose, which shares the values. CSR becomes CSC, and nothing moves."""
        return self._alias(self._block.T)  # type: ignore[no-any-return]

    def _whole(self) -> SparseTensor:
        index_dtype = arrays.index_dtype_for(self.nnz, *self.shape)
        idx = concatenated(self._entries, self._rows.arrays[1].to(index_dtype))
        pattern = Pattern(self.format, self.shape, self._gathered_pointers().to(index_dtype), idx)
        return wrap(pattern, concatenated(self._entries, values_of(self._block)), self.fill_value)

    @tracked
    def to_dense(self) -> DNDarray:
        rows = self.tocsr()
        return DNDarray(rows._block.to_dense(), rows._partition)

    todense = to_dense

    @tracked
    def tocsr(self) -> "DCSR_matrix":
        """This matrix if it is CSR, and otherwise a copy that is split by rows."""
        return self if isinstance(self, DCSR_matrix) else DCSR_matrix._copy_of(self, self._other_partition)

    @tracked
    def tocsc(self) -> "DCSC_matrix":
        """This matrix if it is CSC, and otherwise a copy that is split by columns."""
        return self if isinstance(self, DCSC_matrix) else DCSC_matrix._copy_of(self, self._other_partition)

    @tracked
    def balance(self) -> Self:
        """A copy whose ranks hold as nearly the same number of entries as whole rows, or columns, allow."""
        ptr = self._rows.arrays[0]
        return self._copy_of(self, redistribute.balanced_partition(ptr, self._partition, self._entries))

    @property
    def _other_partition(self) -> Partition:
        return self._partition.for_extent(self.shape[1 - self._axis])


class DCSR_matrix(Compressed):
    """A CSR matrix whose rows are divided among the ranks. `sparse_csr_matrix` makes one."""

    _axis, format = 0, "csr"


class DCSC_matrix(Compressed):
    """A CSC matrix whose columns are divided among the ranks. `sparse_csc_matrix` makes one."""

    _axis, format = 1, "csc"


class DCOO_tensor(Sparse):
    """A COO tensor, other than a matrix, whose first axis is divided among the ranks. `sparse_coo_tensor` makes one."""

    _axis, format = 0, "coo"
    _handlers: ClassVar[set[Function]] = set()

    def _whole(self) -> SparseTensor:
        coords = concatenated(self._entries, redistribute.global_coords(self._rows, self._partition).T)
        pattern = Pattern.from_sorted(coords.T.contiguous(), self.shape)
        return wrap(pattern, concatenated(self._entries, values_of(self._block)), self.fill_value)

    @tracked
    def to_dense(self) -> DNDarray:
        return DNDarray(self._block.to_dense(), self._partition)


KINDS: tuple[type[Compressed], ...] = (DCSR_matrix, DCSC_matrix)


def _kind_of(block: SparseTensor) -> type[Sparse]:
    return DCOO_tensor if block.format == "coo" else KINDS[block._pattern.major]


def from_blocks(block: Tensor, partition: Partition, axis: int = 0, structure: Structure | None = None) -> Distributed:
    """The array that the ranks' results make up, side by side along `axis`."""
    if isinstance(block, SparseTensor):
        kind = KINDS[axis] if len(block._pattern.shape) == 2 else DCOO_tensor
        return kind(to_format(block, kind.format), partition, structure)
    if axis == 0:
        return DNDarray(block, partition)
    rows = partition.for_extent(block.shape[0])
    return DNDarray(redistribute.whole_rows(block, partition, rows), rows)
