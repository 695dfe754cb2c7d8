"""A square matrix's structure, whole or split over ranks, with the products and sums that solvers need."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.products import sddmm, spmm
from sparsum._kernels.arrays import CPU
from sparsum._pattern import Pattern
from sparsum._tensor import wrap
from sparsum.distributed._comm import combined
from sparsum.distributed._halo_products import halo_of, halo_sddmm, halo_spmm
from sparsum.distributed._types import Compressed

Operator = Callable[[Tensor], Tensor]


def noise(size: int, seed: int) -> Tensor:
    """A fixed vector that is special to no matrix. It leaves the user's random stream alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(size, generator=generator, dtype=torch.float32, device=CPU).sub_(0.5)


class Layout:
    """A matrix that one process holds. `flip` is 1 for its transpose."""

    start = 0
    spmm, sddmm = spmm, sddmm

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.where: Any = pattern

    def operator(self, flip: int, values: Tensor) -> Operator:
        """The product with a vector, outside autograd. Values are put in row order once, for all its calls."""
        ptr, idx, order = self.pattern.compressed(flip)
        rows, values = Pattern("csr", self.pattern.shape, ptr, idx), gather(values, order).resolve_conj().contiguous()
        return lambda vector: spmm.forward(rows, (0,), values, vector)

    def diagonal(self, values: Tensor) -> Tensor:
        return torch.diagonal_copy(wrap(self.pattern, values), self.start)

    def over_ranks(self, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        return part

    def dot(self, left: Tensor, right: Tensor) -> Any:
        """A Python number with the same bits on every rank, so that all take the same branches."""
        return self.over_ranks(torch.vdot(left, right)).item()

    def norm(self, vector: Tensor) -> float:
        squared = self.dot(vector, vector).real
        if math.isfinite(squared) or not math.isfinite(largest := self.largest(vector)):
            return math.sqrt(squared)
        return largest * self.norm(vector / largest)  # Only the squares overflowed.

    def largest(self, array: Tensor) -> float:
        """The greatest magnitude, which is finite only if all are."""
        return self.over_ranks(array.abs().amax() if array.numel() else array.real.sum(), torch.maximum).item()

    def noise_like(self, vector: Tensor, seed: int) -> Tensor:
        return noise(len(vector), seed + self.start).to(vector)


class SplitLayout(Layout):
    """This rank's rows of a matrix. Vectors are split as the rows are."""

    spmm, sddmm = halo_spmm, halo_sddmm

    def __init__(self, matrix: Compressed) -> None:
        partition = matrix._partition
        self.pattern, self.where = matrix._rows, halo_of(matrix, partition)
        self.comm, self.start = partition.comm, partition.start

    def operator(self, flip: int, values: Tensor) -> Operator:
        return lambda vector: halo_spmm.forward(self.where, (flip,), values, vector)

    def over_ranks(self, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        return combined(self.comm, part, combine)
