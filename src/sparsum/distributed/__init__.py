"""Sparse and dense arrays that are divided among processes, on MPI or torch.distributed. The names are Heat's."""

from sparsum.distributed import _blockwise, _indexing, _losses, _reductions  # noqa: F401  They register handlers.
from sparsum.distributed._collectives import replicated
from sparsum.distributed._construct import array, sparse_csc_matrix, sparse_csr_matrix
from sparsum.distributed._exchange import MPI_WORLD
from sparsum.distributed._load import load
from sparsum.distributed._save import save
from sparsum.distributed._types import DCSC_matrix, DCSR_matrix, DNDarray

__all__ = [
    "MPI_WORLD",
    "DCSC_matrix",
    "DCSR_matrix",
    "DNDarray",
    "array",
    "load",
    "replicated",
    "save",
    "sparse_csc_matrix",
    "sparse_csr_matrix",
]
