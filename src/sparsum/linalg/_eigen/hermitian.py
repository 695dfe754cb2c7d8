"""Hermitian operators as functions of the one tensor through which their gradient flows."""

import abc

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._eigen.pencil import EPS, MOST_ASYMMETRY, MOST_ROUNDINGS
from sparsum.linalg._eigen.space import Space
from sparsum.linalg._layout import Operator, in_double
from sparsum.linalg._operator import FunctionMap, MatrixMap, conjugated

# The vectors of noise whose products tell the rows' sizes, and their first seed, which is no Lanczos run's.
PROBES, PROBE_SEED = 4, 1 << 19
# A row's norm over the largest of its products with them, roughly.
NORM_OVER_PEAK = 3


def probes(space: Space) -> Tensor:
    return space.noise_columns(PROBES, PROBE_SEED)


def row_sizes(images: Tensor) -> Tensor:
    """From the probes' products."""
    return NORM_OVER_PEAK * images.abs().amax(1)


def products(A: MatrixMap, values: Tensor) -> tuple[Operator, Operator]:
    """With A and with A^H, for these values, outside autograd."""
    plain, transposed = (A.layout.operator(A.flip ^ flip, values.detach()) for flip in (0, 1))
    return plain, conjugated(transposed, A.dtype)


def sampled(A: MatrixMap, left: Tensor, right: Tensor) -> Tensor:
    """left @ right^H at A's entries."""
    factors = left.to(A.dtype), right.to(A.dtype).conj()
    return A.layout.sddmm(A.layout.where, (), *(factors[::-1] if A.flip else factors))


class Hermitian(abc.ABC):
    eps = EPS  # Of a product.
    has_second_derivative = True

    @abc.abstractmethod
    def product(self, tensor: Tensor) -> Operator:
        """In double precision and outside autograd."""

    @abc.abstractmethod
    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        """That of the tensor, if the operator's is the Hermitian part of left @ right^H."""


class OfEntries(Hermitian):
    """The Hermitian part of a matrix, as a function of its values."""

    def __init__(self, A: MatrixMap, name: str) -> None:
        self.A, self.name, self.space = A, name, Space.of(A)

    def product(self, tensor: Tensor, checks_symmetry: bool = False) -> Operator:
        plain, adjoint = products(self.A, in_double(tensor))
        noise, largest = probes(self.space), self.space.layout.largest
        images = plain(noise), adjoint(noise)
        rows = row_sizes(torch.cat(images, 1))
        if not largest(rows) < torch.inf:
            raise not_finite(self.name)
        # A row that is all rounding is judged as a typical one.
        asymmetry = largest((images[0] - images[1]) / rows.clamp(min=self.space.quantile(rows, 0.5))[:, None])
        if asymmetry > MOST_ASYMMETRY and checks_symmetry:
            raise LinAlgError(
                f"{self.A.name} needs a symmetric or Hermitian {self.name}: pass ({self.name} + {self.name}.mH) / 2"
            )
        return plain if asymmetry <= MOST_ROUNDINGS * EPS else lambda x: plain(x).add_(adjoint(x)).div_(2)

    def times(self, tensor: Tensor, x: Tensor) -> Tensor:
        """Differentiable."""
        layout, flip, values = self.A.layout, self.A.flip, in_double(tensor)
        mirrored = layout.spmm(layout.where, (1 - flip,), values, x.conj()).conj()
        return (layout.spmm(layout.where, (flip,), values, x) + mirrored) / 2

    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        return sampled(self.A, torch.cat([left, right], 1), torch.cat([right, left], 1)) / 2


class OfFunction(Hermitian):
    """Its tensor is its product with the eigenvectors, from which autograd goes on to what it closes over."""

    has_second_derivative = False

    def __init__(self, A: FunctionMap) -> None:
        self.A, self.eps, self.multiply = A, torch.finfo(A.dtype).eps, A.product()

    def product(self, tensor: Tensor | None = None) -> Operator:
        return lambda x: in_double(self.multiply(x.to(self.A.dtype)))

    def freeze(self) -> None:
        """The backward pass must see today's operator, though a loop may have bound its variables anew by then."""
        if self.A.recorded_transpose is not None:
            self.multiply = self.A.adjoint_product()

    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        return left.to(self.A.dtype)
