"""Polygon meshes and their sparse matrices."""

from sparsum.mesh._load import load
from sparsum.mesh._mesh import Mesh

__all__ = ["Mesh", "load"]
