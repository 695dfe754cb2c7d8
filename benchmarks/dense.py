"""Where a sparse matrix beats the same one held densely, and where it stops doing so."""

import operator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from suite import report

import sparsum as ss
from sparsum._cli.timing import Prepared, best_seconds

SIZES = (1000, 2000, 5000, 10_000)
SPARSITIES = (0.9, 0.99, 0.999, 0.9999, 0.99999)
CROSSING_SIZE, COLUMNS = 2000, 64
DENSITIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
MESH_SIDE, POWERS = 100, (1, 2, 4, 8, 16, 32, 64)


@contextmanager
def _plots(folder, name, size, count=1):
    figure = Figure(size, layout="constrained")
    yield figure.subplots(1, count, squeeze=False)[0]
    for ax in figure.axes:
        ax.grid(alpha=0.3)
    if folder:
        figure.savefig(folder / f"{name}.png", dpi=100)


def _sums(folder):
    def row(size, sparsity):
        A = ss.random((size, size), density=1 - sparsity)
        D = A.to_dense()
        sparse, dense = best_seconds(lambda: A + A, lambda: D + D)
        return [size, str(sparsity), 1e3 * sparse, 1e3 * dense, dense / sparse, A.nbytes / 1e6, D.nbytes / 1e6]

    by_size, by_sparsity = [row(size, 0.999) for size in SIZES], [row(SIZES[-1], each) for each in SPARSITIES]
    with _plots(folder, "sums", (8, 3), 2) as axes:
        for ax, rows, column, label in zip(axes, (by_size, by_sparsity), (0, 1), ("Size", "Sparsity"), strict=True):
            for name, place in (("sparse", 2), ("dense", 3)):
                ax.semilogy([str(row[column]) for row in rows], [row[place] for row in rows], "o-", label=name)
            ax.set(xlabel=label, ylabel="Milliseconds for A + A")
            ax.legend()
    header = ["Size", "Sparsity", "Sparse ms", "Dense ms", "Ratio", "Sparse MB", "Dense MB"]
    return report.table(header, by_size + [row for row in by_sparsity if row[1] != "0.999"])


def _crossing(ratios):
    """The density at which the ratio first falls through 1, on logarithmic scales."""
    after = next((k for k, ratio in enumerate(ratios) if ratio < 1), None)
    if not after:
        return "never" if after is None else f"below {DENSITIES[0]:.1%}"
    near = slice(after - 1, after + 1)
    return f"{np.exp(np.interp(0, -np.log(ratios[near]), np.log(DENSITIES[near]))):.0%}"


def _crossings(folder):
    X, ratios = torch.rand(CROSSING_SIZE, COLUMNS), {"Memory": [], "A @ X": [], "A @ A": []}
    for density in DENSITIES:
        A = ss.random((CROSSING_SIZE,) * 2, density=density)
        D, matrix = A.to_dense(), A.to_scipy()
        ratios["Memory"].append(D.nbytes / A.nbytes)
        products = {"A @ X": (lambda D=D: (D, X), lambda A=A: (A, X))}
        if min(ratios["A @ A"], default=1) > 0.2:  # Beyond that it only takes long.
            products["A @ A"] = (lambda D=D: (D, D), lambda matrix=matrix: [ss.asarray(matrix)] * 2)
        for name, sides in products.items():
            dense, sparse = best_seconds(*(Prepared(operator.matmul, operands) for operands in sides))
            ratios[name].append(dense / sparse)
    with _plots(folder, "crossings", (5.5, 3.2)) as (ax,):
        for name, found in ratios.items():
            ax.loglog(DENSITIES[: len(found)], found, "o-", label=name)
        ax.axhline(1, color="black", linewidth=1)
        ax.set(xlabel="Density", ylabel="Dense over sparse")
        ax.legend()
    return report.table(["", *ratios], [["Dense wins from a density of", *map(_crossing, ratios.values())]])


def _torus():
    corners = torch.arange(MESH_SIDE**2).view(MESH_SIDE, MESH_SIDE)
    a, b, c, d = (corners.roll(shift, (0, 1)).flatten() for shift in ((0, 0), (1, 0), (1, 1), (0, 1)))
    faces = torch.cat([torch.stack([a, b, c], 1), torch.stack([a, c, d], 1)])
    return ss.mesh.Mesh(torch.zeros(MESH_SIDE**2, 3), faces)  # Adjacency needs no positions.


def _powers():
    power, rows = _torus().adjacency() / 6, []
    step = power
    for exponent in range(1, POWERS[-1] + 1):
        if exponent in POWERS:
            share = power.nbytes / (power.numel() * power.itemsize)
            rows.append([exponent, power.nnz / len(power), f"{power.density:.2%}", f"{share:.1%}"])
        if power.density > 0.5:
            break
        power = step @ power
    return report.table(["Power", "Entries a row", "Density", "Bytes, against dense"], rows)


def tables(folder):
    return _sums(folder), _crossings(folder), _powers()


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--figures", type=Path, help="a folder for the two pictures, such as docs/figures")
    print(*tables(report.start(parser).figures), sep="\n")
