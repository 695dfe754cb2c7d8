"""Solves on the coarsest level, which is singular if the problem floats, as with pure Neumann conditions."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._tensor import wrap
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.solve import factorize
from sparsum.linalg._layout import noise
from sparsum.linalg._multigrid.matrices import Matrix

# Inverse iteration needs no more to tell an eigenvalue at the level of rounding from the rest.
PROBES = 2
# Two steps overestimate the least eigenvalue, but by less than this.
MARGIN = 10
# No rounding explains a Rayleigh quotient below minus this, in a matrix of unit diagonal.
CLEARLY_NEGATIVE = 1e-4


class Coarsest(NamedTuple):
    solve: Callable[[Tensor], Tensor]
    # The least eigenvalue that is not null, on the finest level's scale.
    lowest: float
    method: str


def not_definite(evidence: str) -> Exception:
    return LinAlgError(
        f"amg needs a positive definite or semidefinite matrix, but {evidence}. "
        'Negate a negative definite system, and for an indefinite one use M="ilu" or solve'
    )


def _on_host(solve: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda b: solve(b.to(CPU, torch.float64)).to(b)


def coarsest_solver(A: Matrix, masses: Tensor, rounding: float) -> Coarsest:
    """Factors, or else a pseudo-inverse. With x.T A x below `rounding` times x.T diag(masses) x, x counts as null."""
    matrix = wrap(*A)
    matrix = (matrix + matrix.T) / 2
    with contextlib.suppress(LinAlgError):
        factors, x = factorize(matrix), noise(len(masses), 0).double()
        for _ in range(PROBES):
            b = masses * x / x.norm()
            x = factors.solve(b)
        if (lowest := float(x @ b / (x @ (masses * x)))) > MARGIN * rounding:
            return Coarsest(_on_host(factors.solve), lowest, "factored")
    roots = masses.rsqrt()[:, None]
    eigenvalues, vectors = torch.linalg.eigh(roots * matrix.to_dense() * roots.T)
    if eigenvalues[0] < -CLEARLY_NEGATIVE:
        raise not_definite("it has a negative eigenvalue")
    # A null vector gets a small weight in place of none, so that the cycle stays definite.
    eigenvalues, vectors = torch.where(eigenvalues > rounding, eigenvalues, 1), roots * vectors
    return Coarsest(_on_host((vectors / eigenvalues @ vectors.T).matmul), float(eigenvalues.min()), "pseudo-inverse")
