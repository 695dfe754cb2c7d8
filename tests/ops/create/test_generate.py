"""zeros, eye, diags, random and block_array, against SciPy and dense torch."""

import collections

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import DTYPES, assert_canonical, assert_equals_dense, check_stays_sparse, dense, gradcheck, huge, sparse

import sparsum as ss

BILLION = 10**9
MAKERS = [
    lambda **options: ss.zeros((3, 4), **options),
    lambda **options: ss.eye(3, 4, **options),
    lambda **options: ss.diags([1, 2], offsets=[0, 1], shape=(3, 4), **options),
    lambda **options: ss.random((3, 4), density=0.5, **options),
    lambda **options: ss.block_array([[torch.ones(3, 1), np.ones((3, 3))]], **options),
]


def assert_equals_scipy(found, expected):
    assert_equals_dense(found, torch.from_numpy(expected.toarray()))


@pytest.mark.parametrize("make", MAKERS)
def test_options(make, format):
    assert make().format == "csr"
    for dtype in DTYPES:
        made = make(format=format, dtype=dtype, device="cpu")
        assert_canonical(made)
        assert (made.shape, made.format, made.dtype, made.fill_value) == ((3, 4), format, dtype, 0)
    leaf = make(format=format, dtype=torch.float64, requires_grad=True)
    leaf.sum().backward()
    assert leaf.grad.values().tolist() == [1] * leaf.nnz


@pytest.mark.parametrize("shape", [(), 3, (0, 2), (2, 3, 4)])
def test_any_rank(shape):
    assert_equals_dense(ss.zeros(shape), torch.zeros(shape))
    assert ss.random(shape, density=1).nnz == torch.zeros(shape).numel()


@pytest.mark.host
@pytest.mark.parametrize("k", [-9, -2, 0, 1, 5])
def test_eye(k, format):
    assert_equals_dense(ss.eye(3, 5, k=k, format=format), torch.from_numpy(np.eye(3, 5, k, dtype="float32")))


@pytest.mark.host
@pytest.mark.parametrize(
    ("diagonals", "options"),
    [
        ([1.0, 0.0, 3.0], {}),
        ([1.0, 2.0], {"offsets": -2}),
        ([[1, 2, 3, 4], [5, 6, 7], [8, 9]], {"offsets": [0, -1, 2]}),
        ([1, -2, 1], {"offsets": [-1, 0, 1], "shape": (4, 6)}),
        (np.arange(10.0).reshape(2, 5), {"offsets": np.array([3, -1]), "shape": (5, 4)}),
        ([0.1, np.array([0.2, 0.3])], {"offsets": [0, 1], "shape": (3, 3)}),
    ],
)
def test_diags(diagonals, options, format):
    expected = scipy.sparse.diags_array(diagonals, dtype=float, **options)
    assert_equals_scipy(ss.diags(diagonals, format=format, dtype=torch.float64, **options), expected)


def test_diags_promotes_without_rounding():
    assert ss.diags([0.1, dense(1)], offsets=[0, 1], shape=(2, 2)).values()[0].item() == 0.1


@pytest.mark.host
def test_block_array(format):
    a, b, c = sparse(2, 3, format=format), dense(2, 4), sparse(5, 4, format="csc")
    found = ss.block_array([[a, None, b], [None, None, None], [None, None, c.to_scipy()]])
    assert_equals_scipy(found, scipy.sparse.block_array([[a.to_scipy(), b.numpy()], [None, c.to_scipy()]]))
    assert found.format == format
    assert_equals_dense(ss.block_array([[a + 1], [a + 1]]), (a.to_dense() + 1).repeat(2, 1))


def test_gradients():
    gradcheck(lambda a, b: ss.diags([a, b], offsets=[1, -1], shape=(4, 4)), dense(3), dense(1))
    gradcheck(lambda a, b: ss.block_array([[a, b], [None, a.T]], format="csc"), sparse(2, 3), dense(2, 2))
    check_stays_sparse(lambda a: ss.block_array([[a, None], [a, a]]), huge(BILLION, BILLION))


@pytest.mark.host
@pytest.mark.parametrize("density", [0.2, 0.5])
def test_random_is_seeded_and_uniform(density):
    def draw(seed):
        return ss.random((2, 5), density=density, format="coo", generator=torch.Generator().manual_seed(seed))

    assert_equals_dense(draw(1), draw(1).to_dense())
    seen = collections.Counter(tuple(place) for seed in range(500) for place in draw(seed).indices().T.tolist())
    assert seen.total() == 5000 * density
    assert len(seen) == 10
    assert all(abs(count - 500 * density) < 40 for count in seen.values())


def test_random_values():
    assert ss.random(10, density=0.3, data_sampler=lambda size: np.arange(size)).values().tolist() == [0, 1, 2]
    values = ss.random(2000, density=1, dtype=torch.int8).values()
    assert (values.min(), values.max()) == (-128, 127)


def test_coo_costs_only_its_entries():
    assert ss.zeros((BILLION, BILLION), format="coo").nbytes == 0
    assert ss.eye(BILLION, k=BILLION - 2, format="coo").nnz == 2
    # Two thirds of int64's range: taking remainders would put two thirds of the entries in the first half.
    rows = ss.random((6 * BILLION, BILLION), density=4000 / 6e18, format="coo").indices()[0]
    assert len(rows) == 4000
    assert abs((rows < 3 * BILLION).double().mean() - 0.5) < 0.03


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (ValueError, lambda: ss.zeros((2, -1))),
        (ValueError, lambda: ss.zeros((2, 2, 2), format="csr")),
        (TypeError, lambda: ss.eye(2.5)),
        (MemoryError, lambda: ss.zeros((BILLION**2, 1))),
        (MemoryError, lambda: ss.random((BILLION, BILLION), format="coo")),
        (ValueError, lambda: ss.random((2, 2), density=1.5)),
        (ValueError, lambda: ss.random((2, 2), density=1, data_sampler=lambda size: [1.0])),
        (ValueError, lambda: ss.diags([[1, 2], [3, 4]])),
        (ValueError, lambda: ss.diags([1, 2], offsets=[0])),
        (ValueError, lambda: ss.diags([1, 2], offsets=[1, 1], shape=(3, 3))),
        (ValueError, lambda: ss.diags([1, 2], shape=(3, 3))),
        (ValueError, lambda: ss.diags([1], offsets=4, shape=(3, 3))),
        (TypeError, lambda: ss.diags([1], offsets=0.5)),
        (ValueError, lambda: ss.block_array([ss.eye(2), ss.eye(2)])),
        (ValueError, lambda: ss.block_array([[ss.eye(2), ss.eye(3)]])),
        (ValueError, lambda: ss.block_array([[ss.eye(2)], [ss.eye(2), None]])),
        (ValueError, lambda: ss.block_array([[torch.ones(2)]])),
        (ValueError, lambda: ss.block_array([[ss.eye(2) + 1, None], [None, ss.eye(2) + 1]])),
    ],
)
def test_bad_input(error, make):
    with pytest.raises(error):
        make()
