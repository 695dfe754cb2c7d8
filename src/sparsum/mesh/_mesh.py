"""A polygon mesh and its sparse matrices."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from sparsum._autograd.moves import gather
from sparsum._ops.create.construct import coo_tensor
from sparsum._pattern.pattern import outside_transforms, plain
from sparsum._tensor import SparseTensor, eager_only
from sparsum.mesh import _operators
from sparsum.mesh._polygons import first_fault
from sparsum.mesh._topology import boundary, sides, topology_of, used_vertices

_Array = torch.Tensor | NDArray[Any]
_Vertices = _Array | Sequence[Sequence[float]]
_Faces = _Array | Sequence[_Array | Sequence[int]]


class Mesh:
    """Vertices, and the polygons that join them.

    Args:
        vertices: Coordinates of shape (V, 3) or (V, 2). A floating-point tensor is kept as it is, with its
            device and autograd history. Integers become the default floating-point dtype.
        faces: Zero-based vertex numbers of shape (F, k), or a sequence of faces of any lengths. They are copied.
    """

    @eager_only
    def __init__(self, vertices: _Vertices, faces: _Faces) -> None:
        self._vertices = _coordinates(vertices)
        corners, sizes = outside_transforms(lambda: _flatten(faces))
        if fault := first_fault(corners, sizes, len(self._vertices)):
            raise ValueError(f"face {fault[0]} {fault[1]}")
        self._topology = topology_of(len(self._vertices), corners.astype(np.int64), sizes)

    @classmethod
    def _from_corners(cls, vertices: torch.Tensor, corners: NDArray[np.int64], sizes: NDArray[np.int64]) -> Self:
        """Adopt faces that a reader has already checked."""
        mesh = cls(vertices, [])
        mesh._topology = topology_of(len(vertices), corners, sizes)
        return mesh

    @property
    def _corners(self) -> torch.Tensor:
        return self._topology.corners

    @property
    def _sizes(self) -> torch.Tensor:
        return self._topology.sizes

    @property
    def vertices(self) -> torch.Tensor:
        """The coordinates, one row a vertex. Assign as many new ones to move the mesh."""
        return self._vertices

    @vertices.setter
    def vertices(self, vertices: _Vertices) -> None:
        points = _coordinates(vertices)
        if len(points) != self._topology.n_vertices:
            raise ValueError(
                f"the mesh has {self._topology.n_vertices} vertices, not {len(points)}: "
                "to change their number, make a new Mesh"
            )
        self._vertices = points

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
        tails, heads = sides(self._topology, self._vertices.device)
        distinct = tails != heads
        tails, heads = tails[distinct], heads[distinct]
        indices = torch.cat([tails, heads]), torch.cat([heads, tails])
        ones = self._vertices.new_ones(2 * len(tails))
        return coo_tensor(indices, ones, (len(self._vertices),) * 2, reduce="amax").tocsr()

    @eager_only
    def laplacian(self) -> SparseTensor:
        """Return the cotangent Laplacian: V x V, CSR, positive semi-definite, and differentiable in the vertices.

        A polygon counts as the fan of triangles around its first corner. A face of zero area adds nothing.
        """
        return _operators.laplacian(self._vertices, self._topology)

    @eager_only
    def mass(self) -> SparseTensor:
        """Return the lumped mass matrix: a V x V CSR diagonal, differentiable in the vertices.

        Each face shares its area equally among its corners.
        """
        return _operators.mass(self._vertices, self._topology)

    @eager_only
    def gradient(self) -> SparseTensor:
        """Return the CSR matrix G from values at the vertices to their gradient on each triangle.

        With d coordinates a vertex, row d * t + axis belongs to triangle t, so `(G @ u).reshape(-1, d)` has a vector
        for each. A polygon of k corners counts as the k - 2 triangles around its first corner. The rows of a
        triangle or face of zero area are zero. G is differentiable in the vertices.
        """
        return _operators.gradient(self._vertices, self._topology)

    @eager_only
    def boundary(self) -> torch.Tensor:
        """Return the vertices on sides that belong to exactly one face, as ascending int64 numbers."""
        return self._topology.cached(boundary, self._vertices.device).clone()

    @eager_only
    def without_unused_vertices(self) -> Self:
        """Return a new mesh of the same faces and only the vertices that they name, in their old order.

        Its vertices are differentiable in these.
        """
        used, topology = self._topology.cached(used_vertices, self._vertices.device)
        axes = [gather(axis, used, distinct=True) for axis in self._vertices.T.contiguous()]
        mesh = type(self)(torch.stack(axes, 1), [])
        mesh._topology = topology
        return mesh

    def __repr__(self) -> str:
        return f"Mesh(vertices={len(self._vertices)}, faces={len(self._sizes)}, dtype={self._vertices.dtype})"


def _coordinates(vertices: _Vertices) -> torch.Tensor:
    points = torch.as_tensor(vertices.copy() if isinstance(vertices, np.ndarray) else vertices)
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise ValueError(f"vertices must have shape (V, 3) or (V, 2), not {tuple(points.shape)}")
    if points.is_complex():
        raise TypeError(f"vertices must be real, not {points.dtype}")
    return points if points.is_floating_point() else points.to(torch.get_default_dtype())


def _flatten(faces: _Faces) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return all corners in one vector, and the number of corners of each face."""
    if isinstance(faces, torch.Tensor | np.ndarray):
        table = _integers(faces, "faces", 2)
        return table.ravel(), np.full(len(table), table.shape[1], np.int64)
    rows = [_integers(face, f"face {number}", 1) for number, face in enumerate(faces)]
    corners = np.concatenate(rows, dtype=np.int64, casting="unsafe") if rows else np.empty(0, np.int64)
    return corners, np.array([len(row) for row in rows], np.int64)


def _integers(data: _Array | Sequence[int], name: str, ndim: int) -> NDArray[Any]:
    array = plain(data).numpy(force=True) if isinstance(data, torch.Tensor) else np.asarray(data)
    if array.ndim != ndim:
        raise ValueError(f"{name} must be a {ndim}-D list of vertex numbers, but has shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array
