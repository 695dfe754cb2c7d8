"""Opening whatever file a command is given."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from sparsum import io, mesh
from sparsum._ops.construct import coo_tensor
from sparsum._tensor import SparseTensor
from sparsum.io._load import READERS as MATRIX_READERS
from sparsum.io._text import reader_for
from sparsum.mesh._load import READERS as MESH_READERS

Loaded = mesh.Mesh | SparseTensor


def load(path: Path) -> Loaded:
    loaders: dict[str, Callable[[Path], Loaded]] = {
        **dict.fromkeys(MATRIX_READERS, io.load),
        **dict.fromkeys(MESH_READERS, mesh.load),
    }
    return reader_for(path, loaders)(path)


def as_tensor(loaded: Loaded) -> SparseTensor:
    return loaded.adjacency() if isinstance(loaded, mesh.Mesh) else loaded


def as_matrix(A: SparseTensor) -> tuple[SparseTensor, str]:
    """A matrix with A's entries and, if A is not one, a phrase that says how it was made."""
    if A.ndim == 2:
        return A, ""
    if A.ndim < 2:
        return _unfolded(A, 0), "as one row"
    unfolded = _unfolded(A, 1)
    rows, keys = unfolded.indices()
    kept, columns = keys.unique(return_inverse=True)
    matrix = coo_tensor((rows, columns), unfolded.values(), (A.shape[0], len(kept)))
    return matrix, "unfolded along its first dimension, without empty columns"


def _unfolded(A: SparseTensor, row_dims: int) -> SparseTensor:
    shape = A.shape[:row_dims].numel(), A.shape[row_dims:].numel()
    return cast(SparseTensor, A.reshape(shape))
