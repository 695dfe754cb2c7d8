"""Whole programs, from the start of Python, with no kernels cached and with all, against torch.sparse and SciPy."""

import functools
import os
import subprocess
import sys
import tempfile

from suite import report

from sparsum._cli.timing import best_seconds

OPERANDS = "import torch\nindices, values = torch.randint({0}, (2, {1})), torch.rand({1})\nn = {0}\n"
OURS = "import sparsum as ss\nA = ss.coo_tensor(indices, values, (n, n)).tocsr()\n"
THEIRS = "A = torch.sparse_coo_tensor(indices, values, (n, n), check_invariants=True).coalesce().to_sparse_csr()\n"
STEP = """
W, V = torch.rand(n, 16, requires_grad=True), torch.rand(16, 7, requires_grad=True)
(A @ ((A @ W).relu() @ V)).square().mean().backward()
"""
SOLVE = "A = A + A.T + 99 * ss.eye(n)\nss.linalg.solve(A, torch.ones(n))"
THEIR_SOLVE = """
import scipy.sparse as sp, scipy.sparse.linalg
A = sp.csr_array((A.values().numpy(), A.col_indices().numpy(), A.crow_indices().numpy()), (n, n))
sp.linalg.spsolve(A + A.T + 99 * sp.eye_array(n), torch.ones(n).numpy())
"""
# Rows, triplets, the work, and the peer's if it differs.
PROGRAMS = {
    "`A @ x`, 60 entries": (20, 60, "A @ torch.rand(n)"),
    "`A @ x`, 100,000 shuffled triplets": (10_000, 100_000, "A @ torch.rand(n)"),
    "`A @ A + A` on those": (10_000, 100_000, "A @ A + A"),
    "A GCN's forward and backward pass on those": (10_000, 100_000, STEP),
    "A direct solve, 1,000 unknowns": (1000, 1000, SOLVE, THEIR_SOLVE),
}


def run(code, cache):
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code], check=True, env=os.environ | {"NUMBA_CACHE_DIR": cache}
    )


def row(title, rows, triplets, work, their_work=None):
    ours, theirs = (OPERANDS.format(rows, triplets) + code for code in (OURS + work, THEIRS + (their_work or work)))
    with tempfile.TemporaryDirectory() as folder:
        sides = (
            lambda: run(ours, tempfile.mkdtemp(dir=folder)),
            *(functools.partial(run, x, folder) for x in (ours, theirs)),
        )
        cold, warm, peer = best_seconds(*sides, repeat=False)
    return [title, cold, warm, peer / cold, peer / warm]


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    header = ["Program", "Cold, s", "Warm, s", "Ratio, cold", "Ratio, warm"]
    print(report.table(header, [row(title, *program) for title, program in PROGRAMS.items()]))
