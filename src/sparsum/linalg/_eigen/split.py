"""An eigenproblem's vectors on several ranks. Only a distributed matrix brings this module in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsum.distributed._collectives import check_equal_gradient, shared, total
from sparsum.distributed._exchange import Communicator
from sparsum.linalg._eigen.space import Space


@dataclass(frozen=True, kw_only=True)
class SplitSpace(Space):
    comm: Communicator

    def total(self, part: Tensor) -> Tensor:
        return total(self.comm, part)

    def shared(self, whole: Tensor) -> Tensor:
        return shared(self.comm, whole)

    def check_agreement(self, gradient: Tensor) -> None:
        check_equal_gradient(self.comm, gradient)


def split_space(A: Any, axis: int, dtype: torch.dtype) -> Space:
    rows = A.partitions[axis]
    return SplitSpace(rows.extent, rows.length, dtype, A.device, rows.start, A.layout, comm=rows.comm)
