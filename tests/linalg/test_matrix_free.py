"""A function or a LinearOperator for A, and the gradients of what a function closes over."""

from functools import partial

import pytest
import torch
from oracle import dense, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from systems import bar, definite, general, laplacian, penalised, poisson
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import bicgstab, cg, gmres, lsmr, minres

methods = pytest.mark.parametrize("method", [cg, minres, bicgstab, gmres, lsmr])


def matrix_for(method, n, dtype=torch.float64):
    return (definite if method in (cg, minres) else general)(n, dtype=dtype)


@methods
@pytest.mark.parametrize(("dtype", "columns"), [(torch.float64, ()), (torch.complex128, (4,))])
def test_gradients_reach_what_a_function_closes_over(method, dtype, columns):
    D = matrix_for(method, 4, dtype).to_dense()
    inputs = torch.rand(4, dtype=torch.float64).requires_grad_(), dense(4, *columns, dtype=dtype).requires_grad_()

    def solution(d, b):
        return method(lambda v: D @ v + d * v, b, rtol=1e-12)

    assert_close(solution(*inputs), torch.linalg.solve(D + inputs[0].diag(), inputs[1]))
    assert gradcheck(solution, inputs, fast_mode=True, check_forward_ad=True)


@pytest.mark.host
@methods
def test_a_linear_operator(method):
    A, b = matrix_for(method, 5, torch.complex128), dense(5, 2, dtype=torch.complex128).requires_grad_()
    solution = partial(method, aslinearoperator(A.to_scipy()), rtol=1e-12)
    assert_close(solution(b), ss.linalg.solve(A, b))
    assert gradcheck(solution, b, fast_mode=True)
    assert gradgradcheck(solution, b, fast_mode=True)


@pytest.mark.host
@pytest.mark.parametrize("method", [cg, minres, bicgstab])
def test_a_linear_operator_as_the_preconditioner(method):
    A, b = matrix_for(method, 30), dense(30, 2).requires_grad_()
    x = method(A, b, M=aslinearoperator(A.to_dense().inverse().numpy()), maxiter=1)
    assert_close(grad(x, b, b.detach())[0], ss.linalg.solve(A.T, b))


def test_a_schur_complement():
    K, B, f = poisson(4).requires_grad_(), (sparse(5, 16) + ss.eye(5, 16)).requires_grad_(), dense(16).requires_grad_()
    p = cg(lambda q: B @ cg(K, B.T @ q, rtol=1e-12), B @ cg(K, f, rtol=1e-12), rtol=1e-10)
    saddle = torch.cat([torch.cat([K.to_dense(), B.to_dense().T], 1), torch.cat([B.to_dense(), torch.zeros(5, 5)], 1)])
    expected = torch.linalg.solve(saddle, torch.cat([f, torch.zeros(5)]))[16:]
    assert_close(p, expected)
    for found, wanted in zip(*(grad(x.square().sum(), (K, B, f)) for x in (p, expected)), strict=True):
        assert_close(found.to_dense(), wanted.to_dense())


def test_newton_krylov():
    """Each step binds u anew, long before the backward pass."""
    A = general(6)

    def root(source):
        def residual(u):
            return A @ u + u**3 / 10 - source

        u = torch.zeros_like(source)
        for _ in range(4):
            u = u - gmres(lambda v: torch.func.jvp(residual, (u,), (v,))[1], residual(u), rtol=1e-10)  # noqa: B023
        return u

    source, weights = torch.rand(6, dtype=torch.float64, requires_grad=True), dense(6)
    u = root(source)
    assert_close(A @ u + u**3 / 10, source)
    assert_close(grad(u, source, weights)[0], torch.linalg.solve((A.to_dense() + (0.3 * u**2).diag()).T, weights))


def test_a_function_may_overwrite_its_argument_and_reuse_its_result():
    A, b, buffer = general(9), dense(9), dense(9)
    assert_close(bicgstab(lambda v: buffer.copy_(A @ v.mul_(2)), b, rtol=1e-10), ss.linalg.solve(2 * A, b))


def test_a_singular_function_has_a_gradient():
    A, g = laplacian(4), dense(16)
    b = (A @ dense(16)).requires_grad_()
    assert_close(grad(cg(lambda v: A @ v, b, rtol=1e-10), b, g)[0], torch.linalg.pinv(A.to_dense(), rtol=1e-12) @ g)


def test_a_penalty_in_a_function_excuses_no_other_row():
    A, b = penalised(bar(30), [0], 1e10), torch.ones(30, dtype=torch.float64)
    b[0] = 1e10
    assert_close(cg(lambda v: A @ v, b), ss.linalg.solve(A, b), rtol=1e-3, atol=0)


@pytest.mark.host
def test_a_function_that_autograd_cannot_follow_needs_symmetry_for_a_gradient():
    A, b, scale = definite(5), dense(5).requires_grad_(), torch.ones(())
    for function in (lambda v: torch.from_numpy(A.to_scipy() @ v.numpy()), lambda v: v + (A @ v - v).detach()):
        assert_close(grad(cg(function, b, rtol=1e-10), b, b)[0], ss.linalg.solve(A, b))
        with pytest.raises(NotImplementedError, match="transpose"):
            gmres(function, b).sum().backward()
    with pytest.raises(NotImplementedError, match="rmatvec"):
        gmres(LinearOperator((5, 5), A.to_scipy().dot), b).sum().backward()
    x = cg(lambda v: scale * (A @ v.detach()), b)
    scale += 1
    with pytest.raises(RuntimeError, match="A has changed"):
        x.sum().backward()


@methods
def test_derivatives_that_would_be_wrong_raise(method):
    d, b = (torch.rand(3, dtype=torch.float64) + 1).requires_grad_(), dense(3)
    (slope,) = grad(method(lambda v: d * v, b).sum(), d, create_graph=True)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        grad(slope.sum(), d)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda d: method(lambda v: d * v, b).sum())(d)


@pytest.mark.parametrize(
    ("A", "options", "error", "message"),
    [
        (lambda v: v[1:], {}, RuntimeError, "result of A"),
        (lambda v: v.float(), {}, RuntimeError, "result of A is torch.float32"),
        (lambda v: v * torch.nan, {}, ValueError, "result of A holds NaN"),
        (lambda v: v.roll(1), {}, LinAlgError, "not symmetric"),
        (lambda v: v, {"M": "jacobi"}, TypeError, "entries"),
        (aslinearoperator(ss.eye(4, 3).to_scipy()), {}, RuntimeError, "square"),
        (aslinearoperator(1j * ss.eye(4).to_scipy()), {}, RuntimeError, "complex"),
        (lambda v: v, {"M": aslinearoperator(ss.eye(3).to_scipy())}, RuntimeError, "A's shape"),
    ],
)
def test_bad_operators(A, options, error, message):
    with pytest.raises(error, match=message):
        cg(A, dense(4), **options)
