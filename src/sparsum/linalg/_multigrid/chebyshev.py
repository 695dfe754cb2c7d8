"""The smoother: a polynomial in a matrix of unit diagonal, which damps the upper part of its spectrum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsum.linalg._multigrid.matrices import Linear

LANCZOS_STEPS = 10
# Lanczos approaches the spectral radius from below.
SAFETY = 1.08
# Eigenvalues from the radius over this, up to the radius, are damped. The coarse levels see to the rest.
DAMPED_RANGE = 5
# A Lanczos vector this short is rounding: the steps before it have found all that they can.
EXHAUSTED = 1e-4


class Spectrum(NamedTuple):
    # The least Rayleigh quotient met.
    lowest: float
    radius: float
    # About the squared size of A - A.T.
    asymmetry: float


def estimate_spectrum(A: Linear, start: Any, bound: float, dot: Callable[[Any, Any], Any] = torch.dot) -> Spectrum:
    """By Lanczos, which stops once it shows that `bound`, an upper bound on the radius, is close enough."""
    tridiagonal = torch.zeros(LANCZOS_STEPS + 1, LANCZOS_STEPS + 1, dtype=torch.float64, device="cpu")
    vector, previous, beta, asymmetry = start / math.sqrt(dot(start, start)), None, 0.0, 0.0
    for step in range(LANCZOS_STEPS):
        image = A @ vector
        if step == 1:
            asymmetry = abs(float(dot(previous, image)) - beta) * beta
        tridiagonal[step, step] = alpha = float(dot(vector, image))
        lowest, highest = torch.linalg.eigvalsh(tridiagonal[: step + 1, : step + 1])[[0, -1]].tolist()
        if step and SAFETY * highest >= bound:
            break
        image.sub_(vector, alpha=alpha)
        if step:
            image.sub_(previous, alpha=beta)
        tridiagonal[step + 1, step] = beta = math.sqrt(dot(image, image))
        if beta < EXHAUSTED:
            break
        vector, previous = image.mul_(1 / beta), vector
    return Spectrum(lowest, max(1.0, min(bound, SAFETY * highest)), asymmetry)


class Smoother(NamedTuple):
    """weight * (A^d + c[0] A^(d - 1) + ... + c[d - 1]) is near inv(A). The weight is left to the next update."""

    weight: float
    coefficients: tuple[float, ...]

    def unweighted(self, A: Linear, residual: Any) -> Any:
        """By Horner's rule, with one pass over the vectors for each product."""
        result = residual
        for coefficient in self.coefficients:
            result = (A @ result).add_(residual, alpha=coefficient)
        return result


def chebyshev(radius: float, degree: int) -> Smoother:
    """The error is multiplied by Chebyshev's polynomial of this degree, which is at least 2."""
    roots = np.interp(np.polynomial.chebyshev.chebpts1(degree), (-1, 1), (radius / DAMPED_RANGE, radius))
    _, *coefficients, constant = np.poly(roots).tolist()
    return Smoother(-1 / constant, tuple(coefficients))
