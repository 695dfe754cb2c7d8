"""The stiffest cantilever of a given weight, by topology optimisation (Bendsøe and Sigmund's SIMP method).

Each element's density sets its stiffness. Autograd gives the sensitivities, through the filter, assembly and solve.
"""

import argparse

import torch

import sparsum as ss

POISSON = 0.3
# Stiffness goes as this power of density, which makes half-filled elements a poor bargain.
PENALTY = 3
# An empty element keeps this much stiffness, or the matrix would be singular.
VOID = 1e-6
# The most that a density changes in one step.
MOVE = 0.2
CORNERS = [(0, 0), (1, 0), (1, 1), (0, 1)]


def element_stiffness():
    """A unit square in plane stress, by Gauss's rule with two points each way."""
    signs = torch.tensor(CORNERS, dtype=torch.float64) * 2 - 1
    hooke = signs.new_tensor([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    slopes = signs * (1 + signs * signs[:, None] / 3**0.5).flip(2) / 2
    strains = signs.new_zeros(4, 3, 4, 2)  # By point, strain, corner and direction.
    strains[:, 0, :, 0], strains[:, 1, :, 1], strains[:, 2] = slopes[..., 0], slopes[..., 1], slopes.flip(2)
    return (strains.flatten(2).mT @ hooke @ strains.flatten(2)).mean(0)


def cantilever(width, height):
    """The compliance as a function of the densities. The left edge is held, and a unit load hangs mid-right."""
    x, y = torch.cartesian_prod(torch.arange(width), torch.arange(height)).T
    # The held nodes get negative numbers, and their terms are left out.
    nodes = torch.stack([(x + dx - 1) * (height + 1) + y + dy for dx, dy in CORNERS], 1)
    unknowns = (2 * nodes[..., None] + torch.arange(2)).flatten(1)
    rows, columns = torch.broadcast_tensors(unknowns[:, :, None], unknowns[:, None, :])
    is_free = (rows >= 0) & (columns >= 0)
    assemble, local = ss.Assembler((rows[is_free], columns[is_free])), element_stiffness()
    load = local.new_zeros(width, height + 1, 2)
    load[-1, height // 2, 1] = 1

    def compliance(density):
        stiffness = VOID + (1 - VOID) * density**PENALTY
        K = assemble((stiffness[:, None, None] * local)[is_free])
        return load.flatten() @ ss.linalg.solve(K, load.flatten())

    return compliance


def smoothing(width, height):
    """Each element averaged with its neighbours, which keeps checkerboards out of the design."""
    bands = (ss.diags([1, 3, 1], offsets=[-1, 0, 1], shape=(n, n), dtype=torch.float64) for n in (width, height))
    weights = torch.kron(*bands)
    return weights / weights.sum(1, keepdim=True)


def improved(design, gain, cost, volume):
    """The optimality criterion: move material to where it gains most, at the price that uses up the volume."""
    low, high = 0, (gain / cost).max().item()
    for _ in range(50):
        price = (low + high) / 2
        new = (design * (gain / cost / price).sqrt()).clamp(design - MOVE, design + MOVE).clamp(0, 1)
        low, high = (price, high) if cost @ new > volume else (low, price)
    return new


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--height", type=int, default=24)
    parser.add_argument("--volume", type=float, default=0.4, help="the share of the area that may be filled")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    compliance, smooth = cantilever(options.width, options.height), smoothing(options.width, options.height)
    design, cost = torch.full((len(smooth),), options.volume, dtype=torch.float64), smooth.mean(0)
    for step in range(options.steps):
        value = compliance(smooth @ design.requires_grad_())
        (slope,) = torch.autograd.grad(value, design)
        design = improved(design.detach(), (-slope).clamp(min=0), cost, options.volume)
        if step % 10 == 0:
            print(f"step {step}: compliance {value.item():.1f}", flush=True)

    density = smooth @ design
    for row in density.view(options.width, options.height).T.tolist():
        print("".join(" .+#"[round(3 * share)] for share in row))
    print(f"final compliance {compliance(density):.1f}, volume {density.mean():.3f}")
