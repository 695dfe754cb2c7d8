"""Sparse tensors for PyTorch that behave like dense ones."""

from sparsum import io, mesh
from sparsum._ops.construct import asarray, coo_tensor, csc_tensor, csr_tensor
from sparsum._tensor import SparseTensor

__all__ = ["SparseTensor", "asarray", "coo_tensor", "csc_tensor", "csr_tensor", "io", "mesh"]
