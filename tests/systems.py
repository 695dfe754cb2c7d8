"""Matrices for the solvers' tests."""

import torch
from oracle import sparse

import sparsum as ss


def general(n, format="csr", dtype=torch.float64):
    """Not symmetric, and diagonally dominant."""
    A = sparse(n, n, dtype=dtype, density=min(0.4, 4 / n))
    return ss.asarray(A + ss.diags(A.abs().sum(1).to_dense().to(dtype) + 1), format=format)


def definite(n, format="csr", dtype=torch.float64):
    A = general(n, dtype=dtype)
    return ss.asarray(A.mH @ A, format=format)


def bar(n, dtype=torch.float64):
    return ss.diags([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n), dtype=dtype)


def penalised(A, rows, penalty):
    """Those unknowns fixed by huge diagonal entries."""
    return A + ss.diags(torch.zeros(len(A), dtype=A.dtype).index_fill(0, torch.tensor(rows), penalty))


def free_body(side):
    """The stiffness of a cubic truss, which has six rigid modes."""
    nodes = torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 3)
    i, j = (torch.cdist(nodes, nodes) < 1.8).triu(1).nonzero().T
    strains, bars = nodes.new_zeros(len(i), len(nodes), 3), torch.arange(len(i))
    strains[bars, j], strains[bars, i] = nodes[j] - nodes[i], nodes[i] - nodes[j]
    return ss.asarray(strains.flatten(1).T @ strains.flatten(1))


def poisson(side, dtype=torch.float64):
    cells = torch.arange(side * side).view(side, side)
    first = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
    second = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
    links = ss.coo_tensor((first, second), torch.ones(len(first), dtype=dtype), (side * side,) * 2)
    return (4 * ss.eye(side * side, dtype=dtype) - links - links.T).tocsr()


def laplacian(side, dtype=torch.float64):
    """Singular, though rounding hides that from the pivots."""
    links = poisson(side, dtype).triu(1)
    links = links.with_values(torch.rand(links.nnz, dtype=dtype) + 0.1)
    return ss.diags((links + links.T).sum(1)) - links - links.T


def relative_residual(A, x, b):
    return ((b - A @ x).norm(dim=0) / b.norm(dim=0)).max()
