"""Run on every rank: diagonals, transposes, masks, writes, order statistics and the choice of entries."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from contract import EXAMPLE, IS_LAST, everyones
from operations import FORMATS, PAIRS, M, N, check_tables
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute

import sparsum as ss
import sparsum.distributed as sd

MIXES = [("uneven", "uneven"), ("even", "plain"), ("replicated", "replicated")]


def matrices():
    return [*(sparse(N, M, format=format) for format in FORMATS), dense(N, M)]


def library_of(*operands):
    return ss if all(isinstance(x, torch.Tensor) for x in operands) else sd


def trace(x):
    """For a tall dense matrix, torch 2.11's own has a wrong gradient."""
    return x.diagonal().sum() if type(x) is torch.Tensor else x.trace()


def diagonals():
    for operand, offset in itertools.product(matrices(), [0, 2, -7, 20]):
        yield lambda x, k=offset: x.diagonal(k), (operand,), ("uneven",)
    for operand in matrices():
        yield lambda x: x.diagonal(1, 1, 0) * trace(x), (operand,), ("even",)
    yield lambda A: A @ A.diagonal() + torch.diag(A), (sparse(N, N, format="csr"),), ("uneven",)
    yield lambda d: library_of(d).diags(d), (dense(N),), ("uneven",)
    yield lambda d: library_of(d).diags(d, offsets=-2, shape=(N, M)), (dense(N),), ("replicated",)
    for hows in MIXES:
        yield lambda d, e: library_of(d).diags([e, d, 3.0], offsets=[-1, 0, 2]), (dense(N), dense(N - 1)), hows
        yield lambda d, e: library_of(d).diags([d, e], offsets=[1, -3]), (dense(N), dense(1)), hows


def transposes():
    for hows in PAIRS:
        yield lambda X, Y: X.T @ Y, (dense(N, M), dense(N, 2)), hows
    for format, how in itertools.product(FORMATS, ["uneven", "plain"]):
        yield lambda X, A: X.t() @ A, (dense(N, 2), sparse(N, M, format=format)), ("uneven", how)
    yield lambda X, y: X.T @ y, (dense(N, M), dense(N)), ("uneven", "even")
    yield lambda W, X: W @ X.T, (dense(2, M), dense(N, M)), ("plain", "uneven")
    yield lambda X: X.T.T, (dense(N, M),), ("uneven",)
    yield lambda X: X.T if isinstance(X, torch.Tensor) else sd.array(X.T, split=0), (dense(N, M),), ("uneven",)


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def masks():
    rows, columns = torch.arange(N) % 3 == 0, torch.arange(M) != 1
    for operand, hows in itertools.product(matrices(), MIXES):
        yield lambda x, m: x[:, m], (operand, columns), hows
        yield lambda x, m: x[m], (operand, rows), hows
        yield lambda x, m: x[m], (operand, dense(N, M) > 0), hows
        for value in (0, 2.5):
            yield lambda x, m, v=value: written(x, m, v), (operand, rows), hows
            yield lambda x, m, v=value: written(x, (slice(None), m), v), (operand, columns), hows
        yield lambda x, m, v: written(x, m, v), (operand, rows, dense(M)), (*hows, "plain")
    for operand in matrices():
        yield lambda x: x[x > 0], (operand,), ("uneven",)
        yield lambda x: written(x, x < 0, 0), (operand,), ("uneven",)
        yield lambda x: written(x, ..., 1), (operand,), ("uneven",)
        yield lambda x, v: written(x, x > 0, v), (operand, dense()), ("uneven", "plain")
        yield lambda x, v: written(x, rows, v), (operand, dense()), ("uneven", "plain")
        for how in ("uneven", "plain"):
            yield lambda x, v: written(x, slice(2, 9), v), (operand, dense(7, M)), ("uneven", how)
    for format in FORMATS:
        A, B = sparse(N, N, format=format), sparse(4, N, format="csr")
        yield lambda A, m: A[m][:, m], (A, rows), ("uneven", "even")
        yield lambda A, B: written(A, rows, B), (A, B), ("even", "uneven")
    yield lambda x: written(x, x > 0, x[x > 0] * 2), (dense(N),), ("uneven",)
    yield lambda X: written(X, X > 0, X[X > 0] * 2), (dense(N, M),), ("uneven",)
    yield lambda X, v: written(X, (rows, 1), v), (dense(N, M), dense(1, 4)), ("uneven", "plain")
    yield operator.getitem, (dense(N, 2), torch.randint(-N, N, (M, 3))), ("uneven", "uneven")


def order_statistics():
    for operand, dim in itertools.product(matrices(), [0, 1, None]):
        # Rounding makes ties, among the entries and with the fill.
        yield lambda x, d=dim: x.round().argmax(d), (operand,), ("uneven",)
        yield lambda x, d=dim: x.abs().argmin(d, keepdim=True), (operand,), ("uneven",)
        yield lambda x, d=dim: (x + 1e6).var(d), (operand,), ("uneven",)
        yield lambda x, d=dim: operator.mul(*torch.std_mean(x, d, correction=0, keepdim=True)), (operand,), ("even",)
        yield lambda x, d=dim: torch.linalg.vector_norm(x + 5, -2, d), (operand,), ("uneven",)
    for operand, dim in itertools.product(matrices(), [0, 1]):
        yield lambda x, d=dim: operator.mul(*x.min(d)), (operand,), ("uneven",)
        yield lambda x, d=dim: operator.mul(*x.topk(4, d)), (operand,), ("uneven",)
        yield lambda x, d=dim: x.topk(2, d, largest=False).values, (operand,), ("even",)
        yield lambda x, d=dim: F.normalize(x, dim=d), (operand,), ("uneven",)
    yield lambda A: operator.add(*A.round().topk(9, 0)), (sparse(N, M, format="csr"),), ("uneven",)
    yield lambda x: x.masked_fill(x > 1, math.nan).argmax(), (dense(N, M),), ("uneven",)
    yield lambda X: X.var((0, 2)), (dense(N, 2, 3, dtype=torch.complex128),), ("uneven",)
    for descending in (False, True):
        yield lambda x, d=descending: x.argsort(descending=d, stable=True), (torch.randint(-3, 3, (N,)),), ("uneven",)


def choices():
    def drawn(A, dim, weighted):
        return A.abs().keep_random(2, dim, weighted=weighted, generator=torch.Generator().manual_seed(3))

    for format in FORMATS:
        A = sparse(N, M, format=format)
        for shape, how in itertools.product([(N, M), (N, 1), (M,)], ["uneven", "plain"]):
            yield lambda A, m: A.keep(m), (A, dense(*shape) > 0), ("uneven", how)
        yield lambda A, B: A.keep(B < 0.1), (A, sparse(N, M, format="csr")), ("uneven", "even")
        yield lambda A: A.relu().eliminate_zeros(), (A,), ("uneven",)
        for dim in (0, 1):
            yield lambda A, d=dim: A.round().keep_topk(2, d), (A,), ("uneven",)
            yield lambda A, d=dim: drawn(A, d, weighted=bool(d)), (A,), ("uneven",)
    yield lambda T: drawn(T.keep(T > -1).keep_topk(3), 1, False), (sparse(N, M, 4),), ("uneven",)


def constructors_make_only_their_rows():
    for shape, k in [((N, N), 0), ((N, M), -3), ((M, N), 8), ((0, 3), 0), ((3, 3), 9)]:
        assert_same(sd.eye(*shape, k=k, dtype=torch.int32), ss.eye(*shape, k=k, dtype=torch.int32))
    options = {"offsets": [-1, 0, 1], "shape": (N, N), "dtype": torch.float64}
    assert_same(sd.diags([-0.1, 2, -1], **options), ss.diags([-0.1, 2, -1], **options))
    if WORLD.size > 1:
        with pytest.raises(ValueError, match="differs between the ranks"):
            sd.diags(torch.ones(N) * IS_LAST)


def one_rank_gathers():
    for whole, how in itertools.product([*matrices(), sparse(N, 2, 3)], ["uneven", "replicated"]):
        found = distribute(whole, how).requires_grad_().gather(root=WORLD.size - 1)
        if IS_LAST:
            assert_same(found, whole)
            with pytest.raises(RuntimeError, match=r"gather\(root=\)"):
                found.sum().backward()
        else:
            assert found is None
    with pytest.raises(ValueError, match="root must be"):
        distribute(whole, "even").gather(root=WORLD.size)


def heats_other_names():
    A = sd.sparse_csr_matrix(EXAMPLE, split=0)
    assert (A.gindptr.tolist(), A.gindices.tolist()) == ([0, 2, 2, 3, 5, 6], [2, 4, 1, 0, 3, 4])
    assert A.gdata.tolist() == [1, 2, 3, 4, 5, 6]
    assert A.global_indptr().gather().tolist() == [0, 2, 2, 3, 5, 6]
    assert list(A.counts_displs_nnz()[0]) == everyones(A.lnnz)
    assert (A.balanced, A.is_distributed(), sd.array([1]).is_distributed()) == (True, WORLD.size > 1, False)
    assert sd.array(torch.ones(2 * IS_LAST), is_split=0).balanced == (WORLD.size == 1)


def faults_reach_every_rank():
    A, x = distribute(sparse(N, N, format="csr"), "uneven"), distribute(dense(N), "even")
    index = sd.array([N if IS_LAST else 0], is_split=0)
    weights = sd.sparse_csr_matrix([[-1.0 if IS_LAST else 1.0]], is_split=0)
    for kind, cause, fault in [
        (IndexError, f"index {N} is out of bounds", lambda: x[index]),
        (IndexError, "mask", lambda: A[:, (x > 0)[1:]]),
        (RuntimeError, "shape mismatch", lambda: written(x, slice(1, None), dense(2))),
        (RuntimeError, "is a copy", lambda: A.diagonal().zero_()),
        (RuntimeError, "is a copy", lambda: operator.setitem(A.diagonal(), x > 0, 0)),
        (RuntimeError, "out of range", lambda: x.topk(N + 1)),
        (NotImplementedError, r"torch\.diag is not .*sd\.diags", lambda: torch.diag(x)),
        (NotImplementedError, r"torch\.trace is not .* no matrix", lambda: torch.trace(x)),
        (ValueError, "not negative", lambda: weights.keep_random(1, weighted=True)),
    ]:
        with pytest.raises(kind, match=cause):
            fault()


def run():
    torch.manual_seed(0)
    check_tables(diagonals, transposes, masks, order_statistics, choices)
    constructors_make_only_their_rows()
    one_rank_gathers()
    heats_other_names()
    faults_reach_every_rank()
