"""The command line and the demo's scripts. Times are not checked."""

import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from places import PUBLIC_DATA, ROOT

import sparsum as ss
from _sparsum_command.main import main
from sparsum._cli import bench, files, peers, timing

MONITOR = PUBLIC_DATA / "meshes" / "monitor_0001.off"
BANNER = "%%MatrixMarket "
REAL = BANNER + "matrix coordinate real general\n"
FILES = {
    "wide.mtx": REAL + "2 3 3\n1 1 2\n1 3 nan\n2 1 -1e300",
    "complex.mtx": BANNER + "matrix coordinate complex hermitian\n2 2 1\n2 1 1 2",
    "vector.mtx": BANNER + "vector coordinate integer general\n3 1\n2 7",
    "empty.mtx": REAL + "0 4 0",
    "large.mtx": REAL + f"{10**5} {10**5} 1\n1 1 1",
    "huge.mtx": REAL + f"{10**9} {10**9} 1\n1 1 1",
    "cube.tns": "1 1 1 2\n1 3 900000 3\n2 1 1 4\n",
    "edges.csv": "0,1\n1,2\n",
    "square.off": "OFF\n4 1 0\n0 0 0\n1 0 0\n1 1 1\n0 1 0\n4 0 1 2 3\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def run(capsys):
    def output(*argv):
        status = main(argv)
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail) if "--json" in argv else out

    return output


@pytest.fixture
def fail(capsys):
    def message(*argv, status=1):
        assert main(argv) == status
        out, err = capsys.readouterr()
        assert (out, err[:16], err[-1]) == ("", "sparsum: error: ", "\n")
        assert err[:-1].isprintable()
        return err

    return message


@pytest.fixture
def example(capsys, monkeypatch):
    def output(name, *argv):
        monkeypatch.setattr(sys, "argv", [name, *argv])
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return output


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def python(*argv, **options):
    path = os.pathsep.join([str(ROOT / "src"), os.getcwd()])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([sys.executable, *argv], env=os.environ | {"PYTHONPATH": path}, text=True, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wide.mtx", {"density": 0.5, "row_lengths": {"min": 1, "mean": 1.5, "max": 2, "empty": 0}, "mesh": None}),
        ("complex.mtx", {"dtype": "complex128", "entries": 2, "symmetry": "hermitian"}),
        ("vector.mtx", {"shape": [3], "dtype": "int64", "symmetry": None, "bytes": {"dense": 24, "coo": 12}}),
        ("empty.mtx", {"shape": [0, 4], "density": 0, "row_lengths": None}),
        ("huge.mtx", {"symmetry": "symmetric", "row_lengths": {"min": 0, "mean": 1e-9, "max": 1, "empty": 10**9 - 1}}),
        ("cube.tns", {"shape": [2, 3, 900000], "row_lengths": {"min": 1, "mean": 1.5, "max": 2, "empty": 0}}),
        ("edges.csv", {"shape": [3, 3], "symmetry": "general"}),
        ("square.off", {"mesh": {"vertices": 4, "edges": 4}, "symmetry": "symmetric"}),
    ],
)
def test_info(run, name, expected):
    report = run("info", name, "--json")
    assert {key: report[key] for key in expected} == expected
    assert f"{report['bytes']['dense']:,}" in run("info", name)


def test_the_bytes_are_those_really_stored(run):
    A = ss.io.load("wide.mtx")
    forms = {"dense": A.to_dense(), "coo": A.tocoo(), "csr": A.tocsr(), "csc": A.tocsc()}
    assert run("info", "wide.mtx", "--json")["bytes"] == {name: form.nbytes for name, form in forms.items()}


@pytest.mark.parametrize(
    ("entries", "symmetry"),
    [
        ([], "symmetric"),
        (["1 2 nan", "2 1 nan"], "symmetric"),
        (["1 2 0", "1 1 5"], "symmetric"),
        (["1 2 3", "2 1 -3", "1 1 0"], "skew-symmetric"),
        (["1 2 3", "2 1 -3", "1 1 1"], "structurally symmetric"),
        (["1 2 3", "2 1 0"], "structurally symmetric"),
        (["1 2 1", "2 3 1", "3 1 1"], "general"),
    ],
)
def test_symmetry(run, entries, symmetry):
    Path("a.mtx").write_text(REAL + "\n".join([f"3 3 {len(entries)}", *entries]))
    assert run("info", "a.mtx", "--json")["symmetry"] == symmetry


@pytest.mark.skipif(not MONITOR.exists(), reason="needs ../shared/data")
def test_the_monitor(run):
    assert "798 nodes, 1,476 edges" in run("info", str(MONITOR))
    sizes = run("info", str(MONITOR), "--json")["bytes_int64"]
    assert sizes == {"dense": 5_094_432, "coo": 70_848, "csr": 53_624, "csc": 53_624}


def test_the_bytes_of_a_mesh(run):
    assert "4 nodes, 4 edges" in run("info", "square.off")
    sizes = run("info", "square.off", "--json")["bytes_int64"]
    assert sizes == {"dense": 8 * 16, "coo": 24 * 8, "csr": 16 * 8 + 8 * 5, "csc": 16 * 8 + 8 * 5}


@pytest.mark.parametrize("name", FILES)
def test_convert(run, name):
    run("convert", name, "out.npz")
    saved, source = ss.io.load("out.npz").tocoo(), files.as_tensor(files.load(Path(name), {})).tocoo()
    assert saved.shape == source.shape
    parts = [(A.indices(), A.values()) for A in (saved, source)]
    torch.testing.assert_close(*parts, rtol=0, atol=0, equal_nan=True)


def test_convert_between_meshes_and_never_over_the_input(run, fail):
    run("convert", "square.off", "out.ply")
    assert ss.mesh.load("out.ply").vertices.equal(ss.mesh.load("square.off").vertices)
    Path("link.off").symlink_to("square.off")
    assert "is the input" in fail("convert", "square.off", "link.off")
    assert "cannot tell the format" in fail("convert", "wide.mtx", "out.off")


def test_a_refusal_gives_flags_that_work(run, fail):
    Path("trips.csv").write_text("from,to,cost,length\n0,1,3,4\n")
    assert "--ids from,to --value length, or --ids from,to --no-value" in fail("info", "trips.csv")
    run("convert", "trips.csv", "out.npz", "--ids", "from,1", "--value", "length", "--symmetric", "--rows", "1:")
    assert ss.io.load("out.npz").to_dense().tolist() == [[4, 0]]


@pytest.mark.parametrize("name", FILES)
def test_plot(run, name):
    run("plot", name, "-o", "out.PNG")
    assert Path("out.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("square.off", (), "mesh"),
        ("square.off", ("--kind", "spy"), "spy"),
        ("square.off", ("--kind", "graph"), "graph"),
        ("wide.mtx", (), "spy"),
    ],
)
def test_the_kind_of_picture(run, monkeypatch, name, options, kind):
    drawn, draw = [], getattr(ss.plot, kind)
    monkeypatch.setattr(ss.plot, kind, lambda *args, **kwargs: drawn.append(draw(*args, **kwargs)))
    run("plot", name, "-o", "out.svg", *options)
    assert [ax.get_title() for ax in drawn] == [name]


def test_an_interrupted_picture_leaves_the_old_one(fail, monkeypatch):
    Path("out.png").write_text("old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", raising(KeyboardInterrupt()))
    assert "interrupted" in fail("plot", "wide.mtx", "-o", "out.png", status=130)
    assert Path("out.png").read_text() == "old"
    assert set(os.listdir()) == {*FILES, "out.png"}


def test_names_stay_plain_text(run, fail):
    name = "$\\bad{$ <b>\x1b[31m\n.mtx"
    assert r"<b>\x1b[31m\n.mtx: No such file" in fail("info", name)
    Path(name).write_text(FILES["wide.mtx"])
    for command in ("info", "bench"):
        assert run(command, name).startswith(r"$\bad{$ <b>\x1b[31m\n.mtx")
    assert run("info", name, "--json")["file"] == name
    run("plot", name, "-o", "out.png")


def test_bench_names_each_side(run):
    threads = torch.get_num_threads()
    products = run("bench", "square.off", "--json")["products"]
    assert [product["product"] for product in products] == ["A @ A", "A @ X (64 columns)"]
    for product in products:
        times = product["times"]
        assert {time["side"] for time in times} | set(product["skipped"]) == {side.name for side in peers.CPU.sides}
        assert {(time["dtype"], time["device"]) for time in times} == {("float32", "cpu")}
        assert {time["threads"] for time in times if time["side"] == "sparsum"} == {1, threads}
        assert [time["threads"] for time in times if time["side"] == "SciPy"] == [1]
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("wide.mtx", "A @ A.T"),
        ("complex.mtx", "complex64"),
        ("vector.mtx", "A is 1 x 3"),
        ("cube.tns", "A is 2 x 2, with 3 entries"),
        ("empty.mtx", "nothing to multiply"),
        ("large.mtx", "dense torch is skipped: it would need 120.0 GB"),
        ("huge.mtx", "Products are skipped"),
    ],
)
def test_bench_on_other_shapes(run, name, phrase):
    assert phrase in run("bench", name)


def test_a_long_product_is_cut_openly(run, monkeypatch):
    monkeypatch.setattr(bench, "_MAX_SPARSE_WORK", 3)
    assert "A[:1] @ A.T" in run("bench", "wide.mtx")


def test_a_wrong_result_is_an_error(fail, monkeypatch):
    monkeypatch.setattr(peers, "CPU", peers.CPU._replace(sides=[peers.Side("wrong", lambda A: 2 * ss.asarray(A))]))
    assert "from wrong differs" in fail("bench", "square.off", "--json")


def test_the_sides_take_turns_and_the_best_time_counts():
    calls, times = [], iter([5, 2, 3, 4])

    def clock(call):
        call()
        return next(times)

    sides = lambda: calls.append("plain"), timing.Prepared(calls.append, lambda: ["prepared"])
    assert timing.best_seconds(*sides, turns=2, repeat=False, clock=clock) == [3, 2]
    assert calls == ["plain", "prepared"] * 2


def test_plan_agrees_with_the_library(run):
    expected = ss.einsum_plan("ij,jk,kl,l,->i", ss.io.load("wide.mtx"), (3, 40), (40, 5), (5,), ())
    assert run("plan", "ij,jk,kl,l,->i", "wide.mtx", "3x40", "(40, 5)", "5", "()") == f"{expected}\n"


def test_a_plan_from_counts_is_saved_and_runs(run):
    assert "SDDMM" in run("plan", "ij,ik,jk->ij", "30x20:50", "30x4", "20,4", "-o", "plan.json")
    A, U, V = ss.random((30, 20), density=0.1), torch.randn(30, 4), torch.randn(20, 4)
    torch.testing.assert_close(ss.Plan.load("plan.json")(A, U, V).to_dense(), A.to_dense() * (U @ V.T))


@pytest.mark.parametrize("entries", [0, 10**12])
def test_a_plan_allocates_no_entries(run, entries):
    run("plan", "ij,j->i", f"{10**9}x{10**9}:{entries}", str(10**9), "-o", "plan.json")
    assert ss.Plan.load("plan.json").flops == 2 * entries


@pytest.mark.parametrize(
    ("argv", "status", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("show", 2, "invalid choice"),
        ("plot wide.mtx", 2, "sparsum plot --help"),
        ("info missing.off", 1, "missing.off: No such file"),
        ("info a.pdf", 1, ".off"),
        ("convert missing.mtx out.pdf", 1, "out.pdf: cannot tell the format"),
        ("convert wide.mtx nowhere/out.mtx", 1, "nowhere/out.mtx: No such file"),
        ("plot wide.mtx -o wide.mtx", 1, ".png"),
        ("plot wide.mtx -o out.png --kind mesh", 1, "holds no mesh"),
        ("plot huge.mtx -o out.png --kind graph", 1, "spy"),
        ("plan ij,jk 2x3 4x5", 1, "label 'j' has size 4"),
        ("plan ij 1,000x2", 2, "neither a file nor a shape"),
        ("plan ij 2x2:5", 2, "more entries than its 4 positions"),
        ("plan i,i,i 2 2 2 --optimize best", 1, "best"),
    ],
)
def test_errors(fail, argv, status, cause):
    assert cause in fail(*argv.split(), status=status)
    assert set(os.listdir()) == set(FILES)


@pytest.mark.parametrize(("error", "line"), [(MemoryError(), "out of memory"), (KeyError("a"), "KeyError: 'a'")])
def test_any_failure_is_one_line(fail, monkeypatch, error, line):
    monkeypatch.setattr(files, "load", raising(error))
    assert fail("info", "wide.mtx") == f"sparsum: error: {line}\n"


def test_the_demo(run, example):
    Path("torus.off").write_text(example("torus.py"))
    assert "2,048 nodes, 6,144 edges" in run("info", "torus.off")
    run("convert", "torus.off", "torus.npz")
    for name in ("torus.npz", "wide.mtx", "complex.mtx", "vector.mtx"):
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", example("fit.py", name))]
        assert losses[-1] < 1e-3 * losses[0]
    for name in ("empty.mtx", "huge.mtx", "cube.tns"):
        assert "skipped" in example("fit.py", name)


@pytest.mark.parametrize("argv", [["--help"], ["plot", "--help"], ["--version"]])
def test_help_does_not_import_torch(argv):
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["sparsum"]
    Path("sparsum").write_text("from {0} import {1}\nraise SystemExit({1}())".format(*entry.split(":")))
    Path("torch.py").write_text("raise SystemError('torch was imported')")
    result = python("sparsum", *argv)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(f"sparsum {ss.__version__}\n" if argv == ["--version"] else "usage: sparsum")


def test_the_import_gives_everything_and_touches_nothing():
    torch.save(ss.eye(3), "eye.pt")
    Path("sparsum").write_text(
        "import atexit, sys, torch\n"
        "hooks = []\n"
        "atexit.register, excepthook = lambda hook, *_: hooks.append(hook.__module__), sys.excepthook\n"
        "import sparsum\n"
        "assert set(sparsum.__all__) <= set(vars(sparsum)) and 'sparsum.distributed' not in sys.modules\n"
        "import sparsum.distributed\n"
        "assert sys.excepthook is excepthook and not [hook for hook in hooks if hook.startswith('sparsum')]\n"
        "print(torch.load('eye.pt').nnz)"
    )
    result = python("sparsum")
    assert (result.stdout, result.stderr) == ("3\n", "")


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe otherwise")
def test_a_closed_pipe_is_one_line():
    read, write = os.pipe()
    os.close(read)
    with open(write) as closed:
        result = python("-m", "sparsum", "plan", "ij,j", "wide.mtx", "3", stdout=closed)
    assert result.returncode == 1
    assert result.stderr == "sparsum: error: the output was closed before all of it was written\n"
