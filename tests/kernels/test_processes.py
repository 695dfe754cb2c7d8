"""The CPU kernels under threads, forks, shared and damaged caches, and other CPUs."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import dense, finish, sparse, start_python

from sparsum._kernels.cpu import CpuBackend

PRODUCTS = """
D = torch.rand(300, 300) * (torch.rand(300, 300) < 0.3)
A = ss.asarray(D)
def check(width):
    X = torch.rand(300, width)
    torch.testing.assert_close(A @ X, D @ X)
"""


def test_python_threads_get_the_same_bits(format):
    A, X = sparse(400, 400, format=format), dense(400, 5)

    def work(_):
        return torch.cat([(A @ X).flatten(), (A.T @ X).flatten(), (A @ A + A).values()])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(12)))
    assert all(torch.equal(result, work(0)) for result in results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_and_workers():
    code = """
import os, threading
X = torch.rand(300, 16)
expected = A @ X
compiling = threading.Thread(target=check, args=[2])
compiling.start()
if (child := os.fork()) == 0:
    A @ X[:, :4]
    os._exit(0 if (A @ X).tolist() == expected.tolist() else 1)
assert os.waitpid(child, 0)[1] == 0
compiling.join()
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=lambda _: A @ X)
print(sum(torch.allclose(batch, expected) for batch in loader))
"""
    assert finish(start_python(PRODUCTS + code)).split()[-1] == "4"


def test_processes_share_a_cold_cache_and_survive_a_damaged_one(tmp_path):
    def start(widths):
        code = PRODUCTS + f"for width in {widths}: check(width)"
        return start_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})

    for process in [start(widths) for widths in ([1, 2, 8], [8, 1, 2], [2, 8, 1])]:
        finish(process)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.o")}
    finish(start([1, 2, 8]))
    assert written
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.o")}
    for path in written:
        path.write_bytes(path.read_bytes()[:100])
    finish(start([8]))


def test_a_generic_cpu():
    code = """
for width in (1, 19, 70):
    check(width)
L, X = torch.rand(300, 70), torch.rand(300, 70)
(gradient,) = torch.autograd.grad(A.requires_grad_() @ X, A, L)
torch.testing.assert_close(gradient.to_dense(), (L @ X.T) * (D != 0))
S = ss.asarray(D * (D < 0.05))
torch.testing.assert_close((S @ S + S).to_dense(), S.to_dense() @ S.to_dense() + S.to_dense())
"""
    finish(start_python(PRODUCTS + code, env=os.environ | {"NUMBA_CPU_NAME": "generic"}))


def test_import_is_light_and_a_bad_back_end_is_named():
    code = """
import sys
assert not {"numba", "scipy", "torch._dynamo"} & set(sys.modules)
try:
    ss.asarray(torch.eye(2)) @ torch.ones(2)
except ValueError as error:
    print(error)
"""
    assert "SPARSUM_BACKEND is 'fast'" in finish(start_python(code, env=os.environ | {"SPARSUM_BACKEND": "fast"}))


@pytest.mark.skipif(sys.platform != "linux", reason="needs untouched pages to cost nothing")
def test_offsets_past_32_bits():
    """A dense operand of more than 2**31 elements, in pages that are never touched."""
    rows, width = 2**27 + 2, 16
    pages = mmap.mmap(-1, rows * width * 4, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
    X = torch.frombuffer(pages, dtype=torch.float32).view(rows, width)
    X[-1] = 3
    ptr, idx = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([rows - 1], dtype=torch.int32)
    cpu = CpuBackend()
    assert cpu.spmm(ptr, idx, torch.tensor([2.0]), None, X).tolist() == [[6] * width]
    assert cpu.sddmm(ptr, idx, torch.ones(1, width), X).tolist() == [3 * width]
