import os

# Tests run side by side, and start ranks. A thread that spins while it waits takes the core from the one it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import standin
import torch
from hypothesis import settings

from sparsum import _kernels
from sparsum._kernels.cpu.runtime.variants import compiling_everything

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Their subject lies on the host: files, pictures, the CPU's own kernels.
HOST_FILES = {"cli", "edge_lists", "io", "io_fuzz", "kernels", "mesh_files", "npz", "plot", "save"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests make their tensors: cpu, cuda or standin")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "host: keeps its tensors on the CPU, whatever --device says")
    if config.option.device == standin.NAME:
        standin.install()


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu") or item.config.option.device.startswith("cuda")
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def device(request):
    """The device on which this test's new tensors lie."""
    name = request.config.option.device
    if (
        name == "cpu"
        or request.node.get_closest_marker("host")
        or request.path.stem.removeprefix("test_") in HOST_FILES
    ):
        yield torch.device("cpu")
        return
    torch.set_default_device(name)
    yield torch.get_default_device()
    torch.set_default_device(None)


@pytest.fixture(autouse=True, scope="session")
def cpu_kernels(request):
    """Small operands would take the portable route, and whether they did would depend on the cache and the clock."""
    with pytest.MonkeyPatch.context() as patch, compiling_everything():
        if request.config.option.device == "cpu":
            patch.setattr(_kernels, "forced", _kernels.forced or "cpu")
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "cpu"])
def backend(request, monkeypatch, device):
    """The portable kernels, and the device's own."""
    is_own = request.param != "portable" and device.type != "cpu"
    monkeypatch.setattr(_kernels, "forced", None if is_own else request.param)


@pytest.fixture(params=["coo", "csr", "csc"])
def format(request):
    return request.param
