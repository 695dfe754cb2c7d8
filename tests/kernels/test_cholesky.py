"""The sparse Cholesky's kernels against dense torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparsum._kernels.host.cholesky import (
    NotDefiniteError,
    analyse,
    factor,
    inverse,
    large_panels,
    numeric,
    supernodes,
    symbolic,
)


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
    torch.testing.assert_close(factors.selected_inverse(), torch.linalg.inv(a)[a != 0])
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


@pytest.fixture
def in_miniature(monkeypatch):
    """Limits under which small matrices have many jobs and launches, and panels for BLAS."""
    for module, limits in {
        supernodes: {"PANEL_WIDTH": 8, "LARGE_SUPERNODE": 30, "LARGE_PANEL_WIDTH": 20, "BRANCH_COLUMNS": 10},
        symbolic: {"PANEL_WIDTH": 8, "JOB_FLOPS": (1, 1 << 16), "JOB_ENTRIES": (1, 200)},
        large_panels: {"BLAS_PRODUCT": 2000},
        numeric: {"LAUNCH_FLOPS": 1 << 18},
        inverse: {"LAUNCH_FLOPS": 1 << 18},
    }.items():
        for name, limit in limits.items():
            monkeypatch.setattr(module, name, limit)


@pytest.mark.parametrize("name", ["forest", "scattered", "cube", "dense"])
def test_large_panels_and_many_launches(name, in_miniature):
    analysis, _ = check(a := definite(name))
    assert bool(analysis.large_jobs) == (name != "forest")
    heard = []
    factor(analysis, a[a != 0], heard.append)
    assert len(heard) > 2
    assert heard == sorted(set(heard))
    assert heard[-1] == 1


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("pivot", [-1, 1e-300, torch.nan, torch.inf])
def test_a_failed_pivot_names_its_row(pivot, dtype, is_large, request):
    if is_large:
        request.getfixturevalue("in_miniature")
    a = definite("cube", dtype)
    row = int(analysed(a)[0].graph.order[-40])
    a[row, row] = pivot
    with pytest.raises(NotDefiniteError, match=f"row {row} ") as caught:
        factor(*analysed(a))
    assert caught.value.row == row


def test_a_mesh_too_large_to_densify_gives_the_same_bits_on_any_threads():
    side = 150
    numbers = torch.arange(n := side * side).view(side, side)
    links = torch.cat([torch.stack([x[1:].flatten(), x[:-1].flatten()]) for x in (numbers, numbers.T)], 1)
    keys = torch.cat([links[0] * n + links[1], links[1] * n + links[0], numbers.flatten() * (n + 1)]).sort().values
    rows, idx = keys // n, keys % n
    values = torch.where(rows == idx, 4.0, -1.0).double()
    analysis = analyse(torch.searchsorted(rows, torch.arange(n + 1)).int(), idx.int())
    b = torch.randn(n, 5, dtype=torch.float64, generator=seeded())

    def results(_=None):
        factors = factor(analysis, values)
        return factors.solve(b), factors.solve(b[:, :1]), factors.selected_inverse(), factors.diagonal()

    x, _, selected, diagonal = first = results()
    torch.testing.assert_close(torch.zeros_like(b).index_add(0, rows, values[:, None] * x[idx]), b)
    torch.testing.assert_close(rows.bincount(values * selected), torch.ones_like(diagonal))
    line = 2 - 2 * torch.cos(torch.arange(1, side + 1).double() * torch.pi / (side + 1))
    torch.testing.assert_close(2 * diagonal.log().sum(), (line[:, None] + line).log().sum())
    stored = factor(analysis, values).nbytes
    assert 8 * analysis.factor_entries <= stored < analysis.peak_bytes(torch.float64) < 1.5 * stored

    threads = torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            with ThreadPoolExecutor(2) as pool:
                for other in pool.map(results, range(2)):
                    assert all(map(torch.equal, first, other))
    finally:
        torch.set_num_threads(threads)


def test_operands_that_kernels_cannot_read_are_refused():
    analysis, values = analysed(definite("arrow"))
    for wrong in (values[1:], values.half(), values.to("meta")):
        with pytest.raises(ValueError, match="expected"):
            factor(analysis, wrong)
    for wrong in (torch.ones(90, 1), torch.ones(89, 1).double(), torch.ones(90).double()):
        with pytest.raises(ValueError, match=r"expected \[90, k\]"):
            factor(analysis, values).solve(wrong)
    with pytest.raises(ValueError, match="symmetric pattern"):
        analysed(definite("path").triu(), shuffle=False)
