"""Everyday operations on CSR matrices against SciPy, in float32. A ratio above 1 means that sparsum is faster."""

import argparse
import statistics
import timeit
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

import sparsum as ss

ROWS_TAKEN = 1024
REPEATS = 7
# Each repeat runs for about this many seconds.
REPEAT_SECONDS = 0.02


def generated(rows, columns, per_row):
    entries = rows * per_row
    coords = torch.randint(rows, (entries,)), torch.randint(columns, (entries,))
    return ss.coo_tensor(coords, torch.rand(entries), (rows, columns)).tocsr()


def matrices(folder):
    if folder is None:
        for rows, columns, per_row in [(50_000, 50_000, 3), (100_000, 100_000, 20), (4_000, 20_000, 250)]:
            yield f"random, {per_row} a row", generated(rows, columns, per_row)
    else:
        for path in sorted(folder.glob("*.mtx*")):
            yield path.name.split(".mtx")[0], ss.io.load(path, dtype=torch.float32, format="csr")


def best_seconds(*calls):
    """The calls take turns, so that a busy moment costs each alike."""
    counts = [max(1, int(REPEAT_SECONDS / min(timeit.repeat(call, number=1, repeat=3)))) for call in calls]
    rounds = [
        [timeit.timeit(call, number=n) / n for call, n in zip(calls, counts, strict=True)] for _ in range(REPEATS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]


def races(A, S):
    """For each operation, sparsum's spelling and then SciPy's, of which the fastest counts."""
    height, width = A.shape
    d, rows = torch.rand(height), torch.randint(height, (ROWS_TAKEN,))
    d_array, rows_array, start, stop = d.numpy(), rows.numpy(), 3 * width // 8, 5 * width // 8
    return {
        "row sums": (lambda: A.sum(1), lambda: S.sum(1)),
        "column sums": (lambda: A.sum(0), lambda: S.sum(0)),
        "row scaling": (
            lambda: A * d[:, None],
            lambda: S * d_array[:, None],
            lambda: sp.diags_array(d_array) @ S,
            lambda: sp.csr_array((S.data * np.repeat(d_array, np.diff(S.indptr)), S.indices, S.indptr), S.shape),
        ),
        "gather rows": (lambda: A[rows], lambda: S[rows_array]),
        "column slice": (lambda: A[:, start:stop], lambda: S[:, start:stop]),
    }


def check(name, found, expected):
    found = found.to_scipy() if isinstance(found, ss.SparseTensor) else found.numpy()
    # SciPy sums in float32, so its long sums drift.
    if found.shape != expected.shape or abs(found - expected).max() > 1e-3 * abs(expected).max():
        raise SystemExit(f"{name}: the result differs from SciPy's")


def against_scipy(folder):
    ratios = {}
    for label, A in matrices(folder):
        print(f"{label}: {A.shape[0]:,} x {A.shape[1]:,}, {A.nnz:,} entries")
        for name, calls in races(A, A.to_scipy()).items():
            check(name, calls[0](), calls[1]())
            ours, *theirs = best_seconds(*calls)
            ratios.setdefault(name, []).append(ratio := min(theirs) / ours)
            print(f"  {name:14}{ours * 1e6:9.0f} us, SciPy {min(theirs) * 1e6:9.0f} us, ratio {ratio:5.2f}")
    print("geometric means")
    for name, found in ratios.items():
        print(f"  {name:14}{statistics.geometric_mean(found):5.2f}")


def as_the_matrix_grows():
    print(f"gathering {ROWS_TAKEN:,} rows of 10 entries")
    for size in (10_000, 100_000, 1_000_000):
        A, rows = generated(size, size, 10), torch.randint(size, (ROWS_TAKEN,))
        print(f"  from {size:9,} rows: {best_seconds(lambda A=A, rows=rows: A[rows])[0] * 1e6:.0f} us")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="Matrix Market files; by default, generated matrices")
    folder = parser.parse_args().folder
    if folder is not None and not any(folder.glob("*.mtx*")):
        parser.error(f"{folder} holds no .mtx files")
    torch.manual_seed(0)
    against_scipy(folder)
    as_the_matrix_grows()
