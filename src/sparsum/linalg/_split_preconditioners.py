"""`amg` and `ilu` of a matrix whose rows are split over ranks. Only a distributed operand brings this module in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._tensor import SparseTensor, eager_only, values_of, wrap
from sparsum.distributed._collectives import Route, concatenated
from sparsum.distributed._comm import on_all_ranks
from sparsum.distributed._partition import Partition
from sparsum.distributed._products import rows_on
from sparsum.distributed._redistribute import repartitioning
from sparsum.distributed._types import Compressed, DNDarray
from sparsum.linalg import _checks as checks
from sparsum.linalg._approximate_inverse import ApproximateInverse, applied, set_up
from sparsum.linalg._incomplete import IncompleteFactors
from sparsum.linalg._multigrid.amg import Multigrid, checked_near_null, modes_and_node_size, whole_multigrid
from sparsum.linalg._multigrid.ghosts import Shares, Window, gathered
from sparsum.linalg._multigrid.hierarchy import COARSEST_SHARE, FEWEST_TO_COARSEN, build_hierarchy
from sparsum.linalg._multigrid.matrices import Matrix

# On a level of this many rows, the six exchanges of a cycle cost more than doing all its work on every rank.
MOST_REPLICATED = 4000


def _unmoved(rows: Tensor) -> Tensor:
    return rows


class SplitInverse(ApproximateInverse):
    """A preconditioner on this rank's rows. `there` and `back` move them to the rows that `inner` takes."""

    def __init__(
        self,
        partition: Partition,
        inner: ApproximateInverse,
        there: Callable[[Tensor], Tensor] = _unmoved,
        back: Callable[[Tensor], Tensor] = _unmoved,
    ) -> None:
        self.shape, self.dtype, self.device = (partition.extent,) * 2, inner.dtype, inner.device
        self._partition, self._inner, self._there, self._back = partition, inner, there, back

    def _apply(self, b: Tensor, is_adjoint: bool = False) -> Tensor:
        return self._back(self._inner._apply(self._there(b), is_adjoint))

    @eager_only
    def __call__(self, b: Any) -> Any:
        """An approximation to `inv(A) @ b`, as a DNDarray that is split as A is. All ranks must call this."""
        if not (isinstance(b, DNDarray) and b._partition.comm is self._partition.comm):
            b = _whole(b, "b")
        checks.check_right_side(self, b)
        return DNDarray(applied(self, False, rows_on(self._partition, b)), self._partition)

    __matmul__ = __call__

    def __repr__(self) -> str:
        return f"On rank {self._partition.comm.rank} of {self._partition.comm.size}: {self._inner!r}"


class SplitFactors(SplitInverse, IncompleteFactors):
    """Those of this rank's diagonal block."""


class SplitMultigrid(SplitInverse, Multigrid):
    @property
    def nbytes(self) -> int:
        """The bytes of this rank's share of the levels."""
        assert isinstance(self._inner, Multigrid)
        return self._inner.nbytes


def _whole(operand: Any, name: str) -> Tensor:
    is_replicated = checks.is_distributed(operand) and operand.split is None
    return checks.dense_operand("a preconditioner", operand.larray if is_replicated else operand, name)


def _multigrid(partition: Partition, block: SparseTensor, near_null: Tensor | None) -> SplitInverse:
    if partition.comm.size == 1:
        return SplitMultigrid(partition, whole_multigrid(block, near_null))
    if partition.extent <= FEWEST_TO_COARSEN:  # The matrix is its own coarsest level.
        modes = None if near_null is None else concatenated(partition, near_null)
        inner = whole_multigrid(wrap(*gathered(partition, Matrix.of(block))), modes)
        own = slice(partition.start, partition.stop)
        return SplitMultigrid(partition, inner, lambda b: concatenated(partition, b), lambda x: x[own].clone())
    rows = Matrix.of(block).to(block.dtype)
    modes, size = modes_and_node_size(rows.pattern, near_null, Shares(partition))
    # A node that is cut goes to the rank that has its last unknown.
    aligned = Partition(partition.comm, tuple(offset - offset % size for offset in partition.offsets))
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    if aligned != partition:
        route = Route.between(partition, aligned)
        rows, modes = Matrix.of(repartitioning(rows.pattern, partition, aligned)(wrap(*rows))), route(modes)
        moves = route.__call__, route.back.__call__
    most_replicated = min(max(COARSEST_SHARE * partition.extent, FEWEST_TO_COARSEN), MOST_REPLICATED)
    window = Window(aligned, rows.pattern.arrays[1], most_replicated)
    A, modes = window.squared(rows).to(block.dtype, block.device), window.adopted(modes, Shares(aligned))
    nodes = window.in_whole(torch.arange(window.size, device=CPU)) // size if size > 1 else None
    hierarchy = build_hierarchy(A, modes, nodes, window)
    hierarchy = hierarchy._replace(nbytes=hierarchy.nbytes + A.pattern.store.nbytes)
    return SplitMultigrid(partition, Multigrid(block, hierarchy), *moves)


def _incomplete_factors(partition: Partition, block: SparseTensor) -> SplitInverse:
    def of_own_columns() -> IncompleteFactors:
        if not values_of(block).isfinite().all():
            raise checks.not_finite("A")
        square = block[:, partition.start : partition.stop]
        assert isinstance(square, SparseTensor)
        return IncompleteFactors(square)

    return SplitFactors(partition, on_all_ranks(partition.comm, of_own_columns))


def of_block(name: str, partition: Partition, block: SparseTensor, near_null: Tensor | None = None) -> SplitInverse:
    """From this rank's rows, with the whole's columns."""
    if name == "ilu":
        return set_up(name, block, lambda: _incomplete_factors(partition, block))
    checks.require_real_for_amg(block)
    return set_up(name, block, lambda: _multigrid(partition, block, near_null))


def of_distributed(name: str, A: Any, near_null: Any = None) -> SplitInverse:
    if not isinstance(A, Compressed):
        checks.square_matrix(name, A)
    checks.check_matrix(name, A)
    with torch.no_grad():
        A = A.tocsr()
        A._vouch()
        partition = A._partition
        if near_null is not None:
            if not (isinstance(near_null, DNDarray) and near_null._partition.comm is partition.comm):
                near_null = _whole(near_null, "near_null")
            near_null = rows_on(partition, checked_near_null(near_null, partition.extent)).detach()
    return of_block(name, partition, A._block, near_null)
