"""The CPU kernel for the largest and least of each run, against the portable one."""

import pytest
import torch
from test_kernels import SHAPES, agreed


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", SHAPES)
def test_extremes_of_runs(monkeypatch, shape, dtype, reduce):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    ptr = torch.tensor([0, *SHAPES[shape][0]]).cumsum(0).int()
    values = (torch.randn(int(ptr[-1])) * 20).to(dtype)
    agreed("segment_reduce", values, ptr, reduce)
    if dtype.is_floating_point:
        values[::53], values[1::47], values[2::41] = torch.nan, torch.inf, -torch.inf
        agreed("segment_reduce", values, ptr, reduce)
