"""What can be known of the GPU code with no card. Triton and the stand-in device need processes of their own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import finish, start_python

from _sparsum_command.main import main

FOLDER = Path(__file__).parent / "gpu"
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


@pytest.mark.card
@pytest.mark.parametrize("cases", ["kernel_cases.py", "device_cases.py"])
def test_the_same_on_a_card(cases):
    assert "skipped" not in run("-m", "pytest", "-q", FOLDER / cases, "--device", "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_bench_says_that_there_is_no_card(capsys):
    assert main(["bench", "absent.mtx", "--device", "cuda"]) == 1
    assert "no CUDA device" in capsys.readouterr().err


@needs_triton
def test_kernels_compile_for_cards():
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
