"""Triangles that cover each polygon and no more: a fan where that stays inside, and otherwise ears cut off in turn."""

import numpy as np

from sparsum._text.numbers import Array
from sparsum.mesh._polygons import Polygons


def triangulated(polygons: Polygons) -> Array:
    """Return k - 2 rows of vertex numbers for each face of k >= 3 corners, in the faces' order and orientation."""
    vertices, corners, sizes = polygons
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    face = np.repeat(np.arange(len(sizes)), sizes - 2)
    first_corner = sizes.cumsum() - sizes
    first_triangle = first_corner - 2 * np.arange(len(sizes))
    second = np.arange(len(face)) + 2 * face + 1
    triangles: Array = corners[np.column_stack([first_corner[face], second, second + 1])]
    a, b, c = vertices[triangles.T]
    normals = np.cross(b - a, c - a)
    face_normals = np.add.reduceat(normals, first_triangle)
    # A fan leaves its polygon exactly where one of its triangles faces the other way.
    for concave in np.unique(face[(normals * face_normals[face]).sum(1) < 0]):
        ring = corners[first_corner[concave] :][: sizes[concave]]
        triangles[first_triangle[concave] :][: len(ring) - 2] = ring[_ears(vertices[ring], face_normals[concave])]
    return triangles


def _ears(points: Array, normal: Array) -> Array:
    """Return triangles as places in `points`. What has no ear crosses itself, so has no inside, and becomes a fan."""
    left, triangles = list(range(len(points))), []
    at = misses = 0
    while len(left) > 3 and misses < len(left):
        at %= len(left)
        ear = [left[at - 1], left[at], left[(at + 1) % len(left)]]
        if _is_ear(points[ear], points[left], normal):
            triangles.append(ear)
            del left[at]
            misses = 0
        else:
            misses += 1
        at += 1
    return np.array(triangles + [[left[0], *left[i : i + 2]] for i in range(1, len(left) - 1)])


def _is_ear(triangle: Array, points: Array, normal: Array) -> bool:
    """Whether the triangle faces the polygon's way, and holds none of its points but the three corners."""
    inward = np.cross(normal, np.roll(triangle, -1, 0) - triangle)
    if inward[0] @ (triangle[2] - triangle[0]) <= 0:
        return False
    offsets = points[:, None] - triangle
    inside = ((offsets * inward).sum(2) >= 0).all(1)
    return not (inside & offsets.any(2).all(-1)).any()
