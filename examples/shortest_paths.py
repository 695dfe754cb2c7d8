"""Find shortest paths and breadth-first levels by products under a semiring, and check them against SciPy's."""

import argparse

import torch
from scipy.sparse import csgraph

import sparsum as ss


def distances(A, source):
    """Bellman and Ford's method. A step reads only the rows of the nodes that the last one brought closer."""
    best = torch.full((len(A),), torch.inf, dtype=A.dtype)
    best[source], changed = 0, torch.tensor([source])
    for _ in range(len(A)):
        frontier = ss.coo_tensor(changed[None], best[changed], best.shape)
        reached = ss.matmul(frontier, A, semiring="min_plus")
        changed, best = (reached < best).nonzero()[:, 0], torch.minimum(best, reached)
        if not len(changed):
            return best
    raise ValueError("the graph has a cycle of negative length")


def levels(A, source):
    """The fewest edges from the source to each node."""
    edges = A.with_values(torch.ones(A.nnz, dtype=torch.bool))  # An edge of length 0 is an edge too.
    found, frontier, level = torch.full((len(A),), torch.inf, dtype=A.dtype), torch.arange(len(A)) == source, 0
    while frontier.any():
        found[frontier], level = level, level + 1
        frontier = ss.matmul(ss.asarray(frontier), edges, semiring="or_and") & found.isinf()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a square matrix or an edge list of lengths, from row to column")
    parser.add_argument("--source", type=int, default=0)
    options = parser.parse_args()
    A = ss.io.load(options.path, dtype=torch.float64, format="csr")
    for search, unweighted in ((distances, False), (levels, True)):
        found = search(A, options.source)
        expected = csgraph.shortest_path(A.to_scipy(), indices=options.source, unweighted=unweighted)
        reached = found[found.isfinite()]
        print(f"{search.__name__}: {len(reached):,} of {len(A):,} nodes reached, the farthest at {reached.max():g}")
        print(f"same {search.__name__} as SciPy: {torch.allclose(found, torch.from_numpy(expected))}")
