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
from sparsum.linalg._iterative.operands import Operands
from sparsum.linalg._layout import Layout, Operator


class SplitLayout(Layout):
    """This rank's rows of a matrix. Vectors are split as the rows are."""

    spmm, sddmm = halo_spmm, halo_sddmm

    def __init__(self, matrix: Compressed) -> None:
        partition = matrix._partition
        self.pattern, self.where = matrix._rows, halo_of(matrix, partition)
        self.comm, self.start = partition.comm, partition.start

    def operator(self, flip: int, values: Tensor) -> Operator:
        return lambda vector: halo_spmm.compute(self.where, (flip,), values, vector)

    def over_ranks(self, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        return combined(self.comm, part, combine)


class SplitOperands(Operands):
    def __init__(self, name: str, A: Any) -> None:
        if not isinstance(A, Compressed):
            checks.square_matrix(name, A)
        checks.check_matrix(name, A)
        self.name, self.matrix, self.values = name, A, values_of(A._block)
        self.partition, self.flip = A._partition, A._axis
        self.layout = SplitLayout(A) if A._partition.comm.size > 1 else Layout(A._rows)

    def inward(self, operand: Any, name: str) -> Tensor:
        if isinstance(operand, DNDarray) and operand._partition.comm is self.partition.comm:
            checks.check_right_side(self.matrix, operand, name)
            return rows_on(self.partition, operand)
        return rows_on(self.partition, super().inward(operand, name))

    def outward(self, rows: Tensor) -> Any:
        return DNDarray(rows, self.partition)
