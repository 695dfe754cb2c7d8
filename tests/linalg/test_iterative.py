"""What is special to cg, minres, bicgstab and gmres. test_solve.py has their derivatives and their bad input."""

import gc
from functools import partial
from unittest.mock import Mock

import pytest
import scipy.sparse.linalg
import torch
from oracle import dense
from systems import bar, definite, general, laplacian, penalised, poisson, relative_residual
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import bicgstab, cg, gmres, minres
from sparsum.linalg._iterative import batch

methods = pytest.mark.parametrize("method", [cg, minres, bicgstab, gmres])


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
@pytest.mark.parametrize("method", [cg, bicgstab, gmres])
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


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("has_preconditioner", [False, True])
def test_minres_solves_an_indefinite_system_in_the_fewest_products(dtype, has_preconditioner):
    A, b, iterates = definite(30, dtype=dtype) - 20 * ss.eye(30), dense(30, dtype=dtype), []
    M = ss.diags(torch.rand(30) + 1).to(dtype) if has_preconditioner else None
    assert torch.linalg.eigvalsh(A.to_dense())[0] < 0
    assert_close(minres(A, b, rtol=1e-11, M=M, callback=iterates.append), ss.linalg.solve(A, b))
    assert (b - A @ iterates[-2]).norm() > 1e-11 * b.norm()
    if M is None:
        powers = torch.stack([A.to_dense().matrix_power(j) @ b for j in range(4)], 1)
        assert_close(iterates[2], powers[:, :3] @ torch.linalg.lstsq(powers[:, 1:], b).solution)


def test_minres_refuses_what_it_cannot_solve():
    with pytest.raises(LinAlgError, match=r"minres needs.*not symmetric"):
        minres(poisson(6).tril(), dense(36))
    with pytest.raises(LinAlgError, match="preconditioner M is not positive definite"):
        minres(poisson(6), dense(36), M=torch.neg)


@methods
@pytest.mark.parametrize("M", [None, "jacobi", lambda r: r * torch.linspace(1, 2, 100).to(r)])
@pytest.mark.parametrize("fewest_for_kernels", [0, 10**9])
def test_columns_advance_together_and_each_as_it_would_alone(method, M, fewest_for_kernels, monkeypatch):
    monkeypatch.setattr(batch, "FEWEST_FOR_KERNELS", fewest_for_kernels)
    monkeypatch.setattr(batch, "MOST_COLUMNS", 5)
    A, B = poisson(10), dense(100, 7) * torch.logspace(-20, 20, 7, dtype=torch.float64)
    B[:, 1], B[:, 2] = 0, torch.linalg.eigh(A.to_dense())[1][:, 0]
    for x, b in zip(method(A, B, M=M, rtol=1e-4).T, B.T, strict=True):
        assert (x - method(A, b, M=M, rtol=1e-4)).norm() <= 1e-8 * x.norm()


@methods
def test_columns_share_their_products(method):
    S, counts = poisson(12).to_scipy(), []
    for b in (dense(144), dense(144, 8)):
        apply = Mock(side_effect=S.dot)
        method(scipy.sparse.linalg.LinearOperator(S.shape, apply, matmat=apply, dtype=S.dtype), b)
        counts.append(apply.call_count)
    assert counts[1] < 3 * counts[0]


@methods
def test_a_failure_carries_the_last_iterate_and_its_residuals(method):
    A, B = poisson(20), dense(400, 3)
    B[:, 0] = torch.linalg.eigh(A.to_dense())[1][:, 0]
    for b, message in [(B[:, 1], "converge: after 2"), (B, "2 of 3 columns, first on column 1")]:
        with pytest.raises(LinAlgError, match=message) as caught:
            method(A, b, maxiter=2)
        assert_close(caught.value.residuals, (b - A @ caught.value.x).norm(dim=0))
        assert (caught.value.residuals < b.norm(dim=0)).all()
        assert relative_residual(A, method(A, b, x0=caught.value.x), b) <= 1e-5
    assert caught.value.residuals[0] < 1e-5


@methods
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-9), (torch.float32, None)])
@pytest.mark.parametrize("M", [None, "jacobi"])
def test_a_consistent_singular_system_has_the_gradient_of_the_solution_that_is_returned(method, dtype, rtol, M):
    links = (64 * torch.block_diag(laplacian(5).to_dense(), laplacian(3).to_dense())).triu(1).round()
    A = ss.asarray(links + links.T - (links + links.T).sum(1).diag())
    exact, weights = A.to_dense(), dense(34, 2)
    weights[:, 1] = 1
    roots = torch.ones(34, 1).double() if M is None else exact.diagonal().rsqrt()[:, None]
    inverse = roots * torch.linalg.pinv(roots * exact * roots.T, rtol=1e-12) * roots.T
    b = (A @ dense(34, 2)).to(dtype).requires_grad_()
    x = method(A.to(dtype), b, M=M, rtol=rtol)
    x.backward(weights.to(dtype))
    for found, expected in [(x, inverse @ b.double()), (b.grad, inverse @ weights)]:
        assert (found - expected).norm() < 100 * (rtol or 1e-5) * expected.norm()


@methods
def test_a_matrix_that_only_rounding_keeps_from_being_singular_gives_no_huge_gradient(method):
    A, weights = laplacian(5), dense(25) + 1
    b = (A @ dense(25)).float().requires_grad_()
    x = method(A.float(), b)
    (found,) = torch.autograd.grad(x - x.mean(), b, weights.float(), retain_graph=True)
    assert_close(found.double(), torch.linalg.pinv(A.to_dense(), rtol=1e-12) @ weights, rtol=0, atol=1e-3)
    with pytest.raises(LinAlgError, match="for a gradient"):
        x.backward(weights.float())


@pytest.mark.parametrize("atol", [0, 1e-12])
def test_a_matrix_that_only_rounding_keeps_from_being_singular_gives_no_huge_solution(atol):
    A, b = laplacian(5).float(), dense(25).float() + 2
    with pytest.raises(LinAlgError, match="singular to the precision") as caught:
        gmres(A, b, atol=atol, restart=25)
    assert caught.value.residuals > b.norm() / 10


def test_a_singular_system_has_a_gradient_with_a_preconditioner_in_single_precision():
    A, weights = laplacian(5), dense(25) + 1
    b, change, diagonal = (A @ dense(25)).requires_grad_(), A @ dense(25), A.diagonal().float()
    solve = partial(cg, A, M=lambda r: (r.float() / diagonal).double(), rtol=1e-11)
    assert_close(torch.autograd.grad(solve(b), b, weights)[0] @ change, weights @ solve(change), rtol=0, atol=1e-3)


def test_a_neumann_problem_is_differentiable_in_its_weights():
    edges = poisson(3).triu(1)

    def solution(weights, b):
        links = edges.with_values(weights)
        return cg(ss.diags((links + links.T).sum(1)) - links - links.T, b - b.mean(), rtol=1e-11)

    inputs = (torch.rand(edges.nnz, dtype=torch.float64) + 1).requires_grad_(), dense(9).requires_grad_()
    assert torch.autograd.gradcheck(solution, inputs, fast_mode=True)


def test_a_gradient_that_only_ran_out_of_iterations_raises():
    A = poisson(20)
    b = torch.linalg.eigh(A.to_dense())[1][:, 0].clone().requires_grad_()
    with pytest.raises(LinAlgError, match=r"cg for a gradient.*maxiter"):
        cg(A, b, maxiter=5).backward(dense(400))
