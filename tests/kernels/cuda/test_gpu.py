"""What can be known of the GPU code with no GPU. Triton and the stand-in device need processes of their own."""

import gc
import importlib.util
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from oracle import dense, finish, sparse, start_python

from _sparsum_command.main import main
from sparsum import _kernels
from sparsum._kernels import streams
from sparsum._kernels.streams import arrays_in
from sparsum._ops.hooks.dataloader import record_stream
from sparsum._pattern import derived

FOLDER = Path(__file__).parent
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def run(*arguments, **environment):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": os.environ | environment}
    return finish(subprocess.Popen([sys.executable, *arguments], **options))


@needs_triton
def test_kernels_in_the_interpreter():
    cases = FOLDER / "kernel_cases.py", FOLDER / "benchmark_cases.py"
    output = run("-m", "pytest", "-q", *cases, SPARSUM_BACKEND="cuda", TRITON_INTERPRET="1")
    assert "skipped" not in output


def test_the_library_on_a_stand_in_device():
    assert "skipped" not in run("-m", "pytest", "-q", FOLDER / "device_cases.py", "--device", "standin")


@pytest.mark.gpu
@pytest.mark.parametrize("cases", ["kernel_cases.py", "device_cases.py"])
def test_the_same_on_a_gpu(cases):
    assert "skipped" not in run("-m", "pytest", "-q", FOLDER / cases, "--device", "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_bench_says_that_there_is_no_gpu(capsys):
    assert main(["bench", "absent.mtx", "--device", "cuda"]) == 1
    assert "no CUDA device" in capsys.readouterr().err


@needs_triton
def test_kernels_compile_for_gpu():
    assert "kernels compiled" in run(FOLDER / "compile_kernels.py", TRITON_INTERPRET="0")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("sys.modules['triton'] = None", "import of triton halted"),
        pytest.param(
            "os.environ.update(CC='no-cc', TRITON_INTERPRET='0')", "C compiler named no-cc", marks=needs_triton
        ),
    ],
)
def test_missing_tools_give_one_warning_and_the_portable_kernels(setting, cause):
    code = f"""
        import os, sys, warnings
        warnings.simplefilter("always")
        {setting}
        for _ in range(2):
            assert (ss.eye(2) @ torch.tensor([3.0, 4.0])).tolist() == [3, 4]
    """
    output = finish(start_python(code, env=os.environ | {"SPARSUM_BACKEND": "cuda", "TRITON_INTERPRET": "1"}))
    assert output.count("GPU kernels cannot run") == 1
    assert cause in output


def test_amd_gpus_take_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert _kernels._triton.__wrapped__() is _kernels.PORTABLE


@pytest.fixture
def recorded(monkeypatch):
    """The arrays, by address, that have been recorded on each stream. Every tensor claims to be on a GPU."""
    calls = {}

    def record(array, stream):
        calls.setdefault(stream, set()).add(array.data_ptr())

    monkeypatch.setattr(_kernels, "forced", "portable")
    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "current")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return calls


@pytest.mark.host
def test_streams_are_told_of_every_array(format, recorded):
    A = sparse(4, 5, format=format)
    transposed = A._pattern.compressed(int(format != "csc"))
    for _ in range(2):
        A @ dense(5), A.T @ dense(4), dense(4) @ A
    cached = {array.data_ptr() for array in arrays_in(list(A._pattern.store.cache.values()))}
    record_stream(A, "side")
    assert recorded["current"] >= {transposed.ptr.data_ptr(), transposed.idx.data_ptr()}
    assert recorded["side"] == cached | {array.data_ptr() for array in (A.values(), *A._pattern.arrays)}


@pytest.mark.host
def test_what_a_graph_captured_lives_as_long_as_the_pattern(recorded, monkeypatch):
    A, B = sparse(4, 5, format="csr"), sparse(4, 5, format="csr")
    for capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        read = [*A._pattern.compressed(1), *torch.maximum(A, B)._pattern.arrays]
    read = [weakref.ref(array) for array in read]
    A._pattern.store.cache.clear()
    derived._results.clear()
    gc.collect()
    assert all(array() is not None for array in read)
    del A
    gc.collect()
    assert all(array() is None for array in read)


@pytest.mark.parametrize(
    ("bound_on", "called_on", "is_capturing", "fits"),
    [(0, 0, False, True), (7, 7, False, True), (0, 7, False, False), (7, 0, False, False), (7, 7, True, False)],
)
def test_a_bound_kernel_serves_its_own_stream_and_no_capture(bound_on, called_on, is_capturing, fits, monkeypatch):
    current = [bound_on]
    monkeypatch.setattr(streams, "stream_handle", lambda device: current[0])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    guard = streams.on_this_stream(lambda is_alike: is_alike, torch.device("cuda", 1))
    current[0] = called_on
    assert (guard(True), guard(False)) == (fits, False)
