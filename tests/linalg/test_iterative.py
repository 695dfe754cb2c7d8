"""What is special to cg, bicgstab and gmres. test_solve.py has their derivatives and their bad input."""

import gc

import pytest
import scipy.sparse.linalg
import torch
from oracle import dense
from systems import bar, definite, general, laplacian, penalised, poisson, relative_residual
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import bicgstab, cg, gmres

methods = pytest.mark.parametrize("method", [cg, bicgstab, gmres])


def iterations(method, *args, **options):
    iterates = []
    method(*args, callback=iterates.append, **options)
    return len(iterates)


@pytest.mark.host
@methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_each_column_meets_the_tolerance(method, dtype, scale, backend):
    A, b = poisson(8, dtype), torch.randn(64, 2, dtype=dtype) * torch.tensor([1, 1e-4])
    with torch.autocast("cpu"):
        x = method(A, b * scale)
    assert relative_residual(A, x / scale, b) < 1.1e-5


@pytest.mark.host
@methods
def test_as_few_iterations_as_scipy(method):
    A, b, theirs = poisson(20), dense(400), []
    options = {"callback_type": "x"} if method is gmres else {}
    getattr(scipy.sparse.linalg, method.__name__)(A.to_scipy(), b.numpy(), callback=theirs.append, **options)
    assert abs(iterations(method, A, b) - len(theirs)) <= 2


@methods
def test_tolerances_a_guess_and_the_callback(method):
    A, b, iterates = poisson(10), 100 * dense(100), []
    x = method(A, b, rtol=0, atol=1e-3, callback=iterates.append)
    assert (b - A @ x).norm() <= 1e-3 < (b - A @ iterates[-2]).norm()
    assert torch.equal(iterates[-1], x)
    guess = x.clone()
    assert iterations(method, A, b, x0=guess, atol=1e-3) == 0
    assert iterations(method, A, b, x0=guess, rtol=1e-10) < iterations(method, A, b, rtol=1e-10)
    assert torch.equal(guess, x)


@methods
def test_the_callers_units_do_not_loosen_the_gradient(method):
    A, b = poisson(10), dense(100).requires_grad_()
    (1e-12 * method(A, b, rtol=0, atol=1e-9).sum()).backward()
    assert_close(b.grad * 1e12, ss.linalg.solve(A, torch.ones_like(b)))


@methods
def test_preconditioners_save_iterations(method):
    units = torch.logspace(0, 1, 64, dtype=torch.float64)
    A, b = poisson(8) * units * units[:, None], dense(64)
    plain, diagonal = iterations(method, A, b), A.diagonal()
    for M in ["jacobi", lambda r: r / diagonal, ss.diags(1 / diagonal), ss.diags(1 / diagonal).to_scipy()]:
        assert iterations(method, A, b, M=M) < plain / 2
    assert iterations(method, A, b, M=ss.linalg.factorize(A)) == 1


@pytest.mark.parametrize("method", [bicgstab, gmres])
def test_the_gradient_uses_the_transposed_preconditioner(method):
    A, b = general(60, dtype=torch.complex128), dense(60, dtype=torch.complex128).requires_grad_()
    factors, options = ss.linalg.factorize(A), {"restart": 1} if method is gmres else {}
    for M in [factors, lambda r: factors.solve(r), A.to_dense().inverse()]:
        (found,) = torch.autograd.grad(method(A, b, M=M, maxiter=1, **options), b, b.detach())
        assert_close(found, factors.solve(b, trans="H"))


@pytest.mark.host
@methods
def test_a_preconditioner_that_autograd_cannot_follow(method):
    A, b = poisson(5), dense(25).requires_grad_()
    factors = scipy.sparse.linalg.splu(A.to_scipy().tocsc())
    method(A, b, M=lambda r: torch.from_numpy(factors.solve(r.numpy())), maxiter=1).sum().backward()
    assert_close(b.grad, ss.linalg.solve(A, torch.ones_like(b)))


@methods
def test_memory_does_not_grow_with_the_iterations(method):
    A, b = poisson(13).requires_grad_(), dense(169)

    def vectors_kept(rtol):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            x = method(A, b, rtol=rtol)
        assert x.requires_grad
        return saved, sum(type(item) is torch.Tensor and item.shape[:1] == (169,) for item in gc.get_objects())

    few, many = vectors_kept(1e-1), vectors_kept(1e-12)
    assert few[0] == many[0] == [A.nnz, 169]
    assert many[1] <= few[1] + 2


@methods
def test_failure_gives_the_residual_and_a_remedy(method):
    with pytest.raises(LinAlgError, match=r"after 2 iterations the relative residual is \d.*maxiter.*preconditioner"):
        method(poisson(30), dense(900), maxiter=2)
    with pytest.raises(LinAlgError, match=r"residual.*stalled.*float32.*double precision"):
        method(poisson(8, torch.float32), torch.randn(64), rtol=1e-10, maxiter=10**9)
    with pytest.raises(LinAlgError, match=r"residual.*singular"):
        method(laplacian(5), torch.rand(25, dtype=torch.float64), maxiter=10**9)
    with pytest.raises(LinAlgError, match=r"residual.*singular"):
        method(ss.zeros((3, 3)), torch.ones(3))
    with pytest.raises(LinAlgError, match="NaN"):
        method(poisson(3), dense(9), M=lambda r: r * torch.nan)
    with pytest.raises(LinAlgError, match="overflows"):
        method(ss.eye(3) * 1e-10, torch.full((3,), 1e30))


@methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("M", [None, "jacobi", ss.eye(1600) / 4])
def test_the_default_succeeds_in_single_precision(method, dtype, M):
    A, b = poisson(40, dtype), torch.ones(1600, dtype=dtype, requires_grad=True)
    x = method(A, b, M=M.to(b) if isinstance(M, torch.Tensor) else M)
    x.sum().real.backward()
    exact = ss.linalg.solve(poisson(40), torch.ones(1600, dtype=torch.float64))
    assert x.dtype == dtype
    assert max((found - exact).norm() for found in (x, b.grad)) < 2e-5 * exact.norm()


@methods
def test_an_rtol_that_is_passed_is_strict(method):
    with pytest.raises(LinAlgError, match=r"1.0e-05 was asked for.*stalled"):
        method(poisson(64, torch.float32), torch.ones(4096), rtol=1e-5)


@methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("penalty", [1e6, 1e10, 1e30, 1e38])
@pytest.mark.parametrize(("value", "M"), [(0, None), (1, None), (1, "jacobi")])
def test_a_penalty_row_excuses_no_other(method, dtype, penalty, value, M):
    A, b = penalised(bar(30, dtype), [0], penalty), torch.ones(30, dtype=dtype)
    b[0] = penalty * value
    assert_close(method(A, b, M=M), ss.linalg.solve(A.double(), b.double()).to(b), rtol=1e-4, atol=1e-4)


def test_a_penalty_that_ties_two_unknowns_excuses_no_other_row():
    tie = ss.coo_tensor([[3, 3, 9, 9], [3, 9, 3, 9]], [1e8, -1e8, -1e8, 1e8], (30, 30)).double()
    A, b = bar(30) + tie, 1 + tie[3].to_dense()
    assert_close(cg(A, b), ss.linalg.solve(A, b), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda A: A + A.tril(-1) / 100,
        lambda A: penalised(A + A.tril(-1) / 2, [0], 1e30),
        lambda A: A + ss.coo_tensor([[5], [2000]], [0.05], A.shape),
    ],
)
def test_cg_says_early_that_a_matrix_is_not_symmetric(spoil):
    iterates = []
    with pytest.raises(LinAlgError, match=r"not symmetric.*bicgstab"):
        cg(spoil(poisson(64)), dense(4096), callback=iterates.append)
    assert len(iterates) <= 100


@methods
def test_a_preconditioner_may_overwrite_its_argument(method):
    A, b = poisson(6), dense(36)
    assert torch.equal(method(A, b, M=lambda r: r.div_(4)), method(A, b, M=lambda r: r / 4))


def test_cg_refuses_what_it_cannot_solve():
    A, b = poisson(6), dense(36)
    for matrix in (A - 2 * ss.eye(36), -A):
        with pytest.raises(LinAlgError, match=r"not positive definite: it is indefinite.*gmres"):
            cg(matrix, b)
    with pytest.raises(LinAlgError, match=r"not symmetric.*bicgstab"):
        cg(A.tril(), b)
    with pytest.raises(LinAlgError, match="preconditioner M is not positive definite"):
        cg(A, b, M=torch.neg)


@pytest.mark.parametrize("method", [bicgstab, gmres])
def test_breakdowns_are_survived(method):
    for rows in ([[0.0, 1], [1, 0]], [[1.0, 0, 0], [1, 2, 0], [0, 1, 3]], [[2.0]]):
        A, b = ss.asarray(rows, dtype=torch.float64), torch.eye(len(rows), dtype=torch.float64)
        assert_close(method(A, b, rtol=1e-12), A.to_dense().inverse())


def test_a_longer_restart_cures_a_stall():
    A, b = ss.eye(30, dtype=torch.float64).roll(1, 0), torch.eye(30, dtype=torch.float64)[0]
    with pytest.raises(LinAlgError, match="restart"):
        gmres(A, b)
    assert_close(A @ gmres(A, b, restart=10**12), b)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": torch.nan}, ValueError, "atol"),
        ({"maxiter": 0}, ValueError, "maxiter"),
        ({"restart": 2.5}, TypeError, "restart"),
        ({"x0": torch.ones(4, 1).double()}, RuntimeError, "x0 must have b's shape"),
        ({"x0": torch.ones(4).double() / 0}, ValueError, "x0 holds NaN"),
        ({"M": "sor"}, ValueError, "jacobi"),
        ({"M": torch.eye(3)}, RuntimeError, "A's shape"),
        ({"M": lambda r: r[1:]}, RuntimeError, "result of M"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gmres(definite(4), dense(4), **options)


def test_jacobi_needs_a_diagonal():
    with pytest.raises(LinAlgError, match="diagonal, which holds a zero"):
        gmres(ss.eye(3).flip(0), torch.ones(3), M="jacobi")
