"""Opening whatever file a command is given."""

from collections.abc import Callable
from pathlib import Path

from sparsum import io, mesh
from sparsum._tensor import SparseTensor
from sparsum._text.lines import reader_for
from sparsum.io._load import READERS as MATRIX_READERS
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
