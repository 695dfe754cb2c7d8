"""Sparse and dense arrays that are divided among processes, on MPI or torch.distributed. The names are Heat's."""

from sparsum.distributed import (  # noqa: F401  They register handlers.
    _attention,
    _blockwise,
    _einsum,
    _indexing,
    _keep,
    _losses,
    _reductions,
    _reorder,
    _semirings,
)
from sparsum.distributed._assembler import Assembler
from sparsum.distributed._collectives import replicated
from sparsum.distributed._construct import array, sparse_coo_tensor, sparse_csc_matrix, sparse_csr_matrix
from sparsum.distributed._diagonals import diags, eye
from sparsum.distributed._exchange import MPI_WORLD
from sparsum.distributed._graph_partition import partition
from sparsum.distributed._load import load
from sparsum.distributed._save import save
from sparsum.distributed._types import DCOO_tensor, DCSC_matrix, DCSR_matrix, DNDarray

__all__ = [
    "MPI_WORLD",
    "Assembler",
    "DCOO_tensor",
    "DCSC_matrix",
    "DCSR_matrix",
    "DNDarray",
    "array",
    "diags",
    "eye",
    "load",
    "partition",
    "replicated",
    "save",
    "sparse_coo_tensor",
    "sparse_csc_matrix",
    "sparse_csr_matrix",
]
