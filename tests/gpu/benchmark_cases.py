"""The GPU benchmarks, with Triton's interpreter for the card and the host's clock for CUDA's events."""

import re
import runpy
from pathlib import Path

import pytest

import sparsum as ss
from sparsum._cli import bench, peers, race

SIDES = ["sparsum, lane", "sparsum, warp", "sparsum, even", "cuSPARSE", "cuBLAS"]


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(peers, "event_seconds", lambda call: 1e-6)
    monkeypatch.setattr(race, "_TIMING_SECONDS", 0)


def test_the_command(tmp_path, capsys):
    ss.io.save(tmp_path / "A.mtx", ss.eye(4))
    bench._print(report := bench._measure(tmp_path / "A.mtx", peers.card("cpu")))
    assert "GB/s" in capsys.readouterr().out
    for product in report["products"][1:]:
        assert all(any(run["side"].startswith(side) for run in product["times"]) for side in SIDES)
    # Four values, four columns and five pointers, and two vectors of four.
    assert report["products"][-1]["times"][0]["bytes_per_second"] == pytest.approx(4 * 21 / 1e-6)


def test_the_script(capsys):
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gpu.py")
    matrices = [A for _, A in script["generated"](6, "cpu")]
    script["race"](matrices[-1], 2)
    output = capsys.readouterr().out
    assert all(len(re.findall(f"  {side} .*GB/s", output)) == 4 for side in SIDES)
