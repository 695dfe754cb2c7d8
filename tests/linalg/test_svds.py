import pytest
import scipy.sparse.linalg
import torch
from oracle import HUGE, check_stays_sparse, sparse
from systems import bar, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import svds
from sparsum.linalg._eigen import lanczos

DOUBLES = [torch.float64, torch.complex128]


def dense_of(A, center):
    return A.to_dense() - A.to_dense().mean(0) * center


def assert_triplets(A, k, center=False, accuracy=1e-11, **options):
    (U, s, Vh), C = svds(A, k, center=center, **options), dense_of(A, center)
    near = {"rtol": 0, "atol": accuracy * torch.linalg.matrix_norm(A.to_dense(), 2).item()}
    assert_close(s, torch.linalg.svdvals(C)[:k].flip(0), **near)
    assert_close(C @ Vh.mH, U * s, **near)
    assert_close(C.mH @ U, Vh.mH * s, **near)
    for vectors in (U, Vh.mH):
        assert_close(vectors.mH @ vectors, torch.eye(k, dtype=A.dtype))


def with_values(values, shape=(50, 40)):
    left, right = (torch.linalg.qr(torch.randn(n, len(values), dtype=torch.float64)).Q for n in shape)
    return ss.asarray(left * left.new_tensor(values) @ right.T)


@pytest.mark.parametrize("shape", [(70, 45), (45, 70), (5, 4), (4, 4)])
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("center", [False, True])
def test_the_largest_triplets_in_rising_order(shape, dtype, center):
    assert_triplets(sparse(*shape, dtype=dtype, density=0.3), 4, center)


def test_single_precision_and_the_same_bits_each_time(format):
    A = sparse(60, 40, dtype=torch.float32, format=format)
    assert_triplets(A, 6, accuracy=2e-6)
    assert all(map(torch.equal, svds(A), svds(A)))
    assert_close(svds(A)[1].cpu(), torch.tensor(scipy.sparse.linalg.svds(A.to_scipy())[1].copy(), device="cpu"))


@pytest.mark.parametrize(
    ("matrix", "k"),
    [
        (lambda: with_values([3, 3, 3, 3, 2, 2, *torch.rand(30).tolist()]), 6),
        (lambda: with_values([1, 0.5, 0.011]), 7),
        (lambda: with_values([10.0**-i for i in range(14)]), 14),
        (lambda: with_values([1, 1e-9, 1e-9, 0.9e-9], (30, 60)), 5),
        (lambda: poisson(8), 8),
        (lambda: poisson(6) * 1e200, 3),
        (lambda: poisson(6) * 1e-200, 3),
        (lambda: ss.eye(40, 50, dtype=torch.float64), 5),
        (lambda: ss.zeros((40, 30)).double(), 3),
        (lambda: ss.asarray(torch.ones(1, 9, dtype=torch.float64)), 1),
    ],
)
def test_repeated_tiny_and_zero_values(matrix, k):
    assert_triplets(matrix(), k)


def test_means_that_dwarf_the_variation():
    assert_triplets(ss.asarray(torch.randn(50, 35, dtype=torch.float64) + 1e7), 3, center=True, accuracy=1e-14)


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_the_tolerance_bounds_each_residual(tol):
    A = poisson(20)[:, :350]
    U, s, Vh = svds(A, 5, tol=tol)
    residuals = (A.T @ U - Vh.T * s).norm(dim=0) / s
    assert 1e-13 < residuals.max() <= tol
    assert_close(s, torch.linalg.svdvals(A.to_dense())[:5].flip(0), rtol=tol, atol=0)


def test_a_start_that_lacks_the_best_vector():
    assert_triplets(bar(40), 1, v0=torch.ones(40, dtype=torch.float64))


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "center", "format"),
    [
        ((7, 5), 2, torch.float64, False, "csr"),
        ((5, 7), 2, torch.complex128, True, "csc"),
        ((6, 3), 3, torch.float64, True, "coo"),
        ((3, 3), 3, torch.complex128, False, "csr"),
    ],
)
def test_derivatives(shape, k, dtype, center, format):
    A = sparse(*shape, dtype=dtype, density=0.8, format=format)
    values = A.values().clone().requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: svds(A.with_values(x), k, center=center), values, fast_mode=True)


def test_the_best_approximation_has_a_gradient_though_its_values_repeat():
    A, weights = with_values([3, 2, 2, 1, 0.5], (8, 6)), torch.randn(8, 6, dtype=torch.float64)
    direction = torch.randn_like(A.values())

    def exact(step):
        U, s, Vh = torch.linalg.svd(A.with_values(A.values() + step * direction).to_dense())
        return (U[:, :3] * s[:3] @ Vh[:3] * weights).sum()

    def loss(values):
        U, s, Vh = svds(A.with_values(values), 3)
        return (U * s @ Vh * weights).sum()

    slope = torch.func.grad(loss)(A.values()) @ direction
    assert_close(slope, (exact(1e-6) - exact(-1e-6)) / 2e-6, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("values", "k"), [([3, 2, 2], 2), ([3, 2], 3)])
def test_a_cut_or_zero_value_has_no_gradient_and_spares_the_others(values, k):
    A = with_values(values, (8, 6)).requires_grad_()
    U, s, Vh = svds(A, k)
    assert (s >= 0).all()
    s[-1].backward(retain_graph=True)
    assert_close(A.grad.to_dense(), U[:, -1:] @ Vh[-1:])
    with pytest.raises(LinAlgError, match="repeated"):
        s[0].backward()


def test_looking_between_restarts_as_large_matrices_do(monkeypatch):
    monkeypatch.setattr(lanczos, "LARGE", 0)
    assert_triplets(poisson(12), 6)
    assert_triplets(with_values([2, 2, 2, 1e-3, 1e-7]), 6)


def test_nothing_densifies():
    A = ss.diags(0.5 ** torch.arange(HUGE // 20, dtype=torch.float64)) + bar(HUGE // 20) / 1000
    check_stays_sparse(lambda A: svds(A, 1, center=True), A.requires_grad_())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: svds(A, 8), ValueError, "only 7 singular values"),
        (lambda A: svds(A[0]), RuntimeError, "needs a matrix"),
        (lambda A: svds(A.to_dense()), TypeError, "sparse"),
        (lambda A: svds(A.long()), RuntimeError, "precision"),
        (lambda A: svds(A + 1), ValueError, "fill_value"),
        (lambda A: svds(A * torch.nan), ValueError, "A holds NaN"),
        (lambda A: svds(A, tol=-1), ValueError, "tol"),
        (lambda A: svds(A, v0=torch.ones(9, dtype=A.dtype)), RuntimeError, r"v0 must have the shape \(7,\)"),
        (lambda A: svds(bar(400), maxiter=1), LinAlgError, "svds did not converge.*maxiter"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sparse(9, 7, dtype=torch.float64))
