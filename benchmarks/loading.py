"""Loading Matrix Market files to CSR against `scipy.io.mmread(...).tocsr()`, with the peak of memory."""

import tempfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
from suite import matrices, measure, report

import sparsum as ss

ENTRIES = 4_000_000
ORDERS = {"By rows": "csr", "By columns": "csc", "Shuffled": "coo"}


def generated(folder):
    def written(entries, format):
        rng, n, path = np.random.default_rng(0), entries // 10, Path(folder, "matrix.mtx")
        matrix = scipy.sparse.coo_array((rng.standard_normal(entries), rng.integers(n, size=(2, entries))), (n, n))
        scipy.io.mmwrite(path, matrix.asformat(format).tocoo())
        return path

    for title, format in ORDERS.items():
        yield title, written(ENTRIES, format)
    yield "By columns, ten times the entries", written(10 * ENTRIES, "csc")


def row(title, path):
    def load():
        return ss.io.load(path, format="csr")

    ours, theirs = measure.compared(title, load, lambda: scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False)))
    return [title, ours, theirs / ours, measure.peak_bytes(load) / 1e6, load().nbytes / 1e6]


def loading(folder):
    with tempfile.TemporaryDirectory() as scratch:
        given = folder and (
            (report.plain(path.name), path) for path in matrices.files(folder) if ".mtx" in path.suffixes
        )
        rows = [row(*file) for file in given or generated(scratch)]
    return report.table(["File", "Seconds", "Ratio", "Peak, MB", "Result, MB"], rows)


if __name__ == "__main__":
    print(loading(report.start(report.parser(__doc__, takes_folder=True)).folder))
