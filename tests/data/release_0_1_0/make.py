"""Wrote the files beside it, with sparsum 0.1.0 (commit 99e9b45) on PYTHONPATH and torch 2.13.

They are what users have on disk, so never write them again. A later release gets a folder of its own.
test_released_files.py takes the dense values from here.
"""

from pathlib import Path

import torch
from torch import nn

import sparsum as ss

FOLDER = Path(__file__).parent
# Halves and quarters, which every float type and every text format holds exactly.
MATRIX = torch.tensor([[1.5, 0, -2, 0], [0, 0, 0, 0], [0, 0.25, 0, 3]], dtype=torch.float64)
CUBE = torch.stack([MATRIX, -MATRIX.flip(0)])
SYMMETRIC = MATRIX.T @ MATRIX
INPUT = torch.arange(20, dtype=torch.float64).view(5, 4) / 8 - 1
BIAS = torch.tensor([0.5, -1, 2], dtype=torch.float64)
RATE, STEPS = 0.1, 2

# Each name's dense value, format and fill.
TENSORS = {
    **{format: (MATRIX, format, 0) for format in ("coo", "csr", "csc")},
    "vector": (MATRIX[0], "coo", 0),
    "cube": (CUBE, "coo", 0),
    "empty": (torch.zeros(2, 3), "csr", 0),
    "filled": (MATRIX + 1, "csr", 1),
    "bool": (MATRIX > 0, "csr", 0),
    "int64": ((4 * MATRIX).long(), "csr", 0),
    "bfloat16": (MATRIX.bfloat16(), "csr", 0),
    "complex": (MATRIX * (1 + 2j), "csr", 0),
}
# Each file's dense value, the format that it loads in, and the options that saved it.
FILES = {
    **{f"matrix.{suffix}": (MATRIX, "csr", {}) for suffix in ("mtx", "mm", "mtx.gz", "mtx.bz2", "txt", "csv", "tsv")},
    **{f"{format}.npz": (MATRIX, format, {}) for format in ("coo", "csr", "csc")},
    "bfloat16.npz": (MATRIX.bfloat16(), "csr", {}),
    "cube.npz": (CUBE, "coo", {}),
    "cube.tns": (CUBE, "coo", {}),
    "vector.mtx": (MATRIX[0], "coo", {}),
    "integer.mtx": ((4 * MATRIX).long(), "csr", {}),
    "complex.mtx": (MATRIX * (1 + 2j), "csr", {}),
    "array.mtx": (MATRIX, "csr", {"layout": "array"}),
    "pattern.mtx": ((MATRIX != 0).double(), "csr", {"field": "pattern"}),
    "symmetric.mtx": (SYMMETRIC, "csr", {"symmetry": "symmetric"}),
}


def train(forward, optimizer, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        (forward(INPUT) - 1).square().mean().backward()
        optimizer.step()


def sparse(dense, format, fill=0):
    return ss.asarray(dense - fill, format=format) + fill if fill else ss.asarray(dense, format=format)


def main():
    tensors = {name: sparse(*case) for name, case in TENSORS.items()}
    torch.save(tensors | {"transpose": tensors["csr"].T}, FOLDER / "tensors.pt")

    W = nn.Parameter(ss.asarray(MATRIX))
    optimizer = torch.optim.Adam([W], lr=RATE)
    train(lambda x: x @ W.T + BIAS, optimizer)
    torch.save({"weight": W, "optimizer": optimizer.state_dict()}, FOLDER / "parameter.pt")

    model = nn.Sequential(ss.nn.SparseLinear(ss.asarray(MATRIX), BIAS))
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, FOLDER / "linear.pt")
    torch.save({"model": model, "optimizer": optimizer}, FOLDER / "module.pt")

    ss.einsum_plan("ij,kj,kl->il", ss.asarray(MATRIX), (5, 4), (5, 4)).save(FOLDER / "plan.json")
    for name, (dense, format, options) in FILES.items():
        ss.io.save(FOLDER / name, sparse(dense, format), **options)


if __name__ == "__main__":
    main()
