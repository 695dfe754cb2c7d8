"""Loading a clean Matrix Market file to CSR beside SciPy, and how time and memory grow with the file."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import sparsum as ss

ENTRIES = 4_000_000
ROUNDS = 5
ALONE = """
import sys, time, scipy.io, sparsum as ss
def status(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
before, start = status("VmRSS"), time.perf_counter()
A = ss.io.load(sys.argv[1])
print(time.perf_counter() - start, status("VmHWM") - before, A.nbytes)
"""


def write(path, entries, order):
    rng, n = np.random.default_rng(0), entries // 10
    matrix = scipy.sparse.coo_array((rng.standard_normal(entries), rng.integers(n, size=(2, entries))), shape=(n, n))
    scipy.io.mmwrite(path, matrix if order == "shuffled" else matrix.asformat(order).tocoo())


def race(path):
    sides = {"sparsum": lambda: ss.io.load(path), "scipy": lambda: scipy.io.mmread(path, spmatrix=False).tocsr()}
    best = dict.fromkeys(sides, np.inf)
    for name, load in list(sides.items()) * ROUNDS:
        start = time.perf_counter()
        load()
        best[name] = min(best[name], time.perf_counter() - start)
    return best["sparsum"], best["scipy"]


def alone(path):
    """Seconds, peak bytes and the result's bytes, in a process that does nothing else."""
    output = subprocess.run([sys.executable, "-c", ALONE, path], check=True, capture_output=True, text=True).stdout
    return map(float, output.split())


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "matrix.mtx")
        for order in ("csr", "csc", "shuffled"):
            write(path, ENTRIES, order)
            ours, theirs = race(path)
            print(f"{ENTRIES:,} entries, {order} order: {ours:.3f} s, {ours / theirs:.2f} times SciPy's {theirs:.3f} s")
        for entries in (ENTRIES, 10 * ENTRIES):
            write(path, entries, "csc")
            seconds, peak, result = alone(path)
            print(
                f"{entries:,} entries: {seconds:.2f} s, peak {peak / 1e6:.0f} MB, {peak / result:.2f} times the result"
            )


if __name__ == "__main__":
    main()
