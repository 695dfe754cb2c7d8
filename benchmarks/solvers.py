"""cg and the direct solve beside SciPy's: `python benchmarks/solvers.py [--data FOLDER]`."""

import argparse
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as spla
import torch

import sparsum as ss

RTOL = 1e-6
CG_FLOOR, DIRECT_CEILING = 1.5, 1.3


def poisson(*sides):
    A, *others = (sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side)) for side in sides)
    for other in others:
        A = sp.kronsum(A, other)
    return ss.asarray(A.tocsr()).eliminate_zeros()


def race(rounds, *calls):
    """Each call's best time and its result. They take turns, so that a busy moment costs each alike."""
    best = [(np.inf, None)] * len(calls)
    for side, call in list(enumerate(calls)) * rounds:
        start = time.perf_counter()
        result = call()
        best[side] = min(best[side][0], time.perf_counter() - start), result
    return best


def residual(S, x, b):
    return np.linalg.norm(b.numpy() - S @ np.asarray(x)) / np.linalg.norm(b.numpy())


def race_cg(name, A, rounds):
    S, b = A.to_scipy(), torch.rand(len(A), dtype=A.dtype)
    ss.linalg.cg(A, b, rtol=0.9)  # Compiles the kernel.
    (ours, x), (theirs, (y, _)) = race(
        rounds, lambda: ss.linalg.cg(A, b, rtol=RTOL), lambda: spla.cg(S, b.numpy(), rtol=RTOL)
    )
    print(
        f"  {name:<22}{len(A):>10,} unknowns: {ours:7.3f} s, {theirs / ours:.2f} times as fast as SciPy's "
        f"{theirs:.3f} s; residuals {residual(S, x, b):.1e} and {residual(S, y, b):.1e}",
        flush=True,
    )


def race_direct(name, A, rounds):
    S, b = A.to_scipy(), torch.rand(len(A), dtype=A.dtype)
    leaves = A.detach().requires_grad_(), b.clone().requires_grad_()

    def solve_and_backward():
        x = ss.linalg.solve(*leaves)
        torch.autograd.grad(x.square().sum(), leaves)
        return x.detach()

    solve_and_backward()  # Compiles the kernel.
    (ours, x), *peers = race(
        rounds, solve_and_backward, *(lambda S=S: spla.spsolve(S, b.numpy()) for S in (S.tocsr(), S.tocsc()))
    )
    theirs, y = min(peers, key=lambda peer: peer[0])
    print(
        f"  {name:<22}{len(A):>10,} unknowns: {ours:7.3f} s, {ours / theirs:.2f} times SciPy's "
        f"{theirs:.3f} s; residuals {residual(S, x, b):.1e} and {residual(S, y, b):.1e}",
        flush=True,
    )


def direct_systems(data):
    yield "Poisson 300 x 300", poisson(300, 300)
    yield "Poisson 25 x 25 x 25", poisson(25, 25, 25)
    upwind = ss.diags([1.0, -1], offsets=[0, -1], shape=(300**2, 300**2), dtype=torch.float64)
    yield "convection 300 x 300", poisson(300, 300) + 5 * upwind
    yield "tridiagonal", poisson(200_000)
    yield "Poisson 30 x 30", poisson(30, 30)
    if data is not None:
        yield "bcsstk16", ss.io.load(data / "matrices" / "bcsstk16.mtx.gz", format="csr")
        mesh = ss.mesh.load(data / "meshes" / "armadillo.obj")
        yield "armadillo, M + L", mesh.mass() + mesh.laplacian()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with matrices/bcsstk16.mtx.gz and meshes/armadillo.obj")
    parser.add_argument("--only", choices=["cg", "direct"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"float64, {torch.get_num_threads()} threads")
    if arguments.only != "cg":
        print(f"solve and both gradients, against spsolve alone (the aim is at most {DIRECT_CEILING})")
        for name, A in direct_systems(arguments.data):
            race_direct(name, A, arguments.rounds)
    if arguments.only != "direct":
        print(f"cg to rtol={RTOL} (the aim is at least {CG_FLOOR} on a million unknowns)")
        for sides in [(100, 100), (100, 100, 100), (1000, 1000)]:
            race_cg(f"Poisson {' x '.join(map(str, sides))}", poisson(*sides), arguments.rounds)


if __name__ == "__main__":
    main()
