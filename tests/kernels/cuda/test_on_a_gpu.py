"""What only a GPU can show: streams, graphs, waiting for the host, and inputs that fill it."""

import copy
import io

import pytest
import torch
from oracle import sparse
from torch.testing import assert_close

import sparsum as ss
from _sparsum_command.main import main
from sparsum import _kernels
from sparsum._kernels import forcing

pytestmark = [pytest.mark.gpu, pytest.mark.host]
SIZE = 20_000


@pytest.fixture(params=["lane", "warp", "even"])
def strategy(request):
    assert type(_kernels.backend_for(torch.empty(0, device="cuda"))).__name__ == "CudaBackend"
    with forcing(request.param):
        yield


def skewed(format="csr"):
    coords = (torch.rand(2, 20 * SIZE) ** 4 * (SIZE - 1)).long()
    return ss.asarray(ss.coo_tensor(coords, torch.randn(20 * SIZE, dtype=torch.float64), (SIZE, SIZE)), format=format)


def step(A, X):
    A, X = A.detach().requires_grad_(), X.detach().requires_grad_()
    result = A @ X
    of_A, of_X = torch.autograd.grad(result.square().sum(), (A, X))
    return result.detach(), of_A.values(), of_X


def features(*width, device="cuda"):
    return torch.randn(SIZE, *width, dtype=torch.float64, device=device)


@pytest.mark.parametrize("width", [(), (7,), (64,)])
def test_a_step_equals_the_hosts_and_repeats_its_bits(strategy, width):
    A, X = skewed(), features(*width)
    found = step(A.cuda(), X)
    assert_close(found, step(A, X.cpu()), check_device=False)
    assert_close(found, step(A.cuda(), X), rtol=0, atol=0)


def test_a_warm_step_never_waits_for_the_gpu(strategy, format):
    A, X = skewed(format).cuda(), features(16)
    expected = step(A, X)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(A, X)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected)


def test_a_graph_captures_a_warm_step(strategy):
    A, X, graph, side = skewed().cuda(), features(16), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(A, X)
    with torch.cuda.graph(graph, stream=side):
        captured = step(A, X)
    A._pattern.store.cache.clear()
    torch.cuda.empty_cache()
    X.normal_()
    A.values().normal_()
    graph.replay()
    assert_close(captured, step(A, X))


def test_kernels_run_on_the_current_stream(strategy):
    A, X, side = skewed().cuda(), features(16), torch.cuda.Stream()
    expected = A @ (2 * X)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would read X before it is doubled.
        found = A @ X.mul_(2)
    A.record_stream(side)
    del A
    side.synchronize()
    assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second CUDA device")
def test_kernels_run_on_their_operands_gpu():
    A, X = skewed(), features(16, device="cuda:1")
    assert_close((A.to("cuda:1") @ X).cpu(), A @ X.cpu())
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        A.cuda() @ X


def test_pinned_moves_copies_and_checkpoints(format):
    A, file = sparse(40, 50, format=format), io.BytesIO()
    pinned = A.pin_memory()
    assert all(array.is_pinned() for array in (pinned.values(), *pinned._pattern.arrays))
    moved = pinned.cuda(non_blocking=True)
    torch.save(moved, file)
    file.seek(0)
    for B in (moved, copy.deepcopy(moved), torch.load(file)):
        assert B.indices().is_cuda
        assert_close(B.cpu(), A)


def test_bench(tmp_path, capsys):
    ss.io.save(tmp_path / "A.npz", sparse(300, 300, format="csr"))
    assert main(["bench", str(tmp_path / "A.npz"), "--device", "cuda"]) == 0
    assert "sparsum, even" in capsys.readouterr().out
