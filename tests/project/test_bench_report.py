"""The scripts in benchmarks/, shrunk until they are quick. Each checks its own results against its peer's."""

import importlib
import re

import numpy as np
import pytest
import scipy.sparse
from places import ROOT

import sparsum as ss
from sparsum import _kernels
from sparsum._cli import timing

pytestmark = pytest.mark.host
SMALL = {
    "suite.measure.STREAM_ELEMENTS": 1000,
    "suite.measure.isolated": lambda function, *arguments: function(*arguments),
    "suite.matrices.ENTRIES": 150,
    "everyday.PAIRS": 20,
    "everyday.ROWS_TAKEN": 5,
    "contractions.DENSE": {"A product": ("ij,jk->ik", 3)},
    "contractions.NETWORK_TENSORS": 6,
    "dense.SIZES": (10, 20),
    "dense.CROSSING_SIZE": 20,
    "dense.MESH_SIDE": 12,
    "loading.ENTRIES": 100,
    "solvers.CG_GRIDS": [(4, 4)],
    "solvers.DIRECT_GRIDS": [(9,)],
    "solvers.CONVECTION_SIDE": 3,
    "spectra.RANDOM": [(30, 20)],
    "spectra.ENTRIES": 200,
    "spectra.SPINS": 5,
    "learning.ENTRIES": 200,
    "learning.LAYER": (6, 5),
    "factors.DIRECT_GRIDS": [(4, 4)],
    "factors.MULTIGRID_GRIDS": [(9,)],
    "suite.measure.PAUSE_SECONDS": 0,
    "krylov.SIDE": 5,
    "krylov.COLUMNS": 2,
    "gcn_epoch.SPARSE_FEATURES": (30, 20),
    "gcn_epoch.HIDDEN": [4],
    "gcn_epoch.DROPOUT": [0.5],
}
# A file's name, and how Markdown must spell it.
NAME, ESCAPED = "_a|$^$.mtx", r"\_a\|\$^\$.mtx"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(_kernels, "forced", "portable")  # Compiling would take longer than all the rest.

    def shrunk(name):
        for path, value in SMALL.items():
            if path.startswith(("suite.", f"{name}.")):
                monkeypatch.setattr(path, value)
        return importlib.import_module(name)

    return shrunk


@pytest.fixture(params=["generated", "files"])
def folder(request, tmp_path):
    ss.io.save(tmp_path / NAME, ss.random((30, 30), density=0.2))
    return tmp_path if request.param == "files" else None


def rows_of(*tables):
    """The first cell of each row, having checked that the tables are whole."""
    found = []
    for table in tables:
        header, _, *rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
        assert {len(row) for row in rows} == {len(header)}
        found += [row[0].strip() for row in rows]
    return found


# Each script's tables for a folder, and the first cell of one row.
ON_MATRICES = {
    "products": (lambda m, folder: m.tables(m.matrices.sources(folder)), "Triangles"),
    "everyday": (lambda m, folder: [m.on_matrices(m.matrices.sources(folder)), m.on_a_tiny_matrix()], "`tril`"),
    "precision": (lambda m, folder: [m.against_float32(m.matrices.sources(folder))], "Row sums"),
    "solvers": (lambda m, folder: m.tables(folder), "Poisson, 9"),
    "spectra": (lambda m, folder: m.tables(folder), "5 spins"),
    "loading": (lambda m, folder: [m.loading(folder)], "Shuffled"),
    "gcn_epoch": (lambda m, folder: [m.epochs(folder)], "skewed graph"),
}


@pytest.mark.parametrize("name", ON_MATRICES)
def test_scripts_take_generated_matrices_or_files(script, name, folder):
    run, row = ON_MATRICES[name]
    tables = run(script(name), folder)
    rows = rows_of(*tables)
    assert f"| {ESCAPED} |" in tables[0] if folder else row in rows


def test_ghosts(script):
    ring = ss.diags([1.0] * 5, offsets=[-7, -1, 0, 1, 7], shape=(8, 8))
    assert script("ghosts").counts(ring, 4) == (1, 2, 1)


def test_contractions(script):
    module = script("contractions")
    assert len(rows_of(module.timed("Dense", module.dense_cases()), module.timed("Sparse", module.sparse_cases()))) == 7


def test_learning(script):
    learning = script("learning")
    assert rows_of(learning.graphs(None), learning.pruned_layer())[-1] == "90%"


def test_factors(script):
    assert rows_of(*script("factors").tables(lambda function, *given: function(*given))) == [
        "Poisson, 4 x 4",
        "Poisson, 9",
    ]


def test_krylov(script):
    assert len(rows_of(*script("krylov").tables())) == 6


def test_growth(script):
    assert "Building" in rows_of(script("growth").growth())


def test_against_dense(script, tmp_path):
    tables = script("dense").tables(tmp_path)
    assert "Dense wins from a density of" in rows_of(*tables)
    assert "| 2 | 19 |" in tables[-1]  # A vertex has 18 others within two steps.
    assert sorted(tmp_path.iterdir()) == [tmp_path / path.name for path in sorted(ROOT.glob("docs/figures/*"))]


def test_first_run_programs_agree(script, monkeypatch):
    module, programs = script("first_run"), []
    monkeypatch.setattr(module, "run", lambda code, cache: programs.append((code, cache)))
    module.row("A step", 20, 60, module.STEP)
    cold, warm = (len({cache for _, cache in programs[side::3]}) for side in (0, 1))
    assert (cold, warm) == (timing.TURNS, 1)
    ours, theirs = {}, {}
    for (code, _), namespace in zip(programs[1:3], (ours, theirs), strict=True):
        exec("import torch; torch.manual_seed(0)\n" + code, namespace)
    np.testing.assert_allclose(ours["W"].grad, theirs["W"].grad, rtol=1e-4)


def test_a_wrong_result_stops_the_run(script):
    products = script("products")
    matrix = products.matrices.tidy(scipy.sparse.eye_array(4))
    _, case = next(products.cases(matrix))
    with pytest.raises(ArithmeticError, match="differs"):
        case.check(1.01 * (matrix @ case.operands[1]))
    with pytest.raises(ArithmeticError, match="differs"):
        products.measure.compared("A copy", lambda: 1.01 * ss.asarray(matrix), matrix.copy)
