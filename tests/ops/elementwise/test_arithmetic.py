import operator

import pytest
import torch
from oracle import DTYPES, FORMATS, HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse

import sparsum as ss

OPERATORS = [operator.add, operator.sub, operator.mul]


@pytest.mark.parametrize("function", OPERATORS)
@pytest.mark.parametrize("other", FORMATS)
@pytest.mark.parametrize("fills", [(0, 0), (0, 2), (-1, 3)])
def test_two_sparse_operands(backend, format, function, other, fills):
    A, B = sparse(5, 6, format=format, fill=fills[0]), sparse(5, 6, format=other, fill=fills[1])
    assert check(function, A, B, is_sparse=True).format == format
    check(function, A, A * 2, is_sparse=True)
    gradcheck(function, A, B)


SHAPES = [
    ((4, 5), (5,)),
    ((4, 1), (1, 5)),
    ((1, 5), (4, 5)),
    ((2, 1, 4), (3, 1)),
    ((), (3, 2)),
    ((), ()),
    ((0, 3), (3,)),
]


@pytest.mark.parametrize("function", OPERATORS)
@pytest.mark.parametrize("shapes", SHAPES)
def test_broadcasting(format, function, shapes):
    for density in (0, 0.6, 1):
        A, B = (sparse(*shape, format=format, density=density) for shape in shapes)
        check(function, A, B, is_sparse=True)
        check(function, A, dense(*shapes[1]), is_sparse=function is operator.mul)
        check(function, dense(*shapes[0]), B, is_sparse=function is operator.mul)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_promote_as_dense_ones_do(backend, format, dtype):
    A = sparse(4, 5, format=format, dtype=dtype)
    others = [sparse(4, 5, format=format, dtype=dtype), sparse(5, dtype=torch.int16), sparse(), dense(), 2, 0.5, True]
    for other in others:
        check(operator.add, A, other, gradient=False)
        check(operator.mul, other, A, gradient=False)
    check(lambda A: A / 2, A, is_sparse=True)
    for dim in (None, 0, 1):
        check(lambda A, dim=dim: A.sum(dim), A, is_sparse=False)


def test_an_unstored_zero_annihilates(format):
    A = ss.asarray([[2.0, 0], [0, 0]], format=format)
    assert_equals_dense(A * torch.inf, torch.tensor([[torch.inf, 0], [0, 0]]))
    assert_equals_dense(A / A.sum(1, keepdim=True), torch.tensor([[1.0, 0], [0, 0]]))
    assert_equals_dense(A * ss.asarray([[1, torch.nan], [0, 0]]), A.to_dense())


@pytest.mark.parametrize("fill", [0, 1.5, float("inf")])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((4, 5), 0), ((4, 5), -1), ((4, 5), (0, 1)), ((3, 4, 2), 1), ((3, 4, 2), (2, 0)), ((3, 0, 2), 1), ((), 0)],
)
def test_sums(backend, format, shape, dim, keepdim, fill):
    A = sparse(*shape, format=format, fill=fill, density=0.7)
    check(lambda A: A.sum(dim, keepdim=keepdim), A, is_sparse=len(shape) == 3 and dim == 1)
    if fill != float("inf") and A.nnz:
        gradcheck(lambda A: A.sum(dim) * A.sum(dim), A)


def test_transposes(format):
    assert check(lambda A: A.T, sparse(3, 4, format=format)).format == {"csr": "csc", "csc": "csr"}.get(format, format)
    check(lambda A: A.permute(2, 0, 1).mT, sparse(2, 3, 4), is_sparse=True)
    gradcheck(lambda A: A.T * A, sparse(4, 4, format=format))


def test_huge_operands_stay_sparse(format):
    def function(A, B, row, scale):
        return ((A + B.T - 1).sum(0) + (A * B * row * scale[:, None] / 3).sum(1)).sum()

    check_stays_sparse(function, huge(format=format), huge(), huge(HUGE), dense(HUGE).requires_grad_())


def test_a_dense_result_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="8,000,000,000,000 bytes"):
        huge() + dense(HUGE)


@pytest.mark.host
def test_mismatched_operands(format):
    A = sparse(2, 3, format=format)
    with pytest.raises(RuntimeError, match=r"\(2, 3\) and \(3, 2\)"):
        A + A.T
    with pytest.raises(RuntimeError, match="cpu and meta"):
        A * torch.ones(3, device="meta")
    with pytest.raises(TypeError, match="unsupported operand"):
        A - "text"
