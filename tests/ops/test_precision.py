"""Half floats are rounded once, at the end, and long float32 sums do not drift."""

import pytest
import torch
from oracle import densified
from torch.testing import assert_close

import sparsum as ss

# Every partial result overflows float16, and the final one does not.
SCALED = {
    "mean": lambda A, X: torch.sparse.mm(A, X, "mean") if isinstance(A, ss.SparseTensor) else A @ X / 700,
    "add": lambda A, X: torch.add(A[:, :3] * -200, A[:, :3] * 200, alpha=1.5),
    "sub": lambda A, X: torch.sub(A[:, :3] * 200, A[:, :3] * 200, alpha=1.5),
    "addmm": lambda A, X: torch.addmm(X[:2], A, X, alpha=1e-4),
    "addmm of two sparse": lambda A, X: torch.addmm(A[:, :2], A, A.T, alpha=1e-4),
    "beta": lambda A, X: torch.addmm(X[:2], A, X, beta=-2.1e5, alpha=1.0001),
    "addmv": lambda A, X: torch.addmv(X[:2, 0], A, X[:, 0], alpha=1e-4),
    "addr": lambda A, X: torch.addr(X[:, :1], A[0], X[0], alpha=1e-2),
    "baddbmm": lambda A, X: torch.baddbmm(X[None, :2], A[None], X[None], alpha=1e-4),
    "addbmm": lambda A, X: torch.addbmm(X[:2], A[None], X[None], alpha=1e-4),
    "addcmul": lambda A, X: torch.addcmul(A, A, X.T, value=1e-2),
    "addcdiv": lambda A, X: torch.addcdiv(A, A, X.T / 2**17, value=1e-2),
    "nanmean": lambda A, X: A.nanmean(1),
    "sampled_addmm": lambda A, X: (
        torch.sparse.sampled_addmm(A[:, :2], X.T, X, alpha=1e-4)
        if isinstance(A, ss.SparseTensor)
        else torch.addmm(A[:, :2], X.T, X, alpha=1e-4)
    ),
}


@pytest.mark.parametrize("name", SCALED)
def test_half_floats_are_scaled_before_they_are_rounded(name, format, backend):
    D, X = torch.full((2, 700), 300.0, dtype=torch.float64), torch.full((700, 2), 300.0, dtype=torch.float64)
    if name == "mean":
        X /= 3
    expected = SCALED[name](D, X).half()
    assert expected.isfinite().all()
    found = SCALED[name](ss.asarray(D.half(), format=format), X.half())
    assert_close(densified(found), expected, rtol=2e-3, atol=4)


def test_the_mean_of_more_neighbours_than_float16_can_count(backend):
    A, X = ss.asarray(torch.ones(2, 70_000).half()), torch.full((70_000, 1), 0.5).half().requires_grad_()
    mean = torch.sparse.mm(A, X, "mean")
    mean.backward(torch.full_like(mean, 7000))
    assert mean.tolist() == [[0.5], [0.5]]
    assert_close(X.grad, torch.full_like(X, 0.2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_long_row_of_a_sparse_product_does_not_drift(dtype, format, backend):
    D = torch.full((2, 200_000), 0.1, dtype=dtype)
    D[1, 3:] = 0
    A = ss.asarray(D, format=format)
    B = A.T.clone()
    first, again = A @ B, A @ B
    assert_close(first.to_dense(), torch.tensor([[2000, 0.03], [0.03, 0.03]], dtype=dtype), rtol=1e-6, atol=0)
    assert torch.equal(first.values(), again.values())
