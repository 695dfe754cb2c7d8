import itertools

import pytest
import torch
from oracle import HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse
from torch.nn import functional as F
from torch.testing import assert_close

import sparsum as ss

BATCHES = [
    ((3, 4, 5), (3, 5, 2)),
    ((2, 1, 4, 5), (3, 5, 2)),
    ((3, 4, 5), (5, 2)),
    ((4, 5), (2, 3, 5, 2)),
    ((3, 4, 5), (5,)),
    ((5,), (3, 5, 2)),
    ((0, 4, 5), (1, 5, 2)),
    ((2, 4, 0), (2, 0, 3)),
]


@pytest.mark.parametrize("shapes", BATCHES)
@pytest.mark.parametrize("kinds", [(sparse, dense), (dense, sparse), (sparse, sparse)])
def test_batches(shapes, kinds):
    operands = [make(*shape) for make, shape in zip(kinds, shapes, strict=True)]
    is_sparse = all(make is sparse or len(shape) == 1 for make, shape in zip(kinds, shapes, strict=True))
    check(lambda a, b: (a @ b).mul_(2), *operands, is_sparse=is_sparse)


NAMED = {
    "mm": (torch.mm, (3, 4), (4, 2)),
    "mv": (lambda a, b: a.mv(vec=b), (3, 4), (4,)),
    "bmm": (torch.bmm, (2, 3, 4), (2, 4, 2)),
    "dot": (torch.dot, (6,), (6,)),
    "vdot": (lambda a, b: torch.vdot(other=b, input=a), (6,), (6,)),
    "outer": (torch.outer, (3,), (4,)),
    "vecdot": (torch.linalg.vecdot, (3, 4), (4,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, mat2=b, beta=2, alpha=-1), (2,), (3, 4), (4, 2)),
    "addmv": (lambda c, a, b: c.addmv(a, b, beta=0), (3,), (3, 4), (4,)),
    "addr": (torch.addr, (3, 4), (3,), (4,)),
    "baddbmm": (torch.baddbmm, (3, 2), (2, 3, 4), (2, 4, 2)),
    "addbmm": (torch.addbmm, (3, 2), (2, 3, 4), (2, 4, 2)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "multi_dot": (lambda *xs: torch.linalg.multi_dot(xs), (3, 4), (4, 2), (2,)),
}


@pytest.mark.parametrize("name", NAMED)
def test_named_products(format, name):
    function, *shapes = NAMED[name]
    for kinds in itertools.product(
        [lambda *shape, dtype: sparse(*shape, format=format, dtype=dtype), dense], repeat=len(shapes)
    ):
        check(function, *(make(*shape, dtype=torch.complex128) for make, shape in zip(kinds, shapes, strict=True)))


@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 3)])
@pytest.mark.parametrize("n", [0, 1, 2, 3, 6])
def test_matrix_power(format, shape, n):
    check(lambda A: torch.linalg.matrix_power(A, n), sparse(*shape, format=format), is_sparse=True, gradient=n > 0)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_reducing_products_see_stored_entries(backend, format, reduce):
    A, X = sparse(9, 6, format=format, density=0.3), dense(6, 5)
    (rows, columns), found = A.indices(), torch.sparse.mm(A, X, reduce)
    products = A.values()[:, None] * X[columns]
    index = rows[:, None].expand_as(products)
    assert_close(found, torch.zeros_like(found).scatter_reduce(0, index, products, reduce, include_self=False))
    gradcheck(lambda A, X: torch.sparse.mm(A, X, reduce), A, X)


def test_an_extreme_product_keeps_nan_and_infinity(backend):
    A, X = ss.asarray([[1.0, 1, 0], [0, 0, 0], [0, 1, 1]]), torch.tensor([[torch.nan], [-torch.inf], [-torch.inf]])
    assert_equals_dense(torch.sparse.mm(A, X, "amax"), torch.tensor([[torch.nan], [0], [-torch.inf]]))


@pytest.mark.parametrize(("shape", "batch"), [((4, 5), ()), ((4, 5), (2,)), ((2, 3, 4, 5), (2, 3))])
def test_sampled_addmm(backend, format, shape, batch):
    A, L, R = sparse(*shape, format=format), dense(*batch, 4, 3), dense(*batch, 3, 5)
    found = torch.sparse.sampled_addmm(A, L, R, beta=2, alpha=3)
    assert_equals_dense(found, (2 * A.to_dense() + 3 * L @ R) * (A.to_dense() != 0))
    gradcheck(torch.sparse.sampled_addmm, A, L, R)


def test_huge_products_stay_sparse(format):
    def function(A, batch, X):
        sampled = torch.sparse.sampled_addmm(A.matrix_power(2), X, X.T)
        return torch.sparse.mm(sampled, X, "amax") + F.linear(X.T, A).T + (batch @ batch.mT @ A @ X).sum(0)

    check_stays_sparse(function, huge(format=format), huge(2, HUGE, HUGE, entries=300), dense(HUGE, 2).requires_grad_())


BAD = [
    (lambda A: torch.mm(A, dense(3)), RuntimeError, "use matmul"),
    (lambda A: torch.bmm(A.expand(2, 2, 3), dense(1, 3, 2)), RuntimeError, "no broadcasting"),
    (lambda A: torch.addmm(dense(4, 2, 2), A, dense(3, 2)), RuntimeError, "does not broadcast"),
    (lambda A: A.matrix_power(2), RuntimeError, "square"),
    (lambda A: torch.sparse.mm(A, dense(3, 2), "prod"), RuntimeError, "'prod'"),
    (lambda A: torch.sparse.mm(A, dense(2, 2), "amax"), RuntimeError, "cannot be multiplied"),
    (lambda A: torch.sparse.mm(A + 1, dense(3, 2), "amax"), ValueError, "fill_value"),
    (lambda A: torch.sparse.sampled_addmm(A, dense(2, 4), dense(4, 2)), RuntimeError, "do not multiply"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sparse(2, 3))


def test_an_identity_too_large_for_memory_is_refused(monkeypatch):
    def refuse(size, device, what):
        raise MemoryError(what)

    A = sparse(4, 4)
    monkeypatch.setattr("sparsum._kernels.arrays.require_memory", refuse)
    with pytest.raises(MemoryError, match="identity"):
        A.matrix_power(0)


AUTOCAST = {
    "mv": lambda A, v, D: A.mv(D[0]),
    "dot": lambda A, v, D: v.dot(D[0]),
    "addmv": lambda A, v, D: torch.addmv(D[0], mat=A, vec=D[1], beta=2),
    "addr": lambda A, v, D: torch.addr(A, D[0], v),
    "addmm": lambda A, v, D: torch.addmm(D, A, D),
    "addmm_": lambda A, v, D: D.clone().addmm_(A, D + 1e-3),
    "vecdot": lambda A, v, D: torch.linalg.vecdot(A, D),
    "prelu": lambda A, v, D: torch.prelu(-A.bfloat16(), D[0]),
}


@pytest.mark.host
@pytest.mark.parametrize("function", AUTOCAST.values(), ids=AUTOCAST)
def test_autocast_lowers_only_what_it_lowers_when_dense(format, function):
    single = torch.float32
    with torch.autocast("cpu"):
        check(function, sparse(4, 4, format=format, dtype=single), sparse(4, dtype=single), dense(4, 4, dtype=single))
