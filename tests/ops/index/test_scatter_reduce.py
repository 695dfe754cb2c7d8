import pytest
import torch
from oracle import HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_equals_dense(format, reduce, include_self):
    index = torch.randint(4, (6, 4))

    def scatter(A, src):
        return A.scatter_reduce(0, index, src, reduce, include_self=include_self)

    check(scatter, sparse(4, 5, format=format), sparse(6, 4), is_sparse=True)
    check(scatter, sparse(4, 5, format=format, fill=2), dense(6, 4), is_sparse=True)
    check(scatter, -sparse(4, 5, format=format, dtype=torch.int64), dense(7, 5, dtype=torch.int64))
    check(scatter, sparse(4, 5, format=format).sign(), dense(6, 4).sign())
    check(scatter, dense(4, 5), sparse(6, 4, format=format), is_sparse=False)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_derivatives_and_huge(reduce):
    index = torch.randint(3, (2, 4))
    gradcheck(lambda A, src: A.scatter_reduce(1, index, src, reduce), sparse(3, 3), dense(2, 4))
    check_stays_sparse(lambda A, src: A.scatter_reduce(1, index * (HUGE // 3), src, reduce), huge(), huge())


def test_in_place(format):
    A, index, src = sparse(3, 4, format=format), torch.randint(3, (5, 4)), dense(5, 4)
    expected = A.to_dense().scatter_reduce(0, index, src, "amax")
    assert A.scatter_reduce_(0, index, src, "amax") is A
    assert A.format == format
    with pytest.raises(RuntimeError, match="reduce argument"):
        A.scatter_reduce_(0, index, src, "median")
    with pytest.raises(RuntimeError, match="out of bounds"):
        A.scatter_reduce_(0, index + 3, src, "sum")
    assert_equals_dense(A, expected)
