"""Pictures of sparse tensors and meshes. They need the `plot` extra, which is imported at the first drawing."""

from sparsum.plot._graph import graph
from sparsum.plot._mesh import mesh
from sparsum.plot._spy import spy

__all__ = ["graph", "mesh", "spy"]
