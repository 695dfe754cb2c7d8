"""From a file's name to its reader, and from its polygons to a mesh."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from sparsum.io._text import reader_for
from sparsum.mesh._mesh import Mesh
from sparsum.mesh._off import Polygons, read_off

READERS: dict[str, Callable[[Path], Polygons]] = {".off": read_off}


def load(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, weld: bool = False) -> Mesh:
    """Read an OFF mesh (.off, optionally .gz or .bz2), keeping its vertex order and its polygons.

    Args:
        path: The file. Its suffix picks the reader.
        dtype: The floating-point dtype of the vertices, by default float64.
        weld: Merge vertices whose coordinates in the file are equal into the first of them.

    Raises:
        ValueError: The file is malformed. The message gives the file, the line and the cause.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    path = Path(path)
    polygons = reader_for(path, READERS)(path)
    vertices, corners, sizes = map(torch.from_numpy, _weld(polygons) if weld else polygons)
    return Mesh._from_corners(vertices.to(dtype or torch.float64), corners, sizes)


def _weld(polygons: Polygons) -> Polygons:
    _, firsts, groups = np.unique(polygons.vertices, axis=0, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    renumbered = np.searchsorted(kept, firsts)[groups.ravel()]
    return Polygons(polygons.vertices[kept], renumbered[polygons.corners], polygons.sizes)
