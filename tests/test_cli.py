"""The demo's report. Its times are not checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from sparsum import _demo

MONITOR = Path(__file__).resolve().parents[2] / "shared" / "data" / "meshes" / "monitor_0001.off"
WIDE = "matrix coordinate real general\n2 3 3\n1 1 2\n1 3 nan\n2 1 -1e300"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_demo, "_TIMING_SECONDS", 0)

    def report(source=None):
        if isinstance(source, str):
            (tmp_path / "a.mtx").write_text("%%MatrixMarket " + source)
            source = tmp_path / "a.mtx"
        assert _demo.main([str(source)] if source else []) == 0
        return capsys.readouterr().out

    return report


def test_the_generated_mesh(run):
    report = run()
    assert "2,048 nodes, 6,144 edges" in report
    assert report.count("The results agree") == 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", report)]
    assert losses[-1] < 1e-3 * losses[0]


@pytest.mark.skipif(not MONITOR.exists(), reason="needs ../shared/data")
def test_the_monitor(run):
    report = run(MONITOR)
    assert "798 nodes, 1,476 edges" in report
    assert "entries  2,952" in report
    assert re.findall(r"(?:dense|COO|CSR) +[\d,]+ +([\d,]+)\n", report) == ["5,094,432", "70,848", "53,624"]


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (WIDE, "A @ A.T"),
        ("matrix coordinate complex hermitian\n2 2 1\n2 1 1 2", "complex64"),
        ("vector coordinate integer general\n3 1\n2 7", "1 x 3"),
        ("matrix coordinate real general\n0 4 0", "nothing to multiply"),
        (f"matrix coordinate pattern general\n{10**9} {10**9} 1\n1 1", "fitting are skipped"),
        (f"matrix coordinate pattern general\n{10**5} {10**5} 1\n1 1", "skipped: it would need 120.0 GB"),
    ],
)
def test_other_shapes(run, body, phrase):
    assert phrase in run(body)


def test_a_long_product_is_cut_openly(run, monkeypatch):
    monkeypatch.setattr(_demo, "_MAX_SPARSE_WORK", 3)
    assert "A[:1] @ A.T" in run(WIDE)


def test_a_wrong_result_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(_demo, "_sides", lambda left, right: [_demo._Side("wrong", lambda A: 2 * A, threaded=False)])
    assert _demo.main([]) == 1
    assert "from wrong differs" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "cause"), [("missing.off", "No such file"), ("a.pdf", ".off or .mtx")])
def test_bad_names(tmp_path, capsys, name, cause):
    assert _demo.main([str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err


def test_bad_input_is_one_line_and_a_failure(tmp_path):
    path = tmp_path / "a.off"
    path.write_text("OFF\n3 1 0\n")
    result = subprocess.run([sys.executable, "-m", "sparsum._demo", path], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: {path}, line 2: the file ends after 0 of the 3 vertices in its header\n"
