"""The iterative solvers' operands on several ranks. Only a distributed operand brings this module in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._tensor import values_of
from sparsum.distributed._comm import combined
from sparsum.distributed._halo_products import halo_of, halo_sddmm, halo_spmm
from sparsum.distributed._products import rows_on
from sparsum.distributed._types import Compressed, DNDarray
from sparsum.linalg import _checks as checks
from sparsum.linalg._layout import Layout, Operator
from sparsum.linalg._operator import MatrixMap


class SplitLayout(Layout):
    """This rank's rows of a matrix. Vectors are split as the rows are."""

    is_split = True
    spmm, sddmm = halo_spmm, halo_sddmm

    def __init__(self, matrix: Compressed) -> None:
        partition = matrix._partition
        self.pattern, self.where = matrix._rows, halo_of(matrix, matrix._other_partition)
        self.comm, self.start = partition.comm, partition.start

    def operator(self, flip: int, values: Tensor) -> Operator:
        return lambda vector: halo_spmm.compute(self.where, (flip,), values, vector)

    def over_ranks(self, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        return combined(self.comm, part, combine)


class SplitMap(MatrixMap):
    def __init__(self, name: str, A: Compressed) -> None:
        layout = SplitLayout(A) if A._partition.comm.size > 1 else Layout(A._rows)
        super().__init__(name, A, layout, values_of(A._block), A._axis)
        self.partitions = [A._partition.for_extent(extent) for extent in A.shape]

    def own_length(self, axis: int = 0) -> int:
        return self.partitions[axis].length

    def inward(self, operand: Any, name: str, axis: int = 0) -> Tensor:
        partition = self.partitions[axis]
        if isinstance(operand, DNDarray) and operand._partition.comm is partition.comm:
            checks.check_right_side(self, operand, name, axis)
            return rows_on(partition, operand)
        return rows_on(partition, super().inward(operand, name, axis))

    def outward(self, rows: Tensor, axis: int = 0) -> Any:
        return DNDarray(rows, self.partitions[axis])


def split_map(name: str, A: Any, square: bool) -> SplitMap:
    if not isinstance(A, Compressed):
        checks.square_matrix(name, A)
    checks.check_matrix(name, A, square=square)
    return SplitMap(name, A)
