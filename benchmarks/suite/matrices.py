"""What the benchmarks run on, as SciPy's CSR."""

import functools
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import sparsum as ss

ENTRIES = 2_000_000


def stencil(entries):
    side = int((entries / 5) ** 0.5)
    line = sp.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line)


def skewed_graph(entries):
    """Degrees follow a power law, and the hubs are scattered."""
    rng, nodes = np.random.default_rng(0), entries // 8
    ends = rng.permutation(nodes)[(nodes * rng.random((2, entries)) ** 2).astype(int)]
    return sp.coo_array((np.ones(entries), tuple(ends)), (nodes, nodes))


def uniform(entries, row_length=10):
    rows = entries // row_length
    return sp.random_array((rows, rows), density=min(row_length / rows, 1), rng=0)


def pruned_layer(entries):
    side = int(entries**0.5)
    return sp.random_array((side, side), density=0.1, rng=0)


GENERATED = {"stencil": stencil, "skewed graph": skewed_graph, "uniform": uniform, "pruned layer": pruned_layer}


def _read(path):
    return ss.io.load(path).to_scipy()


def files(folder):
    return sorted([*Path(folder).glob("*.mtx*"), *Path(folder).glob("*.npz")])


def sources(folder=None):
    """For each matrix's name, a function that makes it."""
    if folder is None:
        return {name: functools.partial(make, ENTRIES) for name, make in GENERATED.items()}
    return {path.name: functools.partial(_read, path) for path in files(folder)}


def tidy(matrix, dtype=np.float32):
    """Sorted int32 CSR with positive random values, which every library takes without a conversion."""
    matrix = sp.csr_array(matrix)
    matrix.sum_duplicates()
    values = np.random.default_rng(0).uniform(0.5, 1.5, matrix.nnz).astype(dtype)
    return sp.csr_array((values, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)), matrix.shape)
