"""What an iterative solver knows of A's rows: their sizes, which are penalties, and whether they mirror its columns."""

import functools
import math

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._iterative.batch import scaling
from sparsum.linalg._layout import Layout, Operator, Vectors, in_double

# Rows within this factor of one another count as one size.
SAME_SIZE = 10
# A penalty row is this many times the smallest row, and its diagonal is this many times the rest of it.
PENALTY = 1e3
# Less asymmetry than this, as from rounding or from gradcheck's steps, rarely keeps cg from converging.
MOST_ASYMMETRY = 1e-3


class Equations:
    """A system that is known by its product alone. `like` is any of its vectors."""

    # What scales each row to the size of the smallest, or None if they are of one size already.
    weights: Tensor | None = None
    # The inverse of the diagonal in penalty rows and 0 in others, and what scales only those rows down.
    relaxation: Tensor | None = None
    balance: Operator | None = None

    def __init__(self, layout: Vectors, multiply: Operator, like: Tensor) -> None:
        self.layout, self.multiply, self.like = layout, multiply, like
        self.has_double = like.real.dtype == torch.float64

    def product_in(self, dtype: torch.dtype) -> Operator:
        return self.multiply

    def residual(self, b: Tensor, x: Tensor) -> Tensor:
        """In the precision of x."""
        image = self.product_in(x.dtype)(x)
        return torch.sub(b, image, out=image)

    def scaled_norm(self, vector: Tensor) -> float:
        return 0.0 if self.weights is None else self.layout.norm(vector * self.weights)

    def _weigh(self, sizes: Tensor) -> tuple[Tensor, float]:
        """Sets the weights, and returns the inverses of the rows' sizes and the smallest size."""
        limits = torch.finfo(sizes.dtype)
        inverses = torch.where(sizes > 0, sizes.clamp(limits.tiny, limits.max).reciprocal(), 0)
        smallest = 1 / (self.layout.largest(inverses) or 1)
        if self.layout.largest(sizes) > SAME_SIZE * smallest:
            self.weights = inverses * smallest
        return inverses, smallest

    def probe_symmetry(self, name: str) -> None:
        """u^H (A v) = (A u)^H v for arbitrary u and v. It needs no transpose, but can miss a few odd rows."""
        layout, roots = self.layout, None if self.weights is None else self.weights.sqrt()
        weigh = (lambda vector: vector) if roots is None else roots.mul
        u, v = (weigh(layout.noise_like(self.like, seed)) for seed in (1, 2))
        of_u, of_v = self.multiply(u), self.multiply(v)
        size = layout.norm(weigh(of_u)) + layout.norm(weigh(of_v))
        if abs(layout.dot(u, of_v) - layout.dot(of_u, v)) > MOST_ASYMMETRY * size > 0:
            raise _not_symmetric(name)

    def check_symmetry(self, name: str) -> None:
        """Without entries, the probe is all that can be done."""


class ProbedEquations(Equations):
    """A function's rows, whose sizes show in its products with noise."""

    def __init__(self, layout: Vectors, multiply: Operator, like: Tensor) -> None:
        super().__init__(layout, multiply, like)
        sizes = torch.maximum(*(multiply(layout.noise_like(like, seed)).abs() for seed in (1, 2)))
        if not math.isfinite(layout.largest(sizes)):
            raise not_finite("the result of A")
        if (seen := sizes[sizes > 0]).numel():
            # A few rows look small by chance.
            self._weigh(sizes.clamp(min=seen.median()))


class MatrixEquations(Equations):
    """The rows of A, or of its transpose."""

    layout: Layout

    def __init__(self, layout: Layout, flip: int, values: Tensor, like: Tensor) -> None:
        super().__init__(layout, layout.operator(flip, values), like)
        self.flip, self.values, self.has_double, self._is_symmetric = flip, values, True, False
        self.sizes = layout.operator(flip, values.abs().to(values.dtype))(torch.ones_like(like)).real
        inverses, smallest = self._weigh(self.sizes)
        if self.weights is None:
            return
        diagonal = layout.diagonal(values)
        is_penalty = (self.sizes > PENALTY * smallest) & (diagonal.abs() > (1 - 1 / PENALTY) * self.sizes)
        if layout.over_ranks(is_penalty.sum()):
            self.relaxation = torch.where(is_penalty, diagonal.reciprocal(), 0)
            usual = layout.largest(torch.where(is_penalty, 0, self.sizes)) / 2
            self.balance = scaling(torch.where(is_penalty, usual * inverses, 1))

    @functools.cached_property
    def _multiply_in_double(self) -> Operator:
        return self.layout.operator(self.flip, in_double(self.values))

    def product_in(self, dtype: torch.dtype) -> Operator:
        return self.multiply if dtype == self.values.dtype else self._multiply_in_double

    def check_symmetry(self, name: str) -> None:
        """A v = A^H v, row by row."""
        if self._is_symmetric:
            return
        v = self.layout.noise_like(self.like, 1)
        gaps = self.multiply(v) - self.layout.operator(1 - self.flip, self.values)(v).conj()
        if MOST_ASYMMETRY < self.layout.largest(torch.where(self.sizes > 0, gaps.abs() / self.sizes, 0)) < math.inf:
            raise _not_symmetric(name)
        self._is_symmetric = True


def _not_symmetric(name: str) -> Exception:
    return LinAlgError(
        f"{name} needs a symmetric or Hermitian matrix, and this one is not symmetric: use bicgstab or gmres"
    )
