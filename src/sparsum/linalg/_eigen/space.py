"""The vectors of an eigenproblem, in double precision, and all sums over their entries."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum.linalg._checks import is_distributed
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._layout import Vectors, noise
from sparsum.linalg._operator import LinearMap

# Noise is drawn in pieces this long, so that a rank gets its share of the serial vector without drawing the rest.
NOISE_PIECE = 1 << 20
# The binary exponents of doubles lie within this of 0.
EXPONENTS = 1100


@dataclass(frozen=True)
class Space:
    """Of each vector's `size` entries, this process holds `length`, from `start` on."""

    size: int
    length: int
    dtype: torch.dtype
    device: torch.device = CPU
    start: int = 0
    layout: Vectors = field(default_factory=Vectors)

    @staticmethod
    def of(A: LinearMap, axis: int = 0) -> "Space":
        dtype = torch.promote_types(A.dtype, torch.float64)
        if not is_distributed(getattr(A, "matrix", None)):
            return Space(A.shape[axis], A.shape[axis], dtype, A.device)
        from sparsum.linalg._eigen.split import split_space

        return split_space(A, axis, dtype)

    def stacked_on(self, other: "Space") -> "Space":
        """For sums only: a rank's entries are no longer consecutive."""
        return dataclasses.replace(self, size=self.size + other.size, length=self.length + other.length)

    def total(self, part: Tensor) -> Tensor:
        """The sum over the ranks, with the same bits on all."""
        return part

    def shared(self, whole: Tensor) -> Tensor:
        """For a tensor that all ranks hold, where it meets their own entries and a derivative may pass."""
        return whole

    def check_agreement(self, gradient: Tensor) -> None:
        """Raises unless a tensor that all ranks hold got the same gradient on each."""

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        return self.total(left.mH @ right)

    def dots(self, left: Tensor, right: Tensor) -> Tensor:
        """The real part of each pair of columns' inner product."""
        return self.total((left.conj() * right).real.sum(0))

    def norms(self, columns: Tensor) -> Tensor:
        return self.dots(columns, columns).sqrt()

    def peaks(self, columns: Tensor) -> Tensor:
        """Each column's greatest magnitude."""
        sizes = columns.detach().abs()
        return self.layout.over_ranks(sizes.amax(0) if len(sizes) else sizes.sum(0), torch.maximum)

    def quantile(self, sizes: Tensor, share: float) -> float:
        """The power of two under that quantile of the sizes that are not zero, or 1. Ranks add up a histogram."""
        exponents = torch.frexp(sizes[sizes > 0]).exponent + EXPONENTS
        counts = self.total(torch.bincount(exponents, minlength=2 * EXPONENTS)).cumsum(0)
        if not (count := int(counts[-1])):
            return 1.0
        return max(math.ldexp(0.5, int((counts <= share * count).sum()) - EXPONENTS), torch.finfo(sizes.dtype).tiny)

    def tensor(self, small: Any) -> Tensor:
        return torch.tensor(small, dtype=self.dtype, device=self.device)

    def zeros(self, *width: int) -> Tensor:
        return torch.zeros(self.length, *width, dtype=self.dtype, device=self.device)

    def identity(self) -> Tensor:
        columns = self.zeros(self.size)
        columns.diagonal(self.start).fill_(1)
        return columns

    def noise(self, seed: int) -> Tensor:
        """The same vector however it is split."""
        stop, (first, skipped) = self.start + self.length, divmod(self.start, NOISE_PIECE)
        pieces = [
            noise(min(NOISE_PIECE, stop - begin), seed + begin)
            for begin in range(first * NOISE_PIECE, stop + 1, NOISE_PIECE)
        ]
        return torch.cat(pieces)[skipped:].to(self.device, self.dtype)

    def noise_columns(self, count: int, first_seed: int = 0) -> Tensor:
        return torch.stack([self.noise(first_seed + i) for i in range(count)], 1)

    def phases(self, vectors: Tensor) -> Tensor:
        """What sets each vector's sign, or phase, against a fixed direction, so that it moves smoothly with A."""
        parts = self.total((self.noise(0).to(vectors)[:, None] * vectors).sum(0))
        return self.shared(torch.where(parts == 0, 1, parts).sgn().conj())


def on_host(small: Tensor) -> Array:
    return small.numpy(force=True)
