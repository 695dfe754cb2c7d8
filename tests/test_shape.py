"""Reshaping, repeating, joining and splitting, against dense torch."""

import pytest
import torch
from oracle import check, dense, sparse

UNARY = [
    lambda x: x.reshape(-1),
    lambda x: x.view(2, -1, 3),
    lambda x: x.unsqueeze(1).squeeze(),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.repeat(2, 1, 3),
    lambda x: x.tile(2),
    lambda x: torch.cat([x, x * 2, dense(4, 6) * 0], 0),
    lambda x: torch.cat([x, -x], 1),
    *(lambda x, d=d: torch.stack([x, x * 2], d) for d in range(3)),
    lambda x: torch.block_diag(x, x.T, x),
    lambda x: torch.kron(x, x + x),
]


@pytest.mark.parametrize("function", UNARY)
def test_equals_dense(function, format):
    check(function, sparse(4, 6, format=format), is_sparse=True)
