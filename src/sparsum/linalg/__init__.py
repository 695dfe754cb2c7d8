"""Differentiable solvers: direct, iterative, and for a few eigenpairs."""

from sparsum.linalg import _torch  # noqa: F401  It registers handlers.
from sparsum.linalg._direct import factorize, solve
from sparsum.linalg._eigen import eigsh
from sparsum.linalg._iterative import bicgstab, cg, gmres

__all__ = ["bicgstab", "cg", "eigsh", "factorize", "gmres", "solve"]
