"""The tensor type, its two dispatch tables, and the two bridges between it and plain values."""

from sparsum._tensor.bridges import unpacked, values_at, values_of, wrap
from sparsum._tensor.dispatch import implements, method
from sparsum._tensor.tensor import SparseTensor
from sparsum._torch import eager_only

__all__ = ["SparseTensor", "eager_only", "implements", "method", "unpacked", "values_at", "values_of", "wrap"]
