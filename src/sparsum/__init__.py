"""Sparse tensors for PyTorch that behave like dense ones."""

from sparsum import io, mesh
from sparsum._ops.construct import asarray, coo_tensor, csc_tensor, csr_tensor
from sparsum._ops.generate import block_array, diags, eye, random, zeros
from sparsum._tensor import SparseTensor

__all__ = [
    "SparseTensor",
    "asarray",
    "block_array",
    "coo_tensor",
    "csc_tensor",
    "csr_tensor",
    "diags",
    "eye",
    "io",
    "mesh",
    "random",
    "zeros",
]
