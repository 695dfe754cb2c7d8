"""What an iterative solver knows of A's rows: their sizes, which are penalties, and whether they mirror its columns."""

import functools
import math

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._layout import Layout, Operator, in_double

# Rows within this factor of one another count as one size.
SAME_SIZE = 10
# A penalty row is this many times the smallest row, and its diagonal is this many times the rest of it.
PENALTY = 1e3
# Less asymmetry than this, as from rounding or from gradcheck's steps, rarely keeps cg from converging.
MOST_ASYMMETRY = 1e-3


class Equations:
    """The rows of A, or of its transpose. `like` is any vector of the system."""

    def __init__(self, layout: Layout, flip: int, values: Tensor, like: Tensor) -> None:
        self.layout, self.flip, self.values, self.multiply = layout, flip, values, layout.operator(flip, values)
        self.sizes = layout.operator(flip, values.abs().to(values.dtype))(torch.ones_like(like)).real
        self.like, limits = like, torch.finfo(like.dtype)
        inverses = torch.where(self.sizes > 0, self.sizes.clamp(limits.tiny, limits.max).reciprocal(), 0)
        smallest = 1 / (layout.largest(inverses) or 1)
        # What scales each row to the size of the smallest, or None if they are of one size already.
        self.weights: Tensor | None = None
        # The inverse of the diagonal in penalty rows and 0 in others, and what scales only those rows down.
        self.relaxation: Tensor | None = None
        self.balance: Operator | None = None
        if layout.largest(self.sizes) <= SAME_SIZE * smallest:
            return
        self.weights, diagonal = inverses * smallest, layout.diagonal(values)
        is_penalty = (self.sizes > PENALTY * smallest) & (diagonal.abs() > (1 - 1 / PENALTY) * self.sizes)
        if layout.over_ranks(is_penalty.sum()):
            self.relaxation = torch.where(is_penalty, diagonal.reciprocal(), 0)
            usual = layout.largest(torch.where(is_penalty, 0, self.sizes)) / 2
            self.balance = torch.where(is_penalty, usual * inverses, 1).mul

    @functools.cached_property
    def multiply_in_double(self) -> Operator:
        return self.layout.operator(self.flip, in_double(self.values))

    def residual(self, b: Tensor, x: Tensor) -> Tensor:
        """In the precision of x."""
        return b - (self.multiply if x.dtype == self.values.dtype else self.multiply_in_double)(x)

    def scaled_norm(self, vector: Tensor) -> float:
        return 0.0 if self.weights is None else self.layout.norm(vector * self.weights)

    def probe_symmetry(self) -> None:
        """u^H (A v) = (A u)^H v for arbitrary u and v. It needs no transpose, but can miss a few odd rows."""
        layout, roots = self.layout, 1 if self.weights is None else self.weights.sqrt()
        u, v = (layout.noise_like(self.like, seed) * roots for seed in (1, 2))
        of_u, of_v = self.multiply(u), self.multiply(v)
        size = layout.norm(of_u * roots) + layout.norm(of_v * roots)
        if abs(layout.dot(u, of_v) - layout.dot(of_u, v)) > MOST_ASYMMETRY * size > 0:
            raise _not_symmetric()

    def check_symmetry(self) -> None:
        """A v = A^H v, row by row."""
        v = self.layout.noise_like(self.like, 1)
        gaps = self.multiply(v) - self.layout.operator(1 - self.flip, self.values)(v).conj()
        if MOST_ASYMMETRY < self.layout.largest(torch.where(self.sizes > 0, gaps.abs() / self.sizes, 0)) < math.inf:
            raise _not_symmetric()


def _not_symmetric() -> Exception:
    return LinAlgError(
        "cg needs a symmetric or Hermitian positive definite matrix, and this one is not symmetric: "
        "use bicgstab or gmres"
    )
