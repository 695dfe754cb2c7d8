"""A matrix's structure, with the products and sums that solvers need."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import Primitive
from sparsum._autograd.products import sddmm, spmm
from sparsum._kernels.arrays import CPU
from sparsum._pattern import Pattern
from sparsum._tensor import wrap

Operator = Callable[[Tensor], Tensor]


def noise(size: int, seed: int) -> Tensor:
    """A fixed vector that is special to no matrix. It leaves the user's random stream alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(size, generator=generator, dtype=torch.float32, device=CPU).sub_(0.5)


def in_double(array: Tensor) -> Tensor:
    return array.to(torch.promote_types(array.dtype, torch.float64))


class Vectors:
    """Sums over vectors that one process holds."""

    start = 0
    is_split = False

    def over_ranks(self, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        return part

    def dot(self, left: Tensor, right: Tensor) -> Any:
        """A Python number with the same bits on every rank, so that all take the same branches."""
        return self.over_ranks(torch.vdot(left, right)).item()

    def norm(self, vector: Tensor) -> float:
        squared = self.dot(vector, vector).real
        limits = torch.finfo(vector.dtype)
        if not limits.tiny / limits.eps < squared < math.inf:
            largest = self.largest(vector)
            if 0 < largest < math.inf:  # Only the squares left the dtype's range.
                unit = max(largest, limits.tiny)  # A subnormal number's reciprocal overflows.
                return unit * self.norm(vector / unit)
        return math.sqrt(squared)

    def largest(self, array: Tensor) -> float:
        """The greatest magnitude, which is finite only if all are."""
        return self.over_ranks(array.abs().amax() if array.numel() else array.real.sum(), torch.maximum).item()

    def noise_like(self, vector: Tensor, seed: int) -> Tensor:
        return noise(len(vector), seed + self.start).to(vector)


class Layout(Vectors):
    """A matrix that one process holds. `flip` is 1 for its transpose."""

    spmm: Primitive = spmm
    sddmm: Primitive = sddmm

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.where: Any = pattern

    def operator(self, flip: int, values: Tensor) -> Operator:
        """The product with columns, outside autograd. Values are put in row order once, for all its calls."""
        ptr, idx, order = self.pattern.compressed(flip)
        rows, options = self.pattern, (flip,)  # It keeps its analysis from solve to solve.
        if order is not None:
            rows, options = Pattern("csr", (rows.shape[flip], rows.shape[1 - flip]), ptr, idx), (0,)
        values = gather(values, order).resolve_conj().contiguous()
        return lambda vector: spmm.compute(rows, options, values, vector)

    def diagonal(self, values: Tensor) -> Tensor:
        return torch.diagonal_copy(wrap(self.pattern, values), self.start)
