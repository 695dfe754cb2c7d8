"""exp(A) b, against the dense exponential."""

import pytest
import torch
from oracle import HUGE, check_stays_sparse, dense, gradcheck, sparse
from scipy.sparse.linalg import aslinearoperator
from systems import bar, poisson
from torch.linalg import LinAlgError, matrix_exp
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import _operator, expm_multiply
from sparsum.linalg._iterative.expm import _planned


def star(n):
    spokes = ss.coo_tensor([[0] * (n - 1), list(range(1, n))], torch.ones(n - 1).double(), (n, n))
    return spokes + spokes.T


MATRICES = {
    "heat": lambda: -10 * poisson(5),
    "wave": lambda: 10j * poisson(5),
    "general": lambda: 3 * sparse(20, 20),
    "nilpotent": lambda: 30 * sparse(6, 6).triu(1),
    "hub": lambda: star(200),
    "zero": lambda: 0 * bar(3),
    "scalar": lambda: -5 * ss.eye(3).double(),
}


@pytest.mark.host
@pytest.mark.parametrize("build", MATRICES.values(), ids=MATRICES)
def test_values_are_the_dense_exponentials(build):
    A = build()
    b, single = dense(len(A), 2, dtype=A.dtype), torch.complex64 if A.is_complex() else torch.float32
    expected = matrix_exp(A.to_dense()) @ b
    for operator in (A, lambda v: A @ v, aslinearoperator(A.to_scipy())):
        assert (expm_multiply(operator, b) - expected).norm() < 1e-11 * expected.norm()
    assert (expm_multiply(A.to(single), b[:, 0].to(single)) - expected[:, 0]).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e-36), (torch.complex64, 1e-36), (torch.float32, 1e33), (torch.float64, 1e-303)],
)
def test_the_size_of_b_costs_no_accuracy(dtype, size):
    A, b = 10 * (bar(20).triu(1) - bar(20).tril(-1)), dense(20)
    found, expected = expm_multiply(A.to(dtype), (size * b).to(dtype)), matrix_exp(A.to_dense()) @ b
    assert (found.real.double() / size - expected).norm() < (
        1e-11 if dtype == torch.float64 else 2e-5
    ) * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_second_and_forward_derivatives(dtype):
    gradcheck(expm_multiply, sparse(3, 3, dtype=dtype, density=0.7) / 10, dense(3, dtype=dtype))


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("scale", [0, 1])
def test_gradients_over_several_steps_even_where_b_needs_no_term(as_function, scale):
    A, b, weights = (-12 * bar(6)).requires_grad_(), (scale * dense(6)).requires_grad_(), dense(6)
    results = expm_multiply((lambda v: A @ v) if as_function else A, b), matrix_exp(A.to_dense()) @ b
    for found, expected in zip(*(torch.autograd.grad(x, (A, b), weights) for x in results), strict=True):
        assert_close(found.to_dense(), expected.to_dense(), rtol=1e-8, atol=1e-13)


def test_a_hub_costs_steps_by_its_eigenvalue_and_not_by_its_degree():
    A = _operator.linear_map("expm_multiply", star(2000))
    assert _planned(A, A.product())[1] <= 10


def test_one_vector_is_kept_for_each_step():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        expm_multiply((-12 * bar(6)).requires_grad_(), dense(6))
    assert saved.count((6,)) == 3


def test_nothing_densifies():
    check_stays_sparse(expm_multiply, (bar(HUGE // 10) / 1e4).requires_grad_(), dense(HUGE // 10).requires_grad_())


@pytest.mark.parametrize(
    ("A", "b", "error", "message"),
    [
        (100 * ss.eye(3), torch.ones(3), LinAlgError, "overflows"),
        (1e20 * bar(3).float(), torch.ones(3), LinAlgError, "steps"),
        (ss.diags(torch.full((3,), torch.nan)), torch.ones(3), ValueError, "A holds NaN"),
        (lambda v: v * torch.nan, torch.ones(3), ValueError, "A holds NaN"),
        (ss.eye(3), torch.ones(3) / 0, ValueError, "b holds NaN"),
        (ss.eye(3, 2), torch.ones(3), RuntimeError, "square"),
        (lambda v: v.detach(), torch.ones(3, requires_grad=True), NotImplementedError, "autograd"),
    ],
)
def test_bad_input(A, b, error, message):
    with pytest.raises(error, match=message):
        expm_multiply(A, b)
