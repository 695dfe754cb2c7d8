"""Least squares, against the dense pseudo-inverse and SciPy."""

from unittest.mock import Mock

import pytest
import scipy.sparse.linalg
import torch
from oracle import HUGE, dense, sparse
from systems import poisson
from torch.autograd import grad
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import lsmr


def shortest(A, b, damp=0):
    A = A.to_dense()
    return torch.linalg.pinv(torch.cat([A, damp * torch.eye(A.shape[1]).to(A)]), rtol=1e-10)[:, : len(A)] @ b


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
@pytest.mark.parametrize("damp", [0, 0.5])
@pytest.mark.parametrize(("format", "dtype", "columns"), [("csc", torch.float64, ()), ("coo", torch.complex128, (3,))])
def test_values_and_gradients_are_the_pseudo_inverses(shape, damp, dtype, columns, format):
    A = ss.asarray(sparse(*shape, dtype=dtype) + ss.eye(*shape), format=format).requires_grad_()
    b, weights = dense(shape[0], *columns, dtype=dtype).requires_grad_(), dense(shape[1], *columns, dtype=dtype)
    results = lsmr(A, b, damp=damp, rtol=1e-12), shortest(A, b, damp)
    assert_close(*results)
    for found, expected in zip(*(grad(x, (A, b), weights) for x in results), strict=True):
        assert_close(found.to_dense(), expected.to_dense())


def test_a_rectangular_function_of_low_rank_with_a_guess():
    inputs, x0 = [dense(*shape).requires_grad_() for shape in [(6, 2), (2, 4), (6,)]], dense(4)

    def solution(left, right, b):
        return lsmr(lambda v: left @ (right @ v), b, x0=x0, rtol=1e-12)

    A = inputs[0] @ inputs[1]
    assert_close(solution(*inputs), x0 + shortest(A, inputs[2] - A @ x0))
    assert torch.autograd.gradcheck(solution, inputs, fast_mode=True, check_forward_ad=True)


@pytest.mark.host
def test_as_few_products_as_scipy():
    S, b = ss.asarray(torch.cat([poisson(10), ss.eye(100).double()])).to_scipy(), dense(200)
    apply = Mock(side_effect=S.dot)
    x = lsmr(scipy.sparse.linalg.LinearOperator(S.shape, apply, S.T.dot, dtype=S.dtype), b, rtol=1e-8)
    theirs, _, count, *_ = scipy.sparse.linalg.lsmr(S, b.numpy(), atol=1e-9, btol=1e-9)
    assert_close(x, torch.from_numpy(theirs), rtol=0, atol=1e-6)
    assert apply.call_count <= count + 6


@pytest.mark.parametrize("misfit", [0, 1e-4, 1])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_default_succeeds_in_single_precision(misfit, scale):
    A = sparse(200, 30) + ss.eye(200, 30)
    b = A @ dense(30, 2) + misfit * dense(200, 2)
    assert_close(lsmr((A * scale).float(), b.float()).double() * scale, shortest(A, b), rtol=0, atol=1e-3)


def test_empty_and_zero_operands():
    A = sparse(4, 3)
    for matrix, b in [(A, dense(4, 0)), (A, 0 * dense(4)), (0 * A, dense(4)), (A[:0], dense(0)), (A[:, :0], dense(4))]:
        assert_close(lsmr(matrix, b), b.new_zeros(matrix.shape[1], *b.shape[1:]))


def test_nothing_densifies():
    A = ss.diags([50.0, -1], offsets=[0, -1], shape=(HUGE // 10 + 1, HUGE // 10), dtype=torch.float64)
    b = dense(len(A))
    x = lsmr(A.requires_grad_(), b, rtol=1e-3)
    (slope,) = grad(x.square().sum(), A)
    assert_close((slope * A).sum(), -2 * x.square().sum(), rtol=1e-2, atol=0)  # Doubling A halves x.


def test_failure_gives_the_cause_and_the_last_iterate():
    A, b = poisson(10)[:, :80], dense(100)
    with pytest.raises(LinAlgError, match=r"after 3 iterations.*normal equations.*maxiter") as caught:
        lsmr(A, b, maxiter=3)
    assert_close(caught.value.residuals, (b - A @ caught.value.x).norm())
    with pytest.raises(LinAlgError, match=r"stalled.*float32"):
        lsmr(A[:, :10].float(), b.float(), rtol=1e-12, maxiter=10**9)


@pytest.mark.parametrize(
    ("scale", "options", "error", "message"),
    [
        (1, {"damp": -1}, ValueError, "damp"),
        (1, {"x0": torch.ones(4).double()}, RuntimeError, "x0"),
        (1, {"x0": torch.ones(3, 2).double()}, RuntimeError, "x0"),
        (torch.nan, {}, ValueError, "A holds NaN"),
    ],
)
def test_bad_input(scale, options, error, message):
    A = ss.eye(4, 3).double()
    with pytest.raises(error, match=message):
        lsmr(A.with_values(A.values() * scale), dense(4), **options)
