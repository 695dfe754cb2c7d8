"""Smoothing, a Dirichlet problem, eigenfunctions and a shape gradient: `python examples/mesh_analysis.py MESH`.

The mesh must be in one piece, and every vertex must belong to a face.
"""

import argparse
import math

import matplotlib.pyplot as plt
import torch
from scipy.spatial import ConvexHull

import sparsum as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("-o", "--output", default="mesh_analysis.png")
parser.add_argument("--smoothing", type=float, default=5e-4, help="the time step, as a share of the surface's area")
options = parser.parse_args()

mesh = ss.mesh.load(options.path)
points = mesh.vertices.requires_grad_()
L, M = mesh.laplacian(), mesh.mass()
area = M.sum()
print(f"{len(points):,} vertices, area {area:.4g}")

# One implicit step of the heat equation, on all three coordinates.
smooth = ss.mesh.Mesh(torch.linalg.solve(M + options.smoothing * area * L, M @ points), mesh.faces)
print(f"smoothing leaves {smooth.mass().sum() / area:.1%} of the area")

# The harmonic function that is 0 on the lowest twentieth of the vertices, and 1 on the highest.
height = points[:, 1].detach()
low, high = height <= height.quantile(0.05), height >= height.quantile(0.95)
free, harmonic = ~(low | high), high.double()
harmonic[free] = ss.linalg.solve(L[free][:, free], -(L @ high.double())[free])
inside = harmonic[free]
print(f"the Dirichlet solution lies between {inside.min():.4f} and {inside.max():.4f} at the free vertices")

eigenvalues, eigenfunctions = ss.linalg.eigsh(L, 6, M=M, sigma=0)
print("lowest eigenvalues:", *(f"{value:z.4f}" for value in eigenvalues))

# How each vertex should move to raise the lowest tone. Times the area, the tone does not depend on the mesh's size.
tone = eigenvalues[1] * area
(gradient,) = torch.autograd.grad(tone, points)
step = 1e-6 * tone.detach() * gradient / gradient.square().sum()
moved = ss.mesh.Mesh(points.detach() + step, mesh.faces)
new_tone = ss.linalg.eigsh(moved.laplacian(), 2, M=moved.mass(), sigma=0)[0][1] * moved.mass().sum()
print(f"a step along the gradient raises the tone by {new_tone - tone:.4e}; predicted {(gradient * step).sum():.4e}")

# On the unit sphere, the eigenvalue l(l + 1) comes 2l + 1 times.
z, turn = torch.linspace(-1, 1, 2002).double()[1:-1], torch.arange(2000) * math.pi * (3 - math.sqrt(5))
spiral = torch.stack([(1 - z * z).sqrt() * turn.cos(), (1 - z * z).sqrt() * turn.sin(), z], 1)
sphere = ss.mesh.Mesh(spiral, ConvexHull(spiral).simplices)
spectrum, _ = ss.linalg.eigsh(sphere.laplacian(), 16, M=sphere.mass(), sigma=0)
print("a sphere's spectrum:", *(f"{value:z.2f}" for value in spectrum))

pictures = {
    "Smoothed": (smooth, None),
    "Dirichlet problem": (mesh, harmonic),
    **{f"Eigenvalue {i}: {eigenvalues[i]:.4g}": (mesh, eigenfunctions[:, i]) for i in range(1, 6)},
    "log10 of eigenvalue 1's gradient": (mesh, gradient.norm(dim=1).log10()),
}
figure, axes = plt.subplots(2, 4, figsize=(16, 8), subplot_kw={"projection": "3d"}, layout="constrained")
for ax, (title, (surface, values)) in zip(axes.flat, pictures.items(), strict=True):
    ss.plot.mesh(surface, values, ax=ax, title=title)
figure.savefig(options.output)
print(f"the picture is in {options.output}")
