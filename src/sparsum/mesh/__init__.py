"""Polygon meshes and their sparse matrices."""

from sparsum.mesh._load import load
from sparsum.mesh._mesh import Mesh
from sparsum.mesh._save import save

__all__ = ["Mesh", "load", "save"]
