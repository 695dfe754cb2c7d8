"""The sparse Cholesky's kernels against dense torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparsum._kernels.host.cholesky import NotDefiniteError, analyse, factor, numeric, supernodes, symbolic


def seeded():
    return torch.Generator().manual_seed(0)


def grid(*sizes):
    points = torch.cartesian_prod(*map(torch.arange, sizes)).float()
    return torch.cdist(points, points, p=1) == 1


def scattered(n, density):
    return torch.rand(n, n, generator=seeded()) < density


def arrow(n):
    return (torch.arange(n) >= n - 2).expand(n, n)


PATTERNS = {
    "empty": lambda: scattered(0, 0),
    "one": lambda: scattered(1, 0),
    "diagonal": lambda: scattered(700, 0),
    "path": lambda: grid(600, 1),
    "arrow": lambda: arrow(90),
    "forest": lambda: scattered(900, 0.0006),
    "scattered": lambda: scattered(500, 0.006),
    "square": lambda: grid(27, 25),
    "cube": lambda: grid(9, 8, 7),
    "dense": lambda: scattered(301, 1),
}


def definite(name, dtype=torch.float64):
    mask = PATTERNS[name]()
    a = (torch.randn(mask.shape, dtype=dtype, generator=seeded()) * (mask | mask.T)).tril(-1)
    a = a + a.mH
    return a + torch.diag(a.abs().sum(1) + 1)


def analysed(a, shuffle=True):
    mask = a != 0
    ptr = torch.cat([torch.zeros(1, dtype=torch.int64), mask.sum(1).cumsum(0)])
    order = torch.randperm(len(a), generator=seeded()) if shuffle else torch.arange(len(a))
    return analyse(ptr, mask.nonzero()[:, 1], order), a[mask]


def check(a, shuffle=True):
    analysis, values = analysed(a, shuffle)
    factors, order = factor(analysis, values), analysis.graph.order.long()
    rank, lower = order.argsort(), torch.linalg.cholesky(a[order][:, order])
    torch.testing.assert_close(factors.diagonal(), lower.diagonal().real[rank])
    for k in (0, 1, 3, 49, 61):
        b = torch.randn(k, len(a), dtype=a.dtype, generator=seeded()).T
        forward = torch.linalg.solve_triangular(lower, b[order], upper=False)
        backward = torch.linalg.solve_triangular(lower.mH, b[order], upper=True)
        torch.testing.assert_close(factors.solve(b), torch.cholesky_solve(b[order], lower)[rank])
        torch.testing.assert_close(factors.correlate(b), backward[rank])
        torch.testing.assert_close(factors.correlate_adjoint(b), forward[rank])
    return analysis, lower


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", PATTERNS)
def test_factors_equal_dense_ones(name, shuffle):
    analysis, lower = check(definite(name), shuffle)
    counts = (lower != 0).sum(0)
    assert (analysis.factor_entries, analysis.flops) == (counts.sum(), counts.square().sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128])
@pytest.mark.parametrize("name", ["empty", "arrow", "cube"])
def test_other_dtypes(name, dtype):
    check(definite(name, dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("pivot", [-1, 1e-300, torch.nan, torch.inf])
def test_a_failed_pivot_names_its_row(pivot, dtype):
    a = definite("cube", dtype)
    row = int(analysed(a)[0].graph.order[-40])
    a[row, row] = pivot
    with pytest.raises(NotDefiniteError, match=f"row {row} ") as caught:
        factor(*analysed(a))
    assert caught.value.row == row
