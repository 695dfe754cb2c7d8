"""Reductions, norms, softmax and selection, against dense torch."""

import itertools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, FORMATS, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse
from torch import linalg
from torch.testing import assert_close

import sparsum as ss

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

BILLION = 10**9
NAMES = "sum mean nansum nanmean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp"
# Each takes (A, dim, keepdim).
REDUCTIONS = {
    **{name: lambda A, d, k, name=name: getattr(torch, name)(A, dim=d, keepdim=k) for name in NAMES.split()},
    **{f"norm {p}": lambda A, d, k, p=p: linalg.vector_norm(A, p, d, k) for p in (0, 1, 2, 3, 0.5, -1, inf, -inf)},
    "aminmax": lambda A, d, k: A.aminmax(dim=d, keepdim=k),
    "count_nonzero": lambda A, d, k: A.count_nonzero(d),
}
DISCRETE = ("argmax", "argmin", "any", "all", "count_nonzero", "norm 0")
SMOOTH = [name for name in REDUCTIONS if name not in DISCRETE]
LAYOUTS = [
    *(((5, 4), format, dim) for format in FORMATS for dim in (0, -1, None)),
    *(((3, 4, 2), "coo", dim) for dim in (0, 1, (0, 2), 3, (1, 1))),
    *((shape, "csr", dim) for shape in [(), (6,), (0, 3), (2, 0, 3)] for dim in (0, -1, ())),
]


def check_or_same_error(function, A, **options):
    try:
        function(A.to_dense())
    except (RuntimeError, IndexError, TypeError) as error:
        if "look up dimensions by name" in str(error):
            return  # Where torch still has named tensors, it takes `dim=None` for a name.
        with pytest.raises(type(error)):
            function(A)
    else:
        check(function, A, **options)


def drawn_from(choices, *shape, **options):
    A = sparse(*shape, **options)
    values = torch.tensor(choices, dtype=torch.float64)[torch.randint(len(choices), (A.nnz,))]
    return A.with_values(values, fill_value=A.fill_value)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_any_dimensions(name):
    for (shape, format, dim), (fill, keepdim) in itertools.product(LAYOUTS, [(0, False), (0.5, True)]):
        A = sparse(*shape, format=format, fill=fill)
        is_sparse = len(shape) == 3 and isinstance(dim, int)
        check_or_same_error(
            lambda A, dim=dim, keepdim=keepdim: REDUCTIONS[name](A, dim, keepdim),
            A,
            is_sparse=None if dim == () else is_sparse,
        )


@pytest.mark.parametrize("name", REDUCTIONS)
def test_dtypes(name):
    for dtype, shape in itertools.product(DTYPES, [(4, 3), (2, 3, 2)]):
        A = sparse(*shape, format="csr", dtype=dtype, fill=len(shape) - 2)
        tolerances = {"rtol": 0.02, "atol": 0} if dtype in (torch.float16, torch.bfloat16) else {}
        check_or_same_error(lambda A: REDUCTIONS[name](A, 1, False), A, **tolerances)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_ties_zeros_and_special_values(name):
    for fill, choices in itertools.product([0, 1, -inf, inf, nan], [[0, 1, -1], [0, 1, 2, inf, -inf, nan]]):
        is_finite = abs(fill) < inf and len(choices) == 3
        if name.endswith("_mean") and not is_finite:
            continue  # Whether torch's running mean gives infinity or NaN depends on the order of the elements.
        for shape, format, dim in [((12, 3), "csr", 1), ((3, 12), "csr", 0), ((3, 3, 4), "coo", 1)]:
            A = drawn_from(choices, *shape, format=format, fill=fill, density=0.6)
            gradient = is_finite or name in ("max", "min", "amax", "amin")
            check(lambda A, dim=dim: REDUCTIONS[name](A, dim, False), A, gradient=gradient)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_mostly_empty_groups(name):
    A = ss.coo_tensor([[3, 3, 9, 69_999], [0, 1, 1, 0]], dense(4), (70_000, 2), fill_value=0.5)
    check(lambda A: REDUCTIONS[name](A, 1, True), A, is_sparse=False)


@pytest.mark.parametrize("name", SMOOTH)
def test_higher_derivatives(name):
    def reduced(A):
        result = REDUCTIONS[name](A, 1, False)
        return result[0] if isinstance(result, tuple) else result

    gradcheck(reduced, sparse(4, 5, format="csr", fill=0.25, density=0.7))
    gradcheck(reduced, sparse(2, 3, 2, fill=0.25, density=0.7))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_stay_sparse(name):
    for A in (huge(100_000, BILLION), huge(BILLION, 1000, 10**6)):
        if name in SMOOTH:
            check_stays_sparse(lambda A: REDUCTIONS[name](A, 1, True), A)
        else:
            assert REDUCTIONS[name](A, 1, False).shape == A.shape[:1] + A.shape[2:]
    with pytest.raises(MemoryError):
        REDUCTIONS[name](huge(10**15, 2), 1, False)


SPELLINGS = {
    "max": lambda A: A.max(),
    "min": lambda A: torch.min(A),
    "named results": lambda A: A.max(1).values * A.min(1).indices + A.aminmax().max,
    "two tensors": lambda A: torch.max(A, -A) + A.min(other=A * 2),
    "prod": lambda A: (A + 1).prod(),
    "dtype": lambda A: (A.mean(0, dtype=torch.float32), A.bool().sum(1, dtype=torch.bool), A.int().prod(0)),
    "biased": lambda A: A.var(False) + A.std(0, False, True) + A.var(unbiased=False) + A.std(0, correction=1.5),
    "norm": lambda A: A.norm() + torch.norm(A, 1, 0) + A.norm(p=inf, dim=(0, 1)) + A.norm(None),
    "linalg.norm": lambda A: linalg.norm(A) + linalg.norm(A, 1) + linalg.norm(A, 1, 0) + linalg.norm(A, "fro"),
    "matrix_norm": lambda A: sum(linalg.matrix_norm(A, p, (1, 0), True) for p in ("fro", 1, -1, inf, -inf)),
    "dist": lambda A: A.dist(A * A, 3) + torch.dist(torch.ones(4), A) + F.pairwise_distance(A, A * A),
    "cosine": lambda A: F.cosine_similarity(A, A * A) + F.cosine_similarity(torch.arange(5.0)[:, None], A),
    "special": lambda A: torch.special.logsumexp(A, (0, 1)) + torch.special.log_softmax(A, 0),
    "softmax": lambda A: A.softmax(1) + F.softmax(A, dim=0) + F.softmin(A, 1) + torch.log_softmax(A + 1, -1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(format, name):
    check(SPELLINGS[name], drawn_from([-1, 0, 2, 2], 5, 4, format=format))


def test_sparse_sum():
    A = sparse(3, 4, 2)
    assert_equals_dense(torch.sparse.sum(A), A.to_dense().sum())
    assert_equals_dense(torch.sparse.sum(A, [1], torch.float32), A.to_dense().sum(1, dtype=torch.float32))


def test_half_floats_count_past_their_range():
    A = ss.coo_tensor([[0, 1]], [60_000.0, 60_000.0], (100_000,), dtype=torch.float16, fill_value=0.5)
    check(lambda A: (A.mean(), A.std()), A)


def test_a_zero_wins_over_a_product_that_overflows():
    assert ss.coo_tensor([[1, 2]], [1e300, 1e300], (3,), dtype=torch.float64).prod() == 0


def test_equal_elements_have_no_deviation():
    A = ss.asarray(torch.full((2, 3), 0.1, dtype=torch.float64))
    assert check(lambda A: A.std(1), A).tolist() == [0, 0]


def test_results_do_not_share_values():
    A = ss.coo_tensor([[0], [0], [0]], [2.0], (2, 1, 2))
    for name in ("sum", "prod", "amax"):
        REDUCTIONS[name](A, 1, False).values().zero_()
    assert A.values().tolist() == [2]


@pytest.mark.parametrize("p", [1, 2, inf])
def test_normalize(format, p):
    for shape, dim, fill in itertools.product([(5, 4), (3, 2, 4)], [0, 1, (0, 1)], [0, 1]):
        A = sparse(*shape, format=format, fill=fill)
        check(lambda A, dim=dim: F.normalize(A, p, dim), A, is_sparse=fill == 0)


def stored_softmax(name, A, dim):
    """What the sparse function should give: dense softmax with the unstored positions masked out."""
    masked = A.with_values(A.values(), fill_value=-inf).to_dense()
    return A.with_values(getattr(torch, name)(masked, dim)[tuple(A.indices())].reshape(-1)[: A.nnz])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_sparse_softmax(backend, format, name):
    function = getattr(torch.sparse, name)
    for shape, dim in [((5, 4), 0), ((5, 4), -1), ((3, 4, 2), 1), ((6,), 0), ((), 0), ((0, 2), 1)]:
        A = sparse(*shape, format=format) * 1000
        found = function(A, dim)
        assert found._pattern.is_same(A._pattern)
        assert_equals_dense(found, stored_softmax(name, A, dim).to_dense())
    gradcheck(lambda A: function(A, 1), sparse(4, 5, format=format))
    assert function(sparse(3, 3, dtype=torch.int64), dim=1, dtype=torch.float16).dtype == torch.float16
    masked = sparse(3, 8, format=format, fill=-inf, density=0.7)
    assert_equals_dense(function(masked, 1), getattr(torch, name)(masked.to_dense(), 1))


@pytest.mark.parametrize(("format", "dim"), [("csr", 1), ("csc", 1), ("coo", 0)])
def test_softmax_and_reductions_compile(format, dim):
    def function(A):
        weights = torch.sparse.softmax(A, dim) * torch.sparse.log_softmax(A, dim) * F.normalize(A, dim=dim)
        return weights.mean(dim) + A.amax(dim) + A.logsumexp(dim) + A.norm()

    torch._dynamo.reset()
    A = sparse(5, 6, format=format).requires_grad_()
    found, expected = torch.compile(function, fullgraph=True, backend="aot_eager")(A), function(A)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sum(), A)[0].values() for x in (found, expected)))


def test_selection_breaks_the_graph():
    def function(A):
        return A.topk(2).values.sum(1) + A.max(1).values + A.prod(1)

    torch._dynamo.reset()
    A = sparse(5, 6, format="csr")
    assert_close(torch.compile(function, dynamic=True, backend="eager")(A), function(A.to_dense()))


def test_function_transforms():
    def loss(v):
        B = A.with_values(v)
        return (torch.sparse.softmax(B, 1) * B).amax(1).sum() + B.max(0).values.var() + B.prod(2).sum()

    A = sparse(3, 4, 2, density=0.8)
    batch = dense(2, A.nnz).requires_grad_()
    expected = torch.autograd.grad(sum(map(loss, batch)), batch)[0]
    assert_close(torch.func.vmap(torch.func.grad(loss))(batch), expected)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("fill", [0, -inf, nan])
def test_topk(format, fill, largest):
    for shape, dim, k in [((6, 5), 0, 4), ((6, 5), 1, 5), ((3, 4, 2), 1, 2), ((7,), 0, 0), ((), 0, 1), ((0, 3), 1, 2)]:
        A = sparse(*shape, format=format, fill=fill)
        check(lambda A, options=(k, dim, largest): A.topk(*options).values, A, is_sparse=False)
        A = drawn_from([-1, 0, 1, nan, -inf], *shape, format=format, fill=fill)
        values, indices = A.topk(k, dim, largest)
        assert_close(values, A.to_dense().topk(k, dim, largest).values, equal_nan=True)
        assert_close(A.to_dense().gather(dim, indices), values, equal_nan=True)
        assert not shape or (indices.sort(dim).values.diff(dim=dim) > 0).all()


def test_topk_under_a_fill_of_minus_infinity_takes_the_entries_first():
    A = ss.coo_tensor([[7, 5, 9]], [-inf, -3, -1], (BILLION,), fill_value=-inf)
    assert A.topk(5).indices.tolist() == [9, 5, 7, 0, 1]


@pytest.mark.host
@pytest.mark.parametrize("replacement", [True, False])
def test_multinomial_follows_the_weights(format, replacement):
    weights = torch.tensor([[0, 1.0, 0, 3], [2e-30, 0, 2e-30, 4e-30]])
    A = ss.asarray(weights.repeat(1000, 1) + 1, format=format)
    A = A.with_values(weights.repeat(1000, 1)[tuple(A.indices())])
    drawn, again = (A.multinomial(2, replacement, generator=torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(drawn, again)
    assert (weights.repeat(1000, 1).gather(1, drawn) > 0).all()
    assert (drawn[:, 0] == drawn[:, 1]).any() == replacement
    shares = F.one_hot(drawn[:, 0], 4).view(1000, 2, 4).float().mean(0)
    assert_close(shares, weights / weights.sum(1, keepdim=True), atol=0.05, rtol=0)
    assert ss.coo_tensor([[BILLION - 1]], [1.0], (BILLION,)).multinomial(1, replacement).tolist() == [BILLION - 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda A: torch.sparse.softmax(A, 0),
        lambda A: torch.sparse.log_softmax(A, 1),
        lambda A: F.normalize(A),
        lambda A: linalg.matrix_norm(A, 1) + linalg.matrix_norm(A, inf) + A.norm() + A.max() + A.var(),
        lambda A: A.dist(A * A),
    ],
)
def test_no_table_over_an_empty_dimension(function):
    check_stays_sparse(function, huge(3 * BILLION, 3 * BILLION))


def test_topk_and_cosines_stay_sparse():
    check_stays_sparse(lambda A: A.topk(3), huge(100_000, BILLION, format="csr"))
    check_stays_sparse(F.cosine_similarity, huge(100_000, BILLION), huge(1, BILLION))


@pytest.mark.parametrize(
    "function",
    [
        lambda A: A.topk(4),
        lambda A: A.topk(-1),
        lambda A: A.topk(1, 2),
        lambda A: A.cfloat().topk(1),
        lambda A: A.multinomial(4),
        lambda A: A.multinomial(0, True),
        lambda A: A.long().multinomial(1),
        lambda A: (-A).multinomial(1),
        lambda A: (A * 0).multinomial(1, True),
        lambda A: A.long().softmax(1),
        lambda A: A.norm("max"),
        lambda A: A.norm(dtype=torch.float32),
        lambda A: linalg.matrix_norm(A, 3),
        lambda A: F.normalize(A, dim=2),
        lambda A: F.cosine_similarity(A, torch.ones(2, 2)),
    ],
)
def test_bad_input_fails_as_dense_does(function):
    A = ss.asarray(torch.eye(3, dtype=torch.float64))
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(A.to_dense())
    with pytest.raises(expected.type):
        function(A)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda A: linalg.matrix_norm(A, 2), NotImplementedError, "matrix_norm.*to_dense"),
        (lambda A: A.norm("nuc"), NotImplementedError, "matrix_norm.*to_dense"),
        (lambda A: (A + 1).multinomial(1), NotImplementedError, "multinomial.*to_dense"),
        (lambda A: torch.sparse.softmax(A + 1, 1), ValueError, "fill_value"),
        (lambda A: A.softmax(1), MemoryError, "bytes"),
        (lambda A: A.topk(10**6), MemoryError, "bytes"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        function(huge())
