"""Heat in a plate, by linear finite elements: `mpiexec -n 2 python examples/poisson_distributed.py [--cells 200]`.

The plate is heated evenly and its edge is kept cold. The gradient says where more conductivity would cool it most.
Each rank makes its own elements. With `ss.Assembler`, `ss.diags` and plain tensors, it is the serial program.
"""

import argparse

import torch

import sparsum as ss
import sparsum.distributed as sd

# A right triangle's stiffness, whatever its size, with the right angle at its first corner.
TRIANGLE = torch.tensor([[2, -1, -1], [-1, 1, 0], [-1, 0, 1]], dtype=torch.float64) / 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=200, help="along each side")
cells = parser.parse_args().cells
side, world = cells + 1, sd.MPI_WORLD


def own_share(count):
    return torch.arange(count * world.rank // world.size, count * (world.rank + 1) // world.size)


squares = own_share(cells**2)
corners = (squares + squares // cells)[:, None]
triangles = (corners + torch.tensor([0, 1, side, side + 1, side, 1])).view(-1, 3)
positions = triangles.repeat_interleave(3, 1).flatten(), triangles.repeat(1, 3).flatten()
assemble = sd.Assembler(positions, (side**2, side**2))

# Each square has one conductivity, which scales the 18 terms of its two triangles.
conductivity = sd.array(torch.ones(len(squares), dtype=torch.float64), is_split=0).requires_grad_()
terms = sd.array(TRIANGLE.flatten().repeat(len(triangles)), is_split=0)
K = assemble(conductivity[sd.array(squares.repeat_interleave(18), is_split=0)] * terms)

# The rows and columns of the edge become the identity's.
nodes = own_share(side**2)
is_inside = (nodes % side % cells > 0) & (nodes // side % cells > 0)
free = sd.array(is_inside.double(), is_split=0)
K = K * free[:, None] * free + sd.diags(1 - free)

temperature = ss.linalg.cg(K, free / cells**2, rtol=1e-10, M="amg")
mean = temperature.sum() / cells**2
mean.backward()

figures = {
    "highest temperature": temperature.amax(),
    "mean temperature": mean,
    "its slope in all conductivities together": conductivity.grad.sum(),
    "its steepest slope, for each unit of area": conductivity.grad.amin() * cells**2,
}
if world.rank == 0:
    for name, figure in figures.items():
        print(f"{name}: {figure.item():.8f}")
