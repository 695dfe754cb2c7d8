"""svd_lowrank and pca_lowrank draw dense torch's random numbers, so one seed must give its factors."""

import pytest
import torch
from oracle import HUGE, check, dense, gradcheck, huge, sparse
from torch.testing import assert_close

import sparsum as ss

FUNCTIONS = [torch.svd_lowrank, torch.pca_lowrank]


def reconstruction(function, **options):
    """The product of the factors, in which their arbitrary signs cancel, then what else can be compared."""

    def run(A, *M):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            U, S, V = function(A, **options, **({"M": M[0]} if M else {}))
        return (U * S.unsqueeze(-2)) @ V.mH, S, U.abs(), V.abs()

    return run


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(14, 9), (9, 14), (9, 9), (2, 12, 9), (2, 9, 12)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_factors_and_gradients_equal_dense(function, shape, dtype, format):
    check(reconstruction(function), sparse(*shape, format=format, dtype=dtype), is_sparse=False)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (torch.svd_lowrank, {"q": None, "niter": None}),
        (torch.svd_lowrank, {"q": 3, "niter": 0}),
        (torch.pca_lowrank, {"q": 2, "niter": 5}),
        (torch.pca_lowrank, {"q": 0}),
        (torch.pca_lowrank, {"center": False}),
    ],
)
def test_options(function, options):
    A = sparse(14, 9, format="csr")
    check(reconstruction(function, **options), A, gradient=False)
    check(reconstruction(function, **options), A.float(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(14, 9), (9, 14)])
@pytest.mark.parametrize("make", [dense, sparse])
def test_an_offset_of_any_shape_that_broadcasts(shape, make):
    rows, columns = shape
    for offset in [shape, (1, columns), (rows, 1), (columns,), ()]:
        check(reconstruction(torch.svd_lowrank), sparse(*shape), make(*offset))
    check(reconstruction(torch.svd_lowrank), dense(*shape), sparse(*shape))


def test_singular_values_have_second_derivatives():
    gradcheck(lambda A: reconstruction(torch.pca_lowrank, q=3)(A)[1], sparse(8, 6, format="csr"))


def top_values(function, A, **options):
    torch.manual_seed(1)
    return function(A, q=2, niter=1, **options)[1]


def test_centring_forms_no_dense_matrix():
    size = HUGE // 5
    A = huge(size, size, format="csr")
    S = top_values(torch.pca_lowrank, A)
    S.sum().backward()
    assert torch.equal(A.grad.indices(), A.indices())
    means = A.detach().mean(0).expand(size, size)
    assert_close(top_values(torch.svd_lowrank, A.detach(), M=means), S.detach())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: torch.pca_lowrank(A, q=5), ValueError, "between 0 and 4"),
        (lambda A: torch.pca_lowrank(A, niter=-1), ValueError, "niter"),
        (lambda A: torch.pca_lowrank(A + 1), ValueError, "pca_lowrank needs a fill_value of 0"),
        (lambda A: torch.svd_lowrank(A, M=A + 1), ValueError, "svd_lowrank needs a fill_value of 0"),
        (lambda A: torch.svd_lowrank(A, M=dense(2, 6, 4)), RuntimeError, "does not broadcast"),
        (lambda A: torch.svd_lowrank(A[0]), ValueError, "needs a matrix"),
        (lambda A: torch.pca_lowrank(A.long()), RuntimeError, r"convert with .float\(\)"),
        (lambda A: torch.pca_lowrank(A * ss.eye(6, 4) * torch.nan), torch.linalg.LinAlgError, "non-finite"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(ss.asarray(dense(6, 4)))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused_with_a_remedy(function, dtype):
    with pytest.raises(NotImplementedError, match=r"\.float\(\)"):
        function(sparse(8, 7).to(dtype))
