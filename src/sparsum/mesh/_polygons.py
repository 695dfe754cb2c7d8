"""What every reader returns and every writer takes, and the steps that they share."""

from typing import NamedTuple

import numpy as np

from sparsum._text.numbers import Array

# A fast text parser has a column for each number of a row, which pays only for short rows.
MAX_PLAIN_COLUMNS = 64


class Polygons(NamedTuple):
    """Face f takes the next `sizes[f]` vertex numbers from `corners`."""

    vertices: Array
    corners: Array
    sizes: Array


def face_of(corner: int, sizes: Array) -> int:
    return int(np.searchsorted(sizes.cumsum(), corner, side="right"))


def first_fault(corners: Array, sizes: Array, n_vertices: int) -> tuple[int, str] | None:
    """Return a face that is empty or names a missing vertex, and the end of a sentence that says so."""
    if (sizes == 0).any():
        return int(sizes.argmin()), "has no corners"
    missing = (corners < 0) | (corners >= n_vertices)
    if not missing.any():
        return None
    at = int(missing.argmax())
    return face_of(at, sizes), f"names vertex {corners[at]}, but there are {n_vertices} vertices, numbered from 0"


def welded(polygons: Polygons) -> Polygons:
    """Merge vertices with equal coordinates into the first of them."""
    _, firsts, groups = np.unique(polygons.vertices, axis=0, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    renumbered = np.searchsorted(kept, firsts)[groups.ravel()]
    return Polygons(polygons.vertices[kept], renumbered[polygons.corners], polygons.sizes)


def require_three_corners(polygons: Polygons, format: str) -> None:
    if (short := polygons.sizes < 3).any():
        face = int(short.argmax())
        raise ValueError(
            f"a face in {format} needs at least 3 corners, but face {face} has {polygons.sizes[face]}: "
            "save as .off or .ply"
        )
