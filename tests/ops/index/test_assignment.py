"""Assignment, and the functions that write by index, against dense torch."""

import math

import pytest
import torch
from oracle import DTYPES, HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse
from subscripts import HIGHER_KEYS, MATRIX_KEYS, ROWS, S, t


def assigning(key):
    def assign(x, value):
        x = x.clone()
        x[key] = value
        return x

    return assign


def check_values(key, A):
    offsets = torch.arange(A.numel()).view(A.shape)[key]
    # Where a position is named twice, dense torch gives the gradient to the overwritten value too.
    shape, distinct, fill = offsets.shape, len(offsets.unique()) == offsets.numel(), A.fill_value
    values = [fill, 7, dense(*shape), dense(*shape[-1:]), sparse(*shape, fill=fill), sparse(*shape[-1:], fill=fill)]
    for value in values:
        assert check(assigning(key), A, value, is_sparse=True, gradient=distinct).format == A.format


@pytest.mark.parametrize("key", [key for key, _ in MATRIX_KEYS], ids=str)
def test_matrix_subscripts(key, format):
    check_values(key, sparse(5, 6, format=format, fill=2 * (format == "csc")))


@pytest.mark.parametrize("key", HIGHER_KEYS, ids=str)
def test_subscripts_at_higher_rank(key):
    check_values(key, sparse(4, 4, 4, 4, fill=math.nan))


@pytest.mark.parametrize("key", [..., None, True, False])
def test_no_dimensions(key):
    check_values(key, sparse(density=1))
    check_values(key, sparse(density=0))


@pytest.mark.host
def test_negative_steps_follow_numpy(format):
    A, value = sparse(5, 6, format=format), sparse(3, 2)
    expected = A.to_dense().numpy()
    A[::-2, 4:0:-3], expected[::-2, 4:0:-3] = value, value.to_dense().numpy()
    assert_equals_dense(A, t(expected))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    for value in (0, 1, dense(6, dtype=torch.int64), sparse(1, 1, 6, dtype=torch.int64)):
        check(assigning(1), sparse(5, 6, format="csr", dtype=dtype), value)


TWO = t([3, 0])
WRITES = {
    "+= on an element": lambda x, v: x.__setitem__((1, 2), x[1, 2].__iadd__(v[0, 0])),
    "*= on rows": lambda x, v: x.__setitem__(TWO, x[TWO].__imul__(2)),
    "overlapping shift": lambda x, v: x.__setitem__(S[1:], x[:-1].clone()),
    "everything, another fill": lambda x, v: x.__setitem__(S[:], v[0] + 1),
    "mask": lambda x, v: x.__setitem__(x > 0, 5),
    "mask to zero": lambda x, v: x.__setitem__(x < 0.5, 0),
    "mask with a true fill": lambda x, v: x.__setitem__(x == 0, 5),
    "mask with values": lambda x, v: x.__setitem__(x > 0, x[x > 0] ** 2),
    "index_put_": lambda x, v: x.index_put_((TWO,), v),
    "index_put_, accumulating": lambda x, v: x.index_put_((t([1, 1]),), v, accumulate=True),
    "index_fill_": lambda x, v: x.index_fill_(1, ROWS, 4),
    "index_copy_": lambda x, v: x.index_copy_(0, TWO, v),
    "index_add_": lambda x, v: x.index_add_(0, t([1, 1]), v, alpha=2),
    "scatter_": lambda x, v: x.scatter_(0, t([[1, 4], [0, 2]]), v[:, :2]),
    "scatter_, a number": lambda x, v: x.scatter_(1, t([[1, 4], [0, 0]]), 3),
    "scatter_add_": lambda x, v: x.scatter_add_(1, t([[1, 4], [0, 0]]), v[:, :2]),
    "put_": lambda x, v: x.put_(t([-1, 3]), v[:, 0]),
    "masked_scatter_": lambda x, v: x.masked_scatter_(torch.arange(6) % 3 == 0, v),
    "select_scatter": lambda x, v: x.copy_(x.select_scatter(v[0], 0, 2)),
    "slice_scatter": lambda x, v: x.copy_(x.slice_scatter(v, 0, 1, 5, 2)),
    "fill_diagonal_": lambda x, v: x.fill_diagonal_(3),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes(name, format):
    def write(x, value):
        WRITES[name](x := x.clone(), value)
        return x

    A, value = sparse(5, 6, format=format), sparse(2, 6, format=format)
    check(write, A, value, is_sparse=True)
    check(write, A.to_dense(), value, is_sparse=False)
    if name not in ("everything, another fill", "mask with a true fill"):
        check(write, A, value.to_dense(), is_sparse=True)


def test_a_sparse_mask_on_a_dense_tensor(format):
    check(lambda x, A: assigning(A > 0)(x, 3), dense(5, 6), sparse(5, 6, format=format), gradient=False)


@pytest.mark.parametrize("shape", [(7, 2), (2, 7), (3, 3, 3), (0, 3)], ids=str)
@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal(shape, wrap, format):
    for number in (0, 4):
        check(lambda x, n=number: x.clone().fill_diagonal_(n, wrap), sparse(*shape, format=format), gradient=False)


def test_higher_derivatives(format):
    for value in (dense(2, 6), sparse(2, 6)):
        gradcheck(assigning(TWO), sparse(5, 6, format=format), value)


def test_which_entries_are_stored(format):
    A = sparse(5, 6, format=format)
    alias, before = A.detach(), A.indices()
    A[1:3] = 0
    assert torch.equal(A.indices(), before)
    A[0], A[1] = torch.zeros(6), sparse(6, density=0)
    assert (alias[0].nnz, alias[1].nnz) == (6, 0)


EVERY_OTHER = torch.arange(0, HUGE, 2)


@pytest.mark.host
@pytest.mark.parametrize("key", [S[:], S[:, 3], S[1:, ::2], S[EVERY_OTHER[:, None], EVERY_OTHER]], ids=range(4))
def test_assigning_the_fill_stores_nothing(key, format):
    A = huge(format=format)
    assert assigning(key)(A, 0).nnz == A.nnz
    check_stays_sparse(lambda x: assigning(key)(x, 0) + x, A)


def test_stays_sparse(format):
    A = huge(format=format)
    check_stays_sparse(assigning(S[1:, 1:]), A, huge(HUGE - 1, HUGE - 1))
    check_stays_sparse(assigning(A < 1), A, 0)
    check_stays_sparse(lambda x: x.clone().fill_diagonal_(0).index_add(0, TWO, x[TWO]), A)
    with pytest.raises(MemoryError):
        assigning(S[1:])(A, 1)


BAD = [
    *(lambda x, key=key: x.__setitem__(key, 1) for key in [5, [9], S[0, 0, 0], S[:, :, :], t([True])]),
    *(lambda x, v=v: x.__setitem__(0, v) for v in [dense(5), dense(2, 6), [1] * 6, 1j, "one"]),
    lambda x: x.__setitem__([0], t([1])),
    lambda x: x.index_put_((t([0]),), t(1)),
    lambda x: x.index_fill_(0, t([5]), 1),
    lambda x: x.index_copy_(0, t([-1]), dense(1, 6)),
    lambda x: x.index_copy_(0, t([0]), dense(2, 6)),
    lambda x: x.index_add_(0, t([0]), dense(1, 5)),
    lambda x: x.scatter_(0, t([[5]]), 1),
    lambda x: x.scatter_(0, t([[0, 1]]), dense(1, 1)),
    lambda x: x.put_(t([0]), dense(2)),
    lambda x: x.masked_scatter_(t(True), dense(2)),
    lambda x: x.slice_scatter(dense(6), 0, 0, 1),
    lambda x: x.requires_grad_().__setitem__(0, 1),
]


@pytest.mark.parametrize("call", BAD)
def test_bad_input_raises_as_dense_does_and_changes_nothing(call, format):
    A = sparse(5, 6, format=format)
    before = A.to_dense()
    with pytest.raises((IndexError, RuntimeError, TypeError)) as expected:
        call(before.clone())
    with pytest.raises(expected.type):
        call(A)
    assert_equals_dense(A.detach(), before)


def test_what_cannot_stay_sparse_raises():
    A = sparse(5, 6)
    with pytest.raises(ValueError, match="two fills"):
        A[0] = sparse(6, fill=1)
    with pytest.raises(NotImplementedError, match="to_dense"):
        A.scatter(0, t([[0]]), 2, reduce="multiply")
