"""Differentiable solvers: direct, iterative, and for a few eigenpairs."""

from sparsum.linalg import _handlers  # noqa: F401  It registers handlers.
from sparsum.linalg._direct.solve import cholesky, factorize, solve
from sparsum.linalg._eigen import lobpcg as _lobpcg  # noqa: F401  It registers a handler.
from sparsum.linalg._eigen.eigsh import eigsh
from sparsum.linalg._eigen.svds import svds
from sparsum.linalg._incomplete import ilu
from sparsum.linalg._iterative.bicgstab import bicgstab
from sparsum.linalg._iterative.cg import cg
from sparsum.linalg._iterative.expm import expm_multiply
from sparsum.linalg._iterative.gmres import gmres
from sparsum.linalg._iterative.lsmr import lsmr
from sparsum.linalg._iterative.minres import minres
from sparsum.linalg._multigrid.amg import amg

__all__ = [
    "amg",
    "bicgstab",
    "cg",
    "cholesky",
    "eigsh",
    "expm_multiply",
    "factorize",
    "gmres",
    "ilu",
    "lsmr",
    "minres",
    "solve",
    "svds",
]
