"""PageRank on a matrix of links, from row to column: `mpiexec -n 2 python examples/pagerank.py links.mtx`.

It runs unchanged under `torchrun --nproc-per-node 2`, and in one process.
"""

import sys

import torch

import sparsum.distributed as sd

DAMPING, TOLERANCE, MOST_STEPS = 0.85, 1e-10, 500

if len(sys.argv) != 2:
    sys.exit(__doc__)
links = sd.load(sys.argv[1], dtype=torch.float64).balance()
pages = links.shape[0]
leaving = links.sum(1, keepdim=True)
follow = (links / leaving).T  # A page with no links keeps its empty row.

ranks = torch.full_like(leaving[:, 0], 1 / pages)
for step in range(1, MOST_STEPS + 1):  # noqa: B007
    followed = DAMPING * (follow @ ranks)
    # Whoever did not follow a link jumps to any page.
    previous, ranks = ranks, followed + (1 - followed.sum()) / pages
    if (ranks - previous).norm(1) < TOLERANCE:
        break

best = ranks.gather().topk(min(5, pages))
if sd.MPI_WORLD.rank == 0:
    print(f"{pages:,} pages, {links.nnz:,} links, {step} steps")
    for page, rank in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        print(f"page {page}: {rank:.8f}")
