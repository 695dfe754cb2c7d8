import functools
import math

import pytest
import torch
from oracle import HUGE, check, check_stays_sparse, dense, gradcheck, huge, sparse

from sparsum._ops.reduce import cdist

ORDERS = [0, 0.5, 1, 2, 3, math.inf]


def distances(p):
    return functools.partial(torch.cdist, p=p, compute_mode="donot_use_mm_for_euclid_dist")


@pytest.mark.parametrize("p", ORDERS)
def test_equals_dense(format, p):
    A = sparse(4, 6, format=format)
    ties = A.with_values(A.values().sign())
    for pair in [
        (A, sparse(5, 6)),
        (A, A),
        (A, dense(3, 6)),
        (dense(2, 3, 6), A),
        (A + 1, sparse(3, 6, fill=-2)),
        (ties, ties.flip(1)),
        (sparse(2, 1, 3, 6), sparse(3, 2, 6)),
        (A, sparse(0, 6)),
    ]:
        check(distances(p), *pair, is_sparse=False)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e6), (torch.float64, 1e12)])
def test_near_rows_do_not_cancel(dtype, mean):
    A = sparse(5, 9, dtype=dtype)
    A, B = A.with_values(A.values() + mean), A.with_values(A.values() * 1.5 + mean)
    check(distances(2), A, B)
    check(distances(2), A, B.to_dense())
    assert not torch.cdist(A, A).diagonal().any()


@pytest.mark.parametrize("p", [1, 2, 3])
def test_derivatives_over_several_tiles(p, monkeypatch):
    monkeypatch.setattr(cdist, "TILE_ENTRIES", 1)
    A = sparse(3, 4, density=0.9)
    gradcheck(distances(p), A.with_values(A.values() + 9), dense(3, 4) + 9)


def test_derivatives_keep_no_differences():
    A, saved = sparse(30, 200, format="csr").requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        torch.cdist(A, A, 3)
    assert 0 < max(saved) <= A.nnz


@pytest.mark.parametrize("p", [1, 2])
def test_huge(p):
    check_stays_sparse(distances(p), *(huge(rows, HUGE**2, format="csr", entries=200) for rows in (20, 30)))
    with pytest.raises(MemoryError, match="dense result"):
        torch.cdist(huge(), huge(), p)


@pytest.mark.parametrize(
    ("other", "p", "cause"), [((3, 5), 2, "number of columns"), ((4,), 2, "at least 2D"), ((3, 4), -1, "non-negative")]
)
def test_bad_arguments(other, p, cause):
    with pytest.raises(RuntimeError, match=cause):
        torch.cdist(sparse(3, 4), sparse(*other), p)
