"""Modules with sparse weights."""

from sparsum.nn._linear import SparseLinear
from sparsum.nn._load import load
from sparsum.nn._sparsify import sparsify

__all__ = ["SparseLinear", "load", "sparsify"]
