"""Distances along a surface by the heat method (Crane, Weischedel and Wardetzky): `python examples/geodesics.py`.

The surface is the unit sphere, where the distance between two points is the angle between them.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from scipy.spatial import ConvexHull

import sparsum as ss


def geodesics(mesh, sources):
    """Return V x len(sources) distances on a triangle mesh in one piece."""
    L, M, G = mesh.laplacian(), mesh.mass(), mesh.gradient()
    a, b, c = mesh.vertices[mesh.faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a).norm(dim=1) / 2
    time = torch.cat([b - a, c - b, a - c]).norm(dim=1).mean() ** 2

    # Both matrices are factorised once, for any number of sources. L fixes a distance only up to a constant.
    diffusion, poisson = ss.linalg.factorize(M + time * L), ss.linalg.factorize(L[1:, 1:])
    impulses = F.one_hot(sources, len(mesh.vertices)).T.to(L.dtype)
    heat = diffusion.solve(impulses)

    # Heat flows away from its source along the shortest paths. Find the function that has that direction, and slope 1.
    slopes = (G @ heat).reshape(len(areas), 3, -1)
    directions = -slopes / slopes.norm(dim=1, keepdim=True)
    divergence = G.T @ (areas[:, None, None] * directions).flatten(0, 1)
    distances = F.pad(poisson.solve(divergence[1:]), (0, 0, 1, 0))
    return distances - (distances * impulses).sum(0)


def sphere(n):
    k = torch.arange(n, dtype=torch.float64)
    z, turn = 1 - (2 * k + 1) / n, k * math.pi * (3 - math.sqrt(5))
    points = torch.stack([(1 - z * z).sqrt() * turn.cos(), (1 - z * z).sqrt() * turn.sin(), z], 1)
    return ss.mesh.Mesh(points, ConvexHull(points).simplices)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=4000)
    n = parser.parse_args().vertices

    mesh, sources = sphere(n), torch.tensor([0, n // 3, n // 2])
    exact = (mesh.vertices @ mesh.vertices[sources].T).clamp(-1, 1).acos()
    errors = (geodesics(mesh, sources) - exact).abs()
    print(f"distances up to {exact.max():.3f}: mean error {errors.mean():.4f}, largest error {errors.max():.4f}")
