"""What is compiled when, what is kept on disk, and that neither changes a bit."""

import os
import sys

import pytest
import torch
from oracle import finish, start_python

from sparsum._kernels import cache_folder
from sparsum._kernels.cpu.runtime import cache, variants

pytestmark = pytest.mark.host

JOB = """
import hashlib
def job():
    torch.manual_seed(0)
    A = ss.coo_tensor(torch.randint(60, (2, 9000)), torch.randn(9000), (90, 90)).tocsr().requires_grad_()
    B = (A + A.T).tril()[torch.randperm(90)][:, torch.randint(90, (90,))]
    x = torch.randn(90, 4, requires_grad=True)
    y = (B @ x).square().sum() + B.diagonal().sum() + B.topk(3).values.sum() + B.to_dense().sum()
    results = y, *torch.autograd.grad(y, (A, x))
    return hashlib.sha256(b"".join(r.to_dense().detach().numpy().tobytes() for r in results)).hexdigest()
"""


def test_structural_kernels_wait_until_they_pay_and_give_the_same_bits(tmp_path):
    code = """
from pathlib import Path
from sparsum._kernels.cpu.runtime import cache, variants
def compiled():
    return {path.name.rpartition("_")[0] for path in cache.folders()[0].glob("*.o")}
variants.PATIENCE_SECONDS = 1e9
cold = job()
assert compiled() <= {"spmm", "sddmm", "serve", "scatter_sum", "add_tables", "add_carries"}, compiled()
variants.PATIENCE_SECONDS = 0
assert job() == cold
assert {"transpose", "copy_runs", "assemble_few"} <= compiled(), compiled()
"""
    finish(start_python(JOB + code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}))


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "file" / ("0" * 16), tmp_path / ("1" * 16)])
    (tmp_path / "file").touch()
    return tmp_path


def test_old_versions_do_not_pile_up(folders):
    for age, name in enumerate(["a" * 16, "b" * 16, "c" * 16, "d" * 16, "mine"]):
        (folders / name).mkdir()
        os.utime(folders / name, (age, age))
    cache.write("kernel", b"code")
    assert cache.read("kernel") == b"code"
    assert {path.name for path in folders.iterdir()} == {"1" * 16, "c" * 16, "d" * 16, "mine", "file"}


def test_compiling_ahead_needs_a_folder(folders):
    (folders / ("1" * 16)).touch()
    cache.write("kernel", b"code")
    assert cache.read("kernel") is None
    with pytest.raises(OSError, match="set NUMBA_CACHE_DIR"):
        cache_folder()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_is_explained_once(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(variants, "compile_variant", lambda *_: b"")
    monkeypatch.setattr(variants, "_may_notify", True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for waited, notices in [(0.0, 0), (variants.NOTICE_SECONDS, is_terminal), (9.0, 0)]:
        monkeypatch.setattr(variants, "_seconds_compiling", waited)
        variants._compile(torch.add, (), "")
        assert capsys.readouterr().err.count("sparsum compile") == notices


def test_the_command_leaves_nothing_to_compile():
    finish(start_python("from _sparsum_command.main import main\nassert main(['compile', '--dtypes', 'float32']) == 0"))
    code = """
from sparsum._kernels.cpu.runtime import variants
variants.PATIENCE_SECONDS, variants.compile_variant = 0, None
job()
"""
    finish(start_python(JOB + code))
