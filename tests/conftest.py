import pytest
import torch
from hypothesis import settings

from sparsum import _kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "cpu"])
def backend(request, monkeypatch):
    monkeypatch.setattr(_kernels, "forced", request.param)


@pytest.fixture(params=["coo", "csr", "csc"])
def format(request):
    return request.param
