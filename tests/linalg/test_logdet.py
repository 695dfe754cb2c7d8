"""Determinants, entries of the inverse, and samples."""

import math

import pytest
import torch
from oracle import HUGE, check, dense, gradcheck
from systems import definite, general, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg._direct import determinant

doubles = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
kinds = pytest.mark.parametrize("build", [definite, general])


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(determinant, "BLOCK_ELEMENTS", 24)


def inverse_on(A):
    """A function of sparse or dense matrices that gives their inverse on A's pattern."""
    mask = A.to_dense() != 0
    return lambda X: ss.linalg.factorize(X).selected_inverse() if isinstance(X, ss.SparseTensor) else X.inverse() * mask


@kinds
@doubles
def test_values_and_gradients_are_dense_torchs(build, dtype, format):
    A = build(7, format, dtype)
    check(torch.logdet, A)
    check(lambda A: torch.linalg.slogdet(-A).logabsdet, A)
    check(lambda A: A.flip(0).slogdet(), A, gradient=dtype.is_complex)
    check(lambda X: ss.linalg.factorize(X).logdet() if isinstance(X, ss.SparseTensor) else X.logdet(), A)
    check(inverse_on(A), A, is_sparse=True)


@kinds
@doubles
def test_first_second_and_forward_derivatives(build, dtype):
    A = build(5, "csc", dtype)
    gradcheck(torch.logdet, A)
    gradcheck(inverse_on(A), A)


@kinds
def test_torch_func(build):
    A = build(4)
    stacked = torch.stack([A.values(), 2 * A.values()])

    def transformed(convert):
        def loss(values):
            return torch.logdet(convert(A.with_values(values)))

        return torch.func.vmap(torch.func.grad(loss))(stacked), torch.func.hessian(loss)(stacked[0])

    assert_close(transformed(lambda A: A), transformed(lambda A: A.to_dense()))


def test_signs_batches_and_singular_matrices():
    A = general(6)
    for rows in [torch.randperm(6) for _ in range(6)]:
        check(torch.linalg.slogdet, A[rows], gradient=False)
    assert torch.logdet(A[[1, 0, 2, 3, 4, 5]]).isnan()
    for batch in [torch.stack([A, 2 * A]), torch.stack([A, definite(6)])[None], torch.stack([A, A])[:0]]:
        check(torch.logdet, batch, gradient=bool(len(batch)))
    for singular in [A * 0, ss.zeros((3, 3), dtype=A.dtype), ss.asarray([[1.0, 2], [2, 4]])]:
        assert [x.item() for x in torch.linalg.slogdet(singular)] == [0, -math.inf]
        torch.logdet(singular.requires_grad_()).backward()
        assert singular.grad.values().isnan().all()
    empty = ss.linalg.cholesky(A[:0, :0])
    assert (empty.logdet(), empty.selected_inverse().shape, empty.correlate(dense(0)).shape) == (0, (0, 0), (0,))


def test_a_large_gradient_is_sparse_or_refused(monkeypatch):
    size = HUGE // 10
    A = ss.diags([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size), dtype=torch.float64).requires_grad_()
    value = torch.logdet(A)
    (gradient,) = torch.autograd.grad(value, A, create_graph=True)
    places = torch.arange(1, size + 1, dtype=A.dtype)
    assert value.item() == pytest.approx(math.log(size + 1), rel=1e-6)
    assert_close(gradient.diagonal(), places * places.flip(0) / (size + 1), rtol=1e-5, atol=0)
    monkeypatch.setattr(determinant, "MOST_WORK", size**2)
    for loss in (gradient.values().sum(), torch.linalg.slogdet(-A).logabsdet):
        with pytest.raises(NotImplementedError, match="a solve for each"):
            loss.backward()


@doubles
def test_samples_have_the_inverse_as_their_covariance(dtype, format):
    A = definite(7, format, dtype)
    factors, unit = ss.linalg.cholesky(A), torch.eye(7, dtype=dtype)
    root = factors.correlate(unit)
    assert_close(root @ root.mH, A.to_dense().inverse())
    assert_close(torch.func.vmap(factors.correlate)(unit), root.T)
    gradcheck(factors.correlate, dense(7, dtype=dtype))


def test_zero_gradients_that_have_no_memory():
    A, z = poisson(3).requires_grad_(), dense(9, 1).requires_grad_()
    factors = ss.linalg.cholesky(A)
    for result, leaf in [(factors.solve(z), z), (factors.correlate(z), z), (factors.selected_inverse().values(), A)]:
        assert not torch.autograd.grad(result.sgn().sum(), leaf, retain_graph=True)[0].any()


def test_correlate_refuses_what_it_cannot_do():
    A, z = poisson(3).requires_grad_(), dense(9).requires_grad_()
    sample = ss.linalg.cholesky(A).correlate(z)
    (of_z,) = torch.autograd.grad(sample.sum(), z, create_graph=True)
    for result in (sample, of_z):
        with pytest.raises(NotImplementedError, match="no derivative in A"):
            result.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative in A"):
        torch.func.jacfwd(lambda v: ss.linalg.cholesky(A.with_values(v)).correlate(z))(A.values().detach())
    with pytest.raises(LinAlgError, match="factored by LU"):
        ss.linalg.factorize(-A).correlate(z)
    with pytest.raises(RuntimeError, match=r"z has \(8,\)"):
        ss.linalg.cholesky(A).correlate(z[:8])
