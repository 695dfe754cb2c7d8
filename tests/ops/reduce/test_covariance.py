import math

import pytest
import torch
from oracle import HUGE, check, check_stays_sparse, dense, gradcheck, huge, sparse
from torch.testing import assert_close

import sparsum as ss


def uneven(format, dtype=torch.float64, fill=0):
    """Rows from empty to full."""
    mask = ss.asarray(torch.rand(6, 12) < torch.linspace(0, 1, 6)[:, None], format=format)
    return mask.with_values(dense(mask.nnz, dtype=dtype), fill_value=fill)


@pytest.mark.parametrize("fill", [0, 2.5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_equals_dense(format, dtype, fill):
    A, counts = uneven(format, dtype, fill), torch.randint(4, (12,))
    weights = torch.rand(12, dtype=torch.float64) ** 8 + 0.01
    check(torch.cov, A, is_sparse=False)
    check(torch.corrcoef, A[2:], is_sparse=False)
    check(lambda A: A.cov(correction=0, fweights=counts), A)
    check(lambda A, w: A.cov(aweights=w), A, weights)
    check(lambda A, w: A.cov(correction=2, fweights=counts, aweights=w), A, weights)
    check(lambda A: (A.cov(), A.corrcoef()), A[3])


@pytest.mark.parametrize(("dtype", "fill"), [(torch.int64, 1), (torch.float32, 0), (torch.float64, -math.inf)])
def test_dtypes_and_an_infinite_fill(dtype, fill):
    check(lambda A: (A.cov(), A.corrcoef()), uneven("csr", dtype, fill), gradient=False)


@pytest.mark.parametrize("fill", [0, 1e9])
def test_large_means_do_not_cancel(format, fill):
    A = uneven(format)
    check(torch.cov, A.with_values(A.values() + 1e9, fill_value=fill), gradient=False, rtol=1e-5, atol=1e-6)


def test_few_entries_with_nearly_all_the_weight():
    D, weights = torch.zeros(3, 200, dtype=torch.float64), torch.full((200,), 1e-20, dtype=torch.float64)
    D[:2, 50:55], D[1, 7], D[2, 52:60], weights[50:55] = dense(2, 5) + 1e8, 3, 1, 1
    assert_close(ss.asarray(D).cov(aweights=weights), D.cov(aweights=weights), rtol=1e-6, atol=1e-7)


def test_derivatives():
    gradcheck(lambda A, w: A.cov(aweights=w) + A.corrcoef(), uneven("csr")[2:].clone(), dense(12).abs() + 0.1)


def test_huge(format):
    check_stays_sparse(torch.corrcoef, huge(50, HUGE**2 if format != "csc" else HUGE, format=format))
    with pytest.raises(MemoryError, match="dense result"):
        huge(format=format).cov()


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="two or fewer"):
        sparse(2, 3, 4).cov()
    with pytest.raises(RuntimeError, match="fweights"):
        sparse(2, 3).cov(fweights=torch.ones(4, dtype=torch.int64))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        sparse(2, 3).cov(correction=3)
