"""From a file's name to its writer, and from a mesh to its polygons."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from sparsum._atomic import replacing
from sparsum._text.lines import PACKERS, reader_for
from sparsum.mesh._mesh import Mesh
from sparsum.mesh._obj import obj_bytes
from sparsum.mesh._off import off_bytes
from sparsum.mesh._ply import ply_bytes
from sparsum.mesh._polygons import Polygons
from sparsum.mesh._stl import stl_bytes

# Each takes three float32 or float64 coordinates a vertex, and yields a file's bytes.
WRITERS: dict[str, Callable[[Polygons], Iterator[bytes]]] = {
    ".off": off_bytes,
    ".obj": obj_bytes,
    ".ply": ply_bytes,
    ".stl": stl_bytes,
}


def save(path: str | os.PathLike[str], mesh: Mesh) -> None:
    """Write an OFF, OBJ, PLY or STL mesh (optionally .gz or .bz2). The file appears whole or not at all.

    From OFF, OBJ and PLY, `load` gives back the same coordinates and polygons in the same order. STL holds only
    triangles in float32: polygons are cut, coordinates are rounded, and unused vertices are left out.

    Args:
        path: The file. Its suffix picks the format.
        mesh: On any device. Vertices with two coordinates get a third of 0.

    Raises:
        ValueError: The format cannot hold the mesh. The message gives the cause and the remedy.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"save(path, mesh) needs a Mesh as mesh, not {type(mesh).__name__}: "
            "make one with sparsum.mesh.Mesh(vertices, faces), or use sparsum.io.save for a sparse tensor"
        )
    path = Path(path)
    bytes_of = reader_for(path, WRITERS)
    points = mesh.vertices.detach()
    vertices = (points if points.dtype == torch.float64 else points.float()).numpy(force=True)
    vertices = np.pad(vertices, [(0, 0), (0, 3 - vertices.shape[1])])
    try:
        with replacing(path) as draft, PACKERS.get(path.suffix.lower(), nullcontext)(draft) as stream:
            stream.writelines(bytes_of(Polygons(vertices, mesh._corners.numpy(), mesh._sizes.numpy())))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
