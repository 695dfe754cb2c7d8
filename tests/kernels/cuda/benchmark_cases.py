"""The GPU benchmarks, with Triton's interpreter for the GPU and the host's clock for CUDA's events."""

import importlib

import pytest
from places import ROOT

import sparsum as ss
from sparsum._cli import bench, peers, timing

SIDES = ["sparsum, lane", "sparsum, warp", "sparsum, even", "cuSPARSE", "cuBLAS"]


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(peers, "event_seconds", lambda call: 1e-6)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)


def test_the_command(tmp_path, capsys):
    ss.io.save(tmp_path / "A.mtx", ss.eye(4))
    bench._print(report := bench._measure(tmp_path / "A.mtx", {}, peers.gpu("cpu")))
    assert "GB/s" in capsys.readouterr().out
    for product in report["products"][1:]:
        assert all(any(run["side"].startswith(side) for run in product["times"]) for side in SIDES)
    # Four values, four columns and five pointers, and two vectors of four.
    assert report["products"][-1]["times"][0]["bytes_per_second"] == pytest.approx(4 * 21 / 1e-6)


def test_the_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = importlib.import_module("gpu")
    *_, (_, A) = script.generated(6, "cpu")
    sides = [side for _, side, *_ in script.timings(A, 2)]
    assert all(sides.count(side) == 4 for side in SIDES)
