"""`make bench`, shrunk until it is quick."""

import importlib
from pathlib import Path

import pytest
import scipy.sparse

import sparsum as ss


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    small = {
        "measure.SECONDS": 0,
        "measure.STREAM_ELEMENTS": 1000,
        "measure.isolated": lambda function, *arguments: function(*arguments),
        "matrices.ENTRIES": 150,
        "against_peers.ROUNDS": 1,
        "against_dense.SIZES": (10, 20),
        "against_dense.CROSSING_SIZE": 20,
        "against_dense.MESH_SIDE": 12,
    }
    for name, value in small.items():
        monkeypatch.setattr(f"suite.{name}", value)
    return importlib.import_module("report")


def test_the_page_and_its_figures_are_written(report, tmp_path):
    ss.io.save(tmp_path / "_a|$^$.mtx", ss.random((30, 30), density=0.2))
    report.write_report(report.matrices.sources(tmp_path) | report.matrices.sources(), tmp_path / "docs")
    page = (tmp_path / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert page.count(r"| \_a\|\$^\$.mtx |") == page.count("| skewed graph |") == 9
    assert "| 2 | 19 |" in page  # A vertex has 18 others within two steps.
    figures = list((tmp_path / "docs" / "figures").iterdir())
    assert len(figures) == page.count("](figures/") == 3


def test_a_wrong_result_stops_the_run(report):
    matrix = report.matrices.tidy(scipy.sparse.eye_array(4))
    _, case = next(report.against_peers.cases(matrix))
    with pytest.raises(ArithmeticError, match="differs"):
        case.check(1.01 * (matrix @ case.operands[1]))
