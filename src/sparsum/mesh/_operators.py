"""The cotangent Laplacian, the lumped mass matrix and the gradient.

L[i, j] = -(cot a + cot b) / 2 over the angles opposite edge ij, and L[i, i] makes the row sum to zero.
M[i, i] sums area / corners over the faces at vertex i.
G's column i holds n x e / |n|^2 for each triangle at i: e is the side opposite i, and |n| is twice the area.

Values move only through `gather` and `scatter_sum`, whose gradients are deterministic, as indexing's are not.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.moves import gather, scatter_sum
from sparsum._tensor import SparseTensor, wrap
from sparsum.mesh._topology import Fans, Topology, diagonal, fans, gradient_stencil, stencil

# An area below this many roundings of its sides' products is noise, and its cotangents would be huge noise.
_ROUNDINGS = 4


class _Triangles(NamedTuple):
    """Each triangle is measured in its own unit, so that the squares of its products cannot leave the dtype's range."""

    unit: Tensor
    sides: Tensor  # axis x opposite corner x triangle
    normal: Tensor  # axis x triangle, as long as twice the area


def laplacian(vertices: Tensor, topology: Topology) -> SparseTensor:
    fan, layout = topology.cached(fans, vertices.device), topology.cached(stencil, vertices.device)
    triangles = _measure(vertices, fan)
    double_area, flat = _double_areas(triangles, fan)
    dots = -(triangles.sides.roll(1, 1) * triangles.sides.roll(-1, 1)).sum(0)
    half_cotangents = torch.where(flat, 0, dots / (2 * double_area))
    weights = scatter_sum(half_cotangents.flatten(), layout.edge, layout.ends.shape[1]).repeat(2)
    degrees = scatter_sum(weights, layout.ends.flatten(), len(vertices))
    values = gather(torch.cat([0 - weights, degrees]), layout.source, distinct=True)  # -weights would store -0.0
    return wrap(layout.pattern, values.to(vertices.dtype))


def mass(vertices: Tensor, topology: Topology) -> SparseTensor:
    fan = topology.cached(fans, vertices.device)
    shares = _face_areas(_measure(vertices, fan), fan) / fan.sizes
    values = scatter_sum(gather(shares, fan.owner), fan.corners, len(vertices))
    return wrap(topology.cached(diagonal, vertices.device), values.to(vertices.dtype))


def gradient(vertices: Tensor, topology: Topology) -> SparseTensor:
    fan, dims = topology.cached(fans, vertices.device), vertices.shape[1]
    pattern, source = topology.cached(gradient_stencil, vertices.device, dims)
    triangles = _measure(vertices, fan)
    double_area, flat = _double_areas(triangles, fan)
    inward = torch.linalg.cross((triangles.normal / double_area)[:, None], triangles.sides, dim=0)[:dims]
    slopes = torch.where(flat, 0, inward / double_area) / triangles.unit
    return wrap(pattern, gather(slopes.flatten(), source, distinct=True).to(vertices.dtype))


def _measure(vertices: Tensor, fan: Fans) -> _Triangles:
    points = vertices if vertices.dtype == torch.float64 else vertices.float()
    axes = torch.nn.functional.pad(points, (0, 3 - points.shape[1])).T.contiguous()
    corners = torch.stack([gather(axis, fan.triangles.flatten()) for axis in axes]).view(3, *fan.triangles.shape)
    sides = corners.roll(1, 1) - corners.roll(-1, 1)
    unit = _as_unit(sides.detach().abs().amax((0, 1)))
    sides = sides / unit
    return _Triangles(unit, sides, torch.linalg.cross(sides[:, 1], sides[:, 2], dim=0))


def _as_unit(size: Tensor) -> Tensor:
    """Results do not depend on the unit, so it needs no gradient."""
    return torch.where(size < torch.finfo(size.dtype).tiny, 1, size)


def _length(normal: Tensor) -> tuple[Tensor, Tensor]:
    """Return each normal's length, and whether it is zero. Such a length reads 1, which keeps gradients finite."""
    squared = normal.square().sum(0)
    zero = squared <= (_ROUNDINGS * torch.finfo(normal.dtype).eps) ** 2
    return torch.where(zero, 1, squared).sqrt(), zero


def _double_areas(triangles: _Triangles, fan: Fans) -> tuple[Tensor, Tensor]:
    """Return `_length` of the normals, but count a triangle as flat also where its whole face has no area."""
    double_area, flat = _length(triangles.normal)
    if fan.has_polygons:
        flat = flat | (_face_areas(triangles, fan).detach() == 0)[fan.face]
    return double_area, flat


def _face_areas(triangles: _Triangles, fan: Fans) -> Tensor:
    """Normals are added as vectors, so the parts of a fan that lie outside a concave polygon cancel."""
    n_faces, area_units = len(fan.sizes), triangles.unit.square()
    unit = _as_unit(scatter_sum(area_units, fan.face, n_faces))
    normals = triangles.normal * (area_units / unit[fan.face])
    double_area, zero = _length(torch.stack([scatter_sum(axis, fan.face, n_faces) for axis in normals]))
    return torch.where(zero, 0, double_area * unit / 2)
