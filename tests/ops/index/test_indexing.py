"""Subscripts and look-ups against dense torch."""

import numpy as np
import pytest
import torch
from oracle import (
    DTYPES,
    HUGE,
    assert_equals_dense,
    bytes_allocated,
    check,
    check_stays_sparse,
    dense,
    gradcheck,
    huge,
    sparse,
)
from subscripts import HIGHER_KEYS, MATRIX_KEYS, ROWS, S, t
from torch.nn import functional

import sparsum as ss


@pytest.mark.parametrize(("key", "is_sparse"), MATRIX_KEYS, ids=str)
def test_matrix_subscripts(key, is_sparse, format):
    for fill in (0, torch.nan):
        found = check(lambda x: x[key], sparse(5, 6, format=format, fill=fill), is_sparse=is_sparse)
    assert not is_sparse or found.format == (format if found.dim() == 2 else "coo")


@pytest.mark.parametrize("key", HIGHER_KEYS, ids=str)
def test_subscripts_at_higher_rank(key):
    check(lambda x: x[key], sparse(4, 4, 4, 4, fill=2))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0, 3), (3, 0)], ids=str)
def test_small_and_empty_shapes(shape, format):
    keys = (
        [..., None, True, False]
        + ([S[1:], [], S[..., ::2]] if shape else [])
        + ([-1, [0, 0]] if shape[:1] > (0,) else [])
    )
    for key in keys:
        check(lambda x, key=key: x[key], sparse(*shape, format=format, density=0.7))


@pytest.mark.host
@pytest.mark.parametrize(
    "key", [S[::-1], S[:, ::-1], S[3:0:-2, 4::-3], S[2, ::-1], S[::-1, [1, 1]], S[1:3:-1]], ids=str
)
def test_negative_steps_follow_numpy(key, format):
    A = sparse(5, 6, format=format)
    assert_equals_dense(A[key], t(A.to_dense().numpy()[key].copy()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype, format):
    for key in (ROWS, S[:, 1:4], S[ROWS, 1:4], 1, S[ROWS, ROWS]):
        check(lambda x, key=key: x[key], sparse(5, 6, format=format, dtype=dtype, fill=1))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_enough_entries_for_the_kernels(format):
    A, rows = sparse(150, 140, format=format), torch.randint(-140, 140, (300,))
    for key in (rows, S[:, rows], S[:, 30:90], S[30:90], S[rows, 30:90], S[30:90, rows]):
        check(lambda x, key=key: x[key], A)


FUNCTIONS = {
    "mask": lambda x: x[x > 0],
    "mask with a true fill": lambda x: x[x < 1],
    "mask of rows": lambda x: x[x[:, 0] > 0],
    "mask on a dense tensor": lambda x: (x.to_dense() + 1)[x > 0],
    "sparse index": lambda x: x[(x[0] > 0).long()],
    "select": lambda x: x.select(-1, -2),
    "select_copy": lambda x: torch.select_copy(x, 0, 1),
    "narrow": lambda x: x.narrow(1, -4, 4),
    "narrow from a tensor": lambda x: torch.narrow(x, 0, t(1), 2),
    "narrow_copy": lambda x: x.narrow_copy(0, 0, 5).mul_(2),
    "index_select": lambda x: x.index_select(1, t([5, 0, 0])),
    "index_select of one": lambda x: torch.index_select(x, dim=0, index=t(2)),
    "gather": lambda x: x.gather(1, t([[5, 0, 0], [1, 2, 3]])),
    "take": lambda x: x.take(t([[29, -30], [7, 7]])),
    "take_along_dim": lambda x: x.take_along_dim(t([[4, 0]]), 1),
    "take_along_dim, flat": lambda x: x.take_along_dim(t([[4, 20]])),
    "masked_select": lambda x: x.masked_select(x[0] > 0),
    "masked_select, dense mask": lambda x: x.masked_select(torch.arange(12).view(2, 1, 6) % 5 == 0),
    "masked_select, dense input": lambda x: x.to_dense()[0].masked_select(x <= 0),
    "nonzero": lambda x: (x * (x > 0)).nonzero(),
    "nonzero as a tuple": lambda x: torch.nonzero(x, as_tuple=True),
    "argwhere": torch.argwhere,
    "iteration": list,
    "in": lambda x: t([0 in x, 2 in x, 99 in x]),
    "embedding": lambda x: functional.embedding(t([[1, 4], [1, 0]]), x, padding_idx=-1),
}


@pytest.mark.parametrize("fill", [0, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, fill, format):
    check(FUNCTIONS[name], sparse(5, 6, format=format, fill=fill))


@pytest.mark.parametrize("key", [ROWS, S[:, 1:4], 2, S[ROWS[:, None], ROWS]], ids=str)
def test_higher_derivatives(key, format):
    gradcheck(lambda x: x[key], sparse(5, 6, format=format))


def test_under_torch_func(format):
    A = sparse(5, 6, format=format)

    def loss(values):
        B = A.with_values(values)
        return B[ROWS].sum() + B[:, 1:4].sum() + B[1, ROWS].sum()

    values = A.values().clone().requires_grad_()
    assert_equals_dense(torch.func.grad(loss)(A.values()), torch.autograd.grad(loss(values), values)[0])


BAD = [
    *(lambda x, key=key: x[key] for key in [5, -6, S[0, 0, 0], [5], S[:, t([-7])], t([0.0]), 1.0, S[::0], S[0.5:]]),
    *(lambda x, key=key: x[key] for key in [S[[0, 1], [0, 1, 2]], t([True]), t([2**40]), t([0], dtype=torch.int16)]),
    lambda x: x[x[:2] > 0],
    lambda x: x.select(2, 0),
    lambda x: x.narrow(0, 3, 3),
    lambda x: x.index_select(0, t([-1])),
    lambda x: x.index_select(1, t([6])),
    lambda x: x.index_select(0, t([[0]])),
    lambda x: x.gather(0, t([[5]])),
    lambda x: x.gather(0, t([0])),
    lambda x: x.take(t([30])),
    lambda x: x.take_along_dim(t([[0], [0]]), 1),
    lambda x: x.masked_select(x),
    lambda x: functional.embedding(t([-1]), x),
]


@pytest.mark.parametrize("call", BAD)
def test_bad_input_raises_as_dense_does(call, format):
    A = sparse(5, 6, format=format)
    with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as expected:
        call(A.to_dense())
    with pytest.raises(expected.type):
        call(A)


def test_results_share_nothing_and_views_refuse_writes(format):
    A = sparse(5, 6, format=format, density=1)
    before = A.to_dense()
    for view in (A[1], A[1:], A[:, 1:], A[None], A.narrow(0, 1, 2)):
        with pytest.raises(RuntimeError, match="clone"):
            view[0] = 1
        view._contents.values.zero_()
    for copy in (A[torch.arange(5)], A[:, torch.arange(6)], A[True], A.masked_select(t(True))):
        copy.zero_()
    assert_equals_dense(A, before)


MANY = torch.arange(0, HUGE, (HUGE - 1) // 49)


@pytest.mark.host
@pytest.mark.parametrize("key", [0, S[:, 0], S[1:, :-1], S[::-2, None], MANY, S[:, MANY], S[MANY, MANY]], ids=range(7))
def test_stays_sparse(key, format):
    check_stays_sparse(lambda x: x[key], huge(format=format))


def test_huge_masks_and_dimensions():
    A = huge(10**9, 10**9)
    check_stays_sparse(lambda x: x[x > 1], A)
    check_stays_sparse(lambda x: x[::-1][[-1, 5]][:, 1:], A)
    assert torch.equal(A.nonzero().T, A.indices())
    assert next(iter(A)).shape == (10**9,)
    everything = torch.arange(HUGE)
    for call in (lambda: A[A < 1], lambda: A[everything[:, None], everything]):
        with pytest.raises(MemoryError):
            call()


def test_a_data_set_reads_rows():
    A, y = sparse(5, 6, format="csr"), dense(5)
    rows = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(A, y), batch_size=None)
    assert_equals_dense(list(rows), list(zip(A.to_dense(), y, strict=True)))
    assert ss.asarray(A, index_dtype=torch.int64)[np.array([1, 1])].nnz == 2 * A[1].nnz


@pytest.mark.parametrize("fill", [0, 2])
@pytest.mark.parametrize("picked", [[0, 2, 3, 6], [4], [-3, -1], list(range(7)), [1, 1, 5], [5, 1], [-1, 3]])
def test_picking_along_either_dimension(picked, fill, format):
    """Rising picks, as from a mask, take a route of their own."""
    A, index = sparse(7, 7, format=format, fill=fill), torch.tensor(picked)
    for key in (index, torch.isin(torch.arange(7), index)):
        assert check(lambda A, key=key: A[:, key], A, is_sparse=True).format == format
        assert check(lambda A, key=key: A[key, :], A, is_sparse=True).format == format


PICKS = [3, S[:], S[2:3], S[1:], S[::2], t([4, 0, 0]), t([1, 3]), t([2, 4, 1]), t([True, False, True, True, False])]


@pytest.mark.parametrize("rows", PICKS, ids=str)
def test_every_pair_of_plain_picks(rows, format, backend):
    A = sparse(5, 5, format=format, fill=2)
    for columns in PICKS:
        if not (torch.is_tensor(rows) and torch.is_tensor(columns)) or A[rows].shape == A[columns].shape:
            check(lambda x, columns=columns: x[rows, columns], A)


@pytest.mark.parametrize("shape", [(1, 4), (4, 1)], ids=str)
def test_the_only_line_is_a_copy_too(shape, format):
    A = sparse(*shape, format=format, density=1)
    line = A[0] if shape[0] == 1 else A[:, 0]
    A.values().zero_()
    assert line.values().all()


LOOKUPS = {
    "element": lambda A: A[7, 9],
    "row": lambda A: A[7],
    "rows": lambda A: A[7:11, 5:],
    "pairs": lambda A: A[t([1, 70]), t([2, 3])],
    "diagonal": lambda A: A.diagonal(),
}


@pytest.mark.host
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_allocate_for_what_they_touch(name):
    A = sparse(300, 300, format="csr", density=0.9)
    assert bytes_allocated(lambda: LOOKUPS[name](A)) < A.nbytes / 10
