"""Modules with sparse weights."""

from sparsum.nn._linear import SparseLinear

__all__ = ["SparseLinear"]
