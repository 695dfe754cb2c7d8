"""Run on every rank: the distributed examples, on small inputs, print what a serial program finds."""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest import mock

import networkx
import numpy as np
import pytest
import scipy.sparse
from launch import TESTS
from serial_oracle import WORLD, on_first_rank, shared_folder

import sparsum as ss
import sparsum.distributed as sd


def printed(script, *arguments):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(TESTS.parents[1] / "examples" / script))
    return output.getvalue()


def pagerank_agrees_with_networkx(folder):
    graph = networkx.gnp_random_graph(40, 0.06, seed=0, directed=True)
    on_first_rank(lambda: ss.io.save(folder / "links.mtx", ss.asarray(graph)))
    found = re.findall(r"page (\d+): (\S+)", printed("pagerank.py", folder / "links.mtx"))
    expected = networkx.pagerank(graph, tol=1e-12, max_iter=500)
    assert len(found) == (5 if WORLD.rank == 0 else 0)
    assert all(float(rank) == pytest.approx(expected[int(page)], abs=1e-7) for page, rank in found)


def gcn_has_the_serial_losses(folder):
    words = scipy.sparse.random_array((30, 12), density=0.3, format="csr", dtype=np.float32, rng=0)
    edges = np.stack(scipy.sparse.random_array((30, 30), density=0.1, rng=1).coords)
    # As in Cora, the first rank holds all the training nodes.
    cora = {"edge_index": edges, "labels": np.arange(30) % 3, "idx_train": np.arange(4), "idx_test": np.arange(9, 30)}
    features = {f"feat_{name}": getattr(words, name) for name in ("data", "indices", "indptr", "shape")}
    on_first_rank(lambda: np.savez(folder / "cora.npz", **cora, **features))

    def figures():
        output = printed("gcn_distributed.py", folder / "cora.npz", "--epochs=4", "--dropout=0")
        return [float(figure) for figure in re.findall(r"\d+\.\d+", output)]

    found = figures()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("array", "sparse_csr_matrix"):
            patch.setattr(sd, name, lambda whole, split: whole)
        assert found == pytest.approx(figures(), abs=1e-5)
    assert len(found) == (5 if WORLD.rank == 0 else 0)


def poisson_has_the_serial_figures():
    def figures():
        return [float(x) for x in re.findall(r"-?\d+\.\d+", printed("poisson_distributed.py", "--cells=10"))]

    found = figures()
    serial = {"Assembler": ss.Assembler, "diags": ss.diags, "array": lambda own, is_split: own}
    with mock.patch.multiple(sd, MPI_WORLD=SimpleNamespace(rank=0, size=1), **serial):
        highest, mean, slope, _ = expected = figures()
    assert found == pytest.approx(expected if WORLD.rank == 0 else [], abs=2e-8)
    assert highest == pytest.approx(0.07367, rel=0.01)  # The series solution's.
    assert slope == pytest.approx(-mean)  # The temperature is inverse to the conductivity.


def run():
    poisson_has_the_serial_figures()
    with shared_folder() as folder:
        pagerank_agrees_with_networkx(folder)
        gcn_has_the_serial_losses(folder)
