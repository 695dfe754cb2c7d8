"""A polygon mesh and its sparse matrices."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from sparsum._ops.construct import coo_tensor
from sparsum._tensor import SparseTensor

_Array = torch.Tensor | NDArray[Any]
_Faces = _Array | Sequence[_Array | Sequence[int]]


class Mesh:
    """Vertices, and the polygons that join them.

    Args:
        vertices: Coordinates of shape (V, 3) or (V, 2). A floating-point tensor is kept as it is, with its
            device and autograd history. Integers become the default floating-point dtype.
        faces: Zero-based vertex numbers of shape (F, k), or a sequence of faces of any lengths. They are copied.
    """

    def __init__(self, vertices: _Array | Sequence[Sequence[float]], faces: _Faces) -> None:
        points = torch.as_tensor(vertices.copy() if isinstance(vertices, np.ndarray) else vertices)
        if points.ndim != 2 or points.shape[1] not in (2, 3):
            raise ValueError(f"vertices must have shape (V, 3) or (V, 2), not {tuple(points.shape)}")
        if points.is_complex():
            raise TypeError(f"vertices must be real, not {points.dtype}")
        self._vertices = points if points.is_floating_point() else points.to(torch.get_default_dtype())
        corners, sizes = _flatten(faces)
        if (sizes == 0).any():
            raise ValueError(f"face {sizes.argmin()} has no corners")
        missing = (corners < 0) | (corners >= len(points))
        if missing.any():
            at = missing.argmax()
            raise ValueError(
                f"face {np.searchsorted(sizes.cumsum(), at, side='right')} names vertex {corners[at]}, "
                f"but there are {len(points)} vertices, numbered from 0"
            )
        # Flat, because padding to the largest polygon could cost faces x corners.
        self._corners = torch.from_numpy(corners.astype(np.int64))
        self._sizes = torch.from_numpy(sizes)

    @classmethod
    def _from_corners(cls, vertices: torch.Tensor, corners: torch.Tensor, sizes: torch.Tensor) -> Self:
        """Adopt faces that a reader has already checked."""
        mesh = cls(vertices, [])
        mesh._corners, mesh._sizes = corners, sizes
        return mesh

    @property
    def vertices(self) -> torch.Tensor:
        """The coordinates, one row a vertex."""
        return self._vertices

    @property
    def faces(self) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """An int64 copy of the faces: shape (F, k) if all have k corners, otherwise one vector a face."""
        corners = self._corners.to(self._vertices.device, copy=True)
        size = int(self._sizes[0]) if len(self._sizes) else 3
        if (self._sizes == size).all():
            return corners.view(-1, size)
        return tuple(corners.split(self._sizes.tolist()))

    def adjacency(self) -> SparseTensor:
        """Return the symmetric V x V CSR matrix with a 1 for each side of a face, in the vertices' dtype.

        Polygons get no diagonals, and no vertex is its own neighbour.
        """
        ends = self._sizes.cumsum(0)
        following = self._corners.roll(-1)
        following[ends - 1] = self._corners[ends - self._sizes]
        distinct = self._corners != following
        tails, heads = (side[distinct].to(self._vertices.device) for side in (self._corners, following))
        indices = torch.cat([tails, heads]), torch.cat([heads, tails])
        ones = self._vertices.new_ones(2 * len(tails))
        return coo_tensor(indices, ones, (len(self._vertices),) * 2, reduce="amax").tocsr()

    def __repr__(self) -> str:
        return f"Mesh(vertices={len(self._vertices)}, faces={len(self._sizes)}, dtype={self._vertices.dtype})"


def _flatten(faces: _Faces) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return all corners in one vector, and the number of corners of each face."""
    if isinstance(faces, torch.Tensor | np.ndarray):
        table = _integers(faces, "faces", 2)
        return table.ravel(), np.full(len(table), table.shape[1], np.int64)
    rows = [_integers(face, f"face {number}", 1) for number, face in enumerate(faces)]
    corners = np.concatenate(rows, dtype=np.int64, casting="unsafe") if rows else np.empty(0, np.int64)
    return corners, np.array([len(row) for row in rows], np.int64)


def _integers(data: _Array | Sequence[int], name: str, ndim: int) -> NDArray[Any]:
    array = data.numpy(force=True) if isinstance(data, torch.Tensor) else np.asarray(data)
    if array.ndim != ndim:
        raise ValueError(f"{name} must be a {ndim}-D list of vertex numbers, but has shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array
