"""From a file's name to its reader, and from its polygons to a mesh."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from sparsum._text.lines import reader_for
from sparsum.mesh._mesh import Mesh
from sparsum.mesh._obj import read_obj
from sparsum.mesh._off import read_off
from sparsum.mesh._ply import read_ply
from sparsum.mesh._polygons import Polygons, welded
from sparsum.mesh._stl import read_stl

READERS: dict[str, Callable[[Path], Polygons]] = {
    ".off": read_off,
    ".obj": read_obj,
    ".ply": read_ply,
    ".stl": read_stl,
}


def load(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, weld: bool = False) -> Mesh:
    """Read an OFF, OBJ, PLY or STL mesh (optionally .gz or .bz2), keeping its vertex order and its polygons.

    Args:
        path: The file. Its suffix picks the reader.
        dtype: The floating-point dtype of the vertices, by default float64.
        weld: Merge vertices whose coordinates in the file are equal into the first of them. STL is always welded.

    Raises:
        ValueError: The file is malformed. The message gives the file, the line or byte, and the cause.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    path = Path(path)
    polygons = reader_for(path, READERS)(path)
    vertices, corners, sizes = welded(polygons) if weld else polygons
    return Mesh._from_corners(torch.from_numpy(vertices).to(dtype or torch.float64), corners, sizes)
