"""Loading to CSR, with the peak of memory: Matrix Market against SciPy, and named ratings against pandas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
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


def matrix_market(title, path):
    return row(
        title,
        lambda: ss.io.load(path, format="csr"),
        lambda: scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False)),
    )


def row(title, load, peer):
    ours, theirs = measure.compared(title, load, peer)
    return [title, ours, theirs / ours, measure.peak_bytes(load) / 1e6, load().nbytes / 1e6]


def named_ratings(folder):
    rng, path = np.random.default_rng(0), Path(folder, "ratings.csv")
    users, items = (rng.integers(count, size=ENTRIES).astype(str) for count in (1 + ENTRIES // 40, 1 + ENTRIES // 200))
    table = {"user": np.char.add("user", users), "item": np.char.add("film ", items)}
    pd.DataFrame(table | {"rating": rng.integers(1, 11, ENTRIES) / 2}).to_csv(path, index=False)

    def load():
        return ss.io.load_labelled(path)[0]

    def peer():
        table = pd.read_csv(path)
        return scipy.sparse.csr_array(
            (table["rating"], (pd.factorize(table["user"])[0], pd.factorize(table["item"])[0]))
        )

    return row("Named ratings", load, peer)


def loading(folder):
    with tempfile.TemporaryDirectory() as scratch:
        given = folder and (
            (report.plain(path.name), path) for path in matrices.files(folder) if ".mtx" in path.suffixes
        )
        rows = [matrix_market(*file) for file in given or generated(scratch)]
        rows += [] if folder else [named_ratings(scratch)]
    return report.table(["File", "Seconds", "Ratio", "Peak, MB", "Result, MB"], rows)


if __name__ == "__main__":
    print(loading(report.start(report.parser(__doc__, takes_folder=True)).folder))
