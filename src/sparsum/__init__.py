"""Sparse tensors for PyTorch that behave like dense ones."""

from sparsum import _checkpoint, io, linalg, mesh, nn, plot  # noqa: F401  (_checkpoint registers with torch.load)
from sparsum._einsum.matmul import matmul
from sparsum._einsum.plan import Plan, einsum, einsum_plan
from sparsum._einsum.tensordot import tensordot, transpose
from sparsum._ops.create.assembler import Assembler
from sparsum._ops.create.construct import asarray, coo_tensor, csc_tensor, csr_tensor
from sparsum._ops.create.generate import block_array, diags, eye, random, zeros
from sparsum._tensor import SparseTensor

__version__ = "0.1.0"

__all__ = [
    "Assembler",
    "Plan",
    "SparseTensor",
    "asarray",
    "block_array",
    "coo_tensor",
    "csc_tensor",
    "csr_tensor",
    "diags",
    "einsum",
    "einsum_plan",
    "eye",
    "io",
    "linalg",
    "matmul",
    "mesh",
    "nn",
    "plot",
    "random",
    "tensordot",
    "transpose",
    "zeros",
]
