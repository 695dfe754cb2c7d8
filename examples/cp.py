"""CP decomposition of a sparse three-way tensor, by alternating least squares and by Adam."""

import argparse
import math

import torch

import sparsum as ss

# For each factor, the tensor's product with the other two.
MTTKRP = ["ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"]


def gram(factors):
    return math.prod(factor.T @ factor for factor in factors)


def squared_error(T, factors):
    """|T - model|^2 / |T|^2 over every position, expanded so that only stored ones are visited."""
    return 1 + (gram(factors).sum() - 2 * ss.einsum("ijk,ir,jr,kr->", T, *factors)) / T.square().sum()


def least_squares(T, factors, sweeps):
    factors = list(factors)
    for _ in range(sweeps):
        for mode, equation in enumerate(MTTKRP):
            # Unit columns leave the scale to the factor being solved for, and keep the system well conditioned.
            factors = [torch.nn.functional.normalize(factor, dim=0) for factor in factors]
            others = factors[:mode] + factors[mode + 1 :]
            factors[mode] = ss.einsum(equation, T, *others) @ torch.linalg.pinv(gram(others), hermitian=True)
    return factors


def adam(T, factors, steps):
    factors = [factor.clone().requires_grad_() for factor in factors]
    optimizer = torch.optim.Adam(factors, lr=0.03, eps=1e-12)  # The relative error's gradients are tiny.
    for _ in range(steps):
        optimizer.zero_grad()
        squared_error(T, factors).backward()
        optimizer.step()
    return [factor.detach() for factor in factors]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a three-way tensor, such as a .tns file")
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--sweeps", type=int, default=25, help="of least squares")
    parser.add_argument("--steps", type=int, default=300, help="of Adam")
    options = parser.parse_args()
    T = ss.io.load(options.path, dtype=torch.float32)
    if T.ndim != 3:
        parser.error(f"the tensor needs three dimensions, but its shape is {tuple(T.shape)}")
    print(T)
    torch.manual_seed(0)
    start = [0.03 * torch.randn(size, options.rank) for size in T.shape]
    for name, method, count in [("least squares", least_squares, options.sweeps), ("Adam", adam, options.steps)]:
        print(f"{name}: relative error {squared_error(T, method(T, start, count)).clamp(min=0).sqrt():.4f}", flush=True)
