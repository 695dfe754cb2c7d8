import numpy as np
import pytest
import scipy.linalg
import torch
from oracle import HUGE, check_stays_sparse, sparse
from systems import bar, definite, free_body, general, laplacian, penalised, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import eigsh
from sparsum.linalg._eigen import search
from sparsum.linalg._eigen.host_pencil import HostPencil
from sparsum.linalg._eigen.pencil import Pairs, Unresolved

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


@pytest.fixture(autouse=True)
def no_dense_rescue(monkeypatch):
    """These matrices are small enough for the last resort, which would hide a failure of the iteration."""
    monkeypatch.setattr(search, "LARGEST_DENSE", 0)


def hermitian(n, dtype=torch.float64):
    A = sparse(n, n, dtype=dtype, density=0.3)
    return A + A.mH


def mass(n, dtype=torch.float64):
    return ss.eye(n, dtype=dtype) + hermitian(n, dtype) / n


def assert_eigenpairs(A, k, M, wanted, **options):
    w, V = eigsh(A, k, M=M, **options)
    M = torch.eye(len(A), dtype=A.dtype) if M is None else M.to_dense()
    every = torch.tensor(scipy.linalg.eigvalsh(A.to_dense().cpu(), M.cpu()))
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


def test_nothing_densifies():
    A = ss.diags(0.5 ** torch.arange(HUGE // 20, dtype=torch.float64)) + bar(HUGE // 20) / 1000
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
        (lambda A: eigsh(poisson(6), M=poisson(6) - 3.1 * ss.eye(36), sigma=0), LinAlgError, "positive definite"),
        (lambda A: eigsh(penalised(bar(30), range(25), 1e200), sigma=0), LinAlgError, "penalties.*lower k"),
        (lambda A: eigsh(penalised(bar(30), [0], 1e30), sigma=3.9, which="LA"), LinAlgError, "penalties.*lower k"),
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


@pytest.mark.parametrize("penalty", [1e12, 1e30, 1e200])
@pytest.mark.parametrize(("n", "fixed"), [(10, [0, 9]), (30, [0]), (23, range(15)), (60, range(0, 60, 7))])
def test_penalties_fix_unknowns(penalty, n, fixed):
    free = [i for i in range(n) if i not in fixed]
    A, exact = penalised(bar(n), fixed, penalty), torch.linalg.eigvalsh(bar(n).to_dense()[free][:, free])
    for options in ({"sigma": 0}, {"which": "SA"}, {"which": "SM"}):
        assert_close(eigsh(A, 3, **options)[0], exact[:3], rtol=0, atol=1e-10)
    assert_close(eigsh(-A, 3, which="LA")[0], -exact[:3].flip(0))
    assert_close(eigsh(A, len(fixed) + 1)[0], torch.cat([exact[-1:], exact.new_full([len(fixed)], penalty)]))
    sigma = exact[4].item()
    w, V = eigsh(A, 3, sigma=sigma)
    assert_close((w - sigma).abs().sort()[0], (exact - sigma).abs().sort()[0][:3])
    assert_close((A @ V)[free], (V * w)[free])


@pytest.mark.parametrize("penalty", [1e12, 1e20, 1e30])
@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "SA"}])
def test_a_penalty_that_ties_unknowns_and_rounds_their_rows_away_raises(penalty, options):
    tie = ss.coo_tensor([[3, 3, 9, 9], [3, 9, 3, 9]], [1, -1, -1, 1], (30, 30)).double()
    with pytest.raises(LinAlgError, match="huge entries of A cancel one another"):
        eigsh(bar(30) + penalty * tie, 4, **options)


def test_the_check_catches_a_wrong_pair_beside_a_penalty():
    A = penalised(bar(10), [0], 1e30).to_scipy().tocsc()
    pencil = HostPencil(A, ss.eye(10, dtype=torch.float64).to_scipy().tocsc(), True)
    values, vectors = np.linalg.eigh(A[1:, 1:].toarray())
    right = Pairs(values[:1] / pencil.value_scale, torch.from_numpy(np.vstack([[0], vectors[:, :1]])))
    pencil.check(right, pencil.no_pairs())
    for wrong in (right._replace(values=right.values * 1.001), right._replace(vectors=right.vectors + 1e-6)):
        with pytest.raises(Unresolved, match="residual"):
            pencil.check(wrong, pencil.no_pairs())


@pytest.mark.parametrize("k", [3, 6, 10])
@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "SA"}])
def test_a_free_body(k, options):
    assert_eigenpairs(free_body(3), k, None, lambda w: w, **options)


@pytest.mark.parametrize(("which", "sigma"), [("LA", None), ("LM", 40), ("LM", 39.9)])
def test_one_eigenvalue_many_times(which, sigma):
    complete = ss.asarray(40 * torch.eye(40, dtype=torch.float64) - 1)
    assert_eigenpairs(complete, 9, None, torch.neg, which=which, sigma=sigma)


def test_the_last_resort_is_dense(monkeypatch):
    monkeypatch.undo()
    assert_close(eigsh(penalised(bar(30), range(29), 1e30), 2, sigma=0)[0], torch.tensor([2, 1e30], dtype=torch.double))
