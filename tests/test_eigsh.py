import pytest
import scipy.linalg
import torch
from oracle import HUGE, check_stays_sparse, sparse
from systems import definite, general, laplacian, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import eigsh

DOUBLES = [torch.float64, torch.complex128]
WANTED = {
    ("LM", None): lambda w: -w.abs(),
    ("SM", None): lambda w: w.abs(),
    ("LA", None): lambda w: -w,
    ("SA", None): lambda w: w,
    ("LM", 0.3): lambda w: (w - 0.3).abs(),
    ("LA", 0.3): lambda w: -1 / (w - 0.3),
    ("SA", 0.3): lambda w: 1 / (w - 0.3),
}


def hermitian(n, dtype=torch.float64):
    A = sparse(n, n, dtype=dtype, density=0.3)
    return A + A.mH


def mass(n, dtype=torch.float64):
    return ss.eye(n, dtype=dtype) + hermitian(n, dtype) / n


def assert_eigenpairs(A, k, M, wanted, **options):
    w, V = eigsh(A, k, M=M, **options)
    M = torch.eye(len(A), dtype=A.dtype) if M is None else M.to_dense()
    every = torch.tensor(scipy.linalg.eigvalsh(A.to_dense(), M))
    assert_close(w, every[wanted(every).argsort()[:k]].sort().values)
    assert_close(A @ V, M @ V * w)
    assert_close(V.mH @ M @ V, torch.eye(k, dtype=A.dtype))


@pytest.mark.parametrize(("which", "sigma"), WANTED)
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("has_mass", [False, True])
@pytest.mark.parametrize("n", [12, 40])
def test_the_wanted_pairs_in_rising_order(which, sigma, dtype, has_mass, n):
    M = mass(n, dtype) if has_mass else None
    assert_eigenpairs(hermitian(n, dtype), 3, M, WANTED[which, sigma], which=which, sigma=sigma)


@pytest.mark.parametrize("options", [{"which": "SA"}, {"which": "SM"}, {"sigma": 0}, {"sigma": -0.1}])
@pytest.mark.parametrize("dtype", DOUBLES)
def test_repeated_and_zero_eigenvalues_are_all_found(options, dtype):
    piece = laplacian(4).to(dtype)
    for A in (torch.block_diag(*[piece] * 7), ss.diags(torch.arange(50.0).to(dtype) * 1), ss.zeros((30, 30)).to(dtype)):
        assert_eigenpairs(A, 9, None, lambda w: w, **options)


def test_special_matrices():
    assert_eigenpairs(ss.eye(50, dtype=torch.float64), 4, None, torch.neg)
    assert_eigenpairs(ss.diags(torch.eye(50, dtype=torch.float64)[3]), 4, None, torch.neg)
    assert_eigenpairs(poisson(5), 25, None, torch.neg)
    assert_eigenpairs(poisson(7), 7, None, lambda w: (w - 4).abs(), sigma=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_single_precision_and_the_same_bits_each_time(dtype, format):
    A = ss.asarray(poisson(8, dtype), format=format)
    state, (w, V) = torch.get_rng_state(), eigsh(A)
    assert_close(w, torch.linalg.eigvalsh(A.to_dense())[-6:])
    assert V.dtype == dtype
    assert torch.equal(V, eigsh(A)[1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("has_mass", [False, True])
def test_derivatives_of_values_and_vectors(dtype, has_mass):
    A, M = hermitian(8, dtype), mass(8, dtype)

    def pairs(a, m=None):
        return eigsh(A.with_values(a), 2, M=None if m is None else M.with_values(m))

    inputs = [x.values().clone().requires_grad_() for x in (A, M)[: 1 + has_mass]]
    assert torch.autograd.gradcheck(pairs, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(pairs, inputs, fast_mode=True)


def test_a_repeated_eigenvalue_has_a_gradient_and_its_vector_none():
    A = poisson(6).requires_grad_()
    D = A.detach().to_dense().requires_grad_()
    w, V = eigsh(A, 3, which="SA")
    (found,) = torch.autograd.grad(w.sum() + V[:, 0].pow(4).sum(), A, retain_graph=True)
    every, vectors = torch.linalg.eigh(D + 1e-9 * torch.rand(36).diag())
    (every[:3].sum() + vectors[:, 0].pow(4).sum()).backward()
    assert_close(found.values(), D.grad[tuple(A.indices())])
    with pytest.raises(LinAlgError, match="repeated"):
        V[:, 1].pow(4).sum().backward()


def test_nothing_densifies():
    A = ss.diags(0.5 ** torch.arange(HUGE // 20, dtype=torch.float64))
    check_stays_sparse(lambda A: eigsh(A, 1), A.requires_grad_())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: eigsh(A[:5]), RuntimeError, "square"),
        (lambda A: eigsh(general(30)), LinAlgError, "symmetric"),
        (lambda A: eigsh(A * torch.nan), ValueError, "A holds NaN"),
        (lambda A: eigsh(A, M=A * torch.inf), ValueError, "M holds NaN or infinity"),
        (lambda A: eigsh(A, 31), ValueError, "only 30"),
        (lambda A: eigsh(A, 0), ValueError, "k must"),
        (lambda A: eigsh(A, which="XX"), ValueError, "which"),
        (lambda A: eigsh(A, sigma=torch.nan), ValueError, "sigma"),
        (lambda A: eigsh(A, M=definite(5)), RuntimeError, "A's shape"),
        (lambda A: eigsh(A, M=-A), LinAlgError, "positive definite M"),
        (lambda A: eigsh(poisson(6), M=poisson(6) - 3.1 * ss.eye(36)), LinAlgError, "positive definite"),
        (lambda A: eigsh(poisson(30), which="SA", maxiter=1), LinAlgError, "did not converge.*sigma"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(definite(30))


@pytest.mark.parametrize(("of_a", "of_m"), [(1e-30, None), (1e-200, None), (1e200, None), (1.0, 1e30), (1e-30, 1e-30)])
@pytest.mark.parametrize(("which", "sigma"), [("LM", None), ("SA", None), ("LM", 0.3)])
def test_units_do_not_matter(of_a, of_m, which, sigma):
    A, unit = hermitian(40), of_a / (of_m or 1)
    M = of_m and ss.eye(40, dtype=A.dtype) * of_m
    values, vectors = eigsh(A * of_a, 3, M=M, which=which, sigma=sigma and sigma * unit)
    assert_close((values / unit, vectors * (of_m or 1) ** 0.5), eigsh(A, 3, which=which, sigma=sigma))


def test_a_huge_entry_hides_no_asymmetry():
    A = torch.eye(30, dtype=torch.float64)
    A[0, 0], A[5, 6] = 1e12, 3
    with pytest.raises(LinAlgError, match="needs a symmetric"):
        eigsh(ss.asarray(A), 2, which="SM")


def test_a_penalty_that_drowns_the_spectrum_asks_for_sigma():
    A = torch.diag(torch.arange(1.0, 61, dtype=torch.float64))
    A[30, 30] = 1e30
    with pytest.raises(LinAlgError, match="sigma"):
        eigsh(ss.asarray(A), 3, which="SA")
    assert_close(eigsh(ss.asarray(A), 3, sigma=0)[0], A.diagonal()[:3])
