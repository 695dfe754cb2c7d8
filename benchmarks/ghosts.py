"""Count the ghost rows of a mesh's Laplacian, in the file's order and in that of sd.partition.

The order depends on the number of blocks alone, so one process counts what that many ranks would send.
"""

import argparse

import torch

import sparsum as ss
import sparsum.distributed as sd
from sparsum.distributed._graph_partition import order_for


def counts(A, blocks):
    """Ghosts for each row, the most neighbours, and the imbalance, with the rows cut as `balance` cuts them."""
    ptr, (rows, columns) = A.crow_indices(), A.indices()
    cuts = torch.searchsorted(ptr[:-1] + ptr[1:], 2 * (torch.arange(1, blocks) * A.nnz // blocks))
    owner, source = (torch.bucketize(index, cuts, right=True) for index in (rows, columns))
    crosses = owner != source
    ghosts = (owner * len(A) + columns)[crosses].unique()
    neighbours = torch.bincount((owner * blocks + source)[crosses].unique() // blocks, minlength=1)
    return len(ghosts) / len(A), int(neighbours.max()), int(torch.bincount(owner).max()) * blocks / A.nnz


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", help="a mesh file")
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 64])
    options = parser.parse_args()
    A = sd.sparse_csr_matrix(ss.mesh.load(options.mesh).laplacian(), split=0)
    for blocks in options.blocks:
        for name, matrix in [("The file's", A), ("`sd.partition`", A.reordered(order_for(A, blocks)))]:
            row = "| {} | {} | {:.3f} | {} | {:.3f} |".format(blocks, name, *counts(matrix.gather(), blocks))
            if sd.MPI_WORLD.rank == 0:
                print(row)
