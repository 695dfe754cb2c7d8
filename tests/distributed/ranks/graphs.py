"""Run on every rank: semiring products and sparse attention against their serial selves."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from contract import bytes_sent
from operations import banded, check_tables
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute

import sparsum as ss
import sparsum.distributed as sd

attention = F.scaled_dot_product_attention
ZEROS = {"min_plus": math.inf, "max_plus": -math.inf, "max_times": 0, "max_min": -math.inf, "log": -math.inf}


def tied(*shape, format=None, fill=0):
    """Few distinct values, some of them 0, so that most sums have a tie."""
    if format is None:
        return torch.randint(-1, 2, shape).double()
    A = sparse(*shape, format=format)
    return A.with_values(tied(A.nnz), fill_value=fill)


def semirings():
    layouts = [("csr", "uneven", "uneven"), ("csr", "uneven", "plain"), ("csc", "uneven", "even")]
    for name, (format, *hows) in itertools.product(ZEROS, layouts):
        operands = tied(11, 9, format=format, fill=ZEROS[name]), tied(9, 3)
        yield functools.partial(ss.matmul, semiring=name), operands, hows
    shortest = functools.partial(ss.matmul, semiring="min_plus")
    A = tied(11, 9, format="csr", fill=math.inf)
    yield shortest, (A, tied(9)), ("uneven", "even")
    yield shortest, (tied(11), A), ("even", "uneven")
    yield shortest, (A, tied(9, 3)), ("plain", "uneven")
    yield shortest, (A, tied(9, 3)), ("replicated", "replicated")
    yield shortest, (tied(11, 9), tied(9, 3)), ("uneven", "plain")
    yield shortest, (sparse(11, 9, format="csr", density=0), tied(9, 3)), ("uneven", "even")
    for how in ("uneven", "plain"):
        yield shortest, (A, tied(9, 7, format="csr", fill=math.inf)), ("uneven", how)
    yield functools.partial(ss.matmul, semiring="or_and"), (tied(11, 9, format="csr") > 0, tied(9) > 0), ["uneven"] * 2
    shapes = {"ij,jr->ir": (9, 3), "ij,ir->jr": (11, 3), "ij,jr->ri": (9, 3), "ij,jhr->ihr": (9, 2, 3)}
    for equation, shape in shapes.items():
        yield functools.partial(ss.einsum, equation, semiring="min_plus"), (A, tied(*shape)), ("uneven", "even")
    T = tied(11, 5, 4, format="coo")
    yield functools.partial(ss.einsum, "ijk,j->ik", semiring="max_plus"), (T, tied(5)), ("uneven", "even")


def attentions():
    A = sparse(11, 9, format="csr")
    masks = [A != 0, A.with_values(A.values(), fill_value=-math.inf)]
    layouts = [
        ("uneven", "uneven", "uneven", "uneven"),
        ("even", "plain", "plain", "uneven"),
        ("plain", "plain", "uneven", "even"),
        ("uneven", "even", "even", "plain"),
        ("replicated",) * 4,
    ]
    qkv = dense(11, 4), dense(9, 4), dense(9, 3)
    for mask, hows in itertools.product(masks, layouts):
        yield attention, (*qkv, mask), hows
    for mask in (*masks, masks[1].tocsc(), sparse(11, 9, format="csr", density=0) != 0):
        yield functools.partial(attention, is_causal=True, scale=0.7), (*qkv, mask), layouts[0]


def dropout_draws_anew_on_each_rank():
    n = 2 * WORLD.size
    x, mask = sd.array(torch.zeros(n, 1), split=0), sd.sparse_csr_matrix(torch.ones(n, 64, dtype=torch.bool), split=0)
    weights = attention(x, torch.zeros(64, 1), torch.eye(64), attn_mask=mask, dropout_p=0.5).gather()
    assert weights.unique().tolist() == [0, 2 / 64]
    assert len(weights.unique(dim=0)) == n
    sd.array(torch.rand(3), split=0)  # Which raises unless the generators are still in step.


def only_the_ghosts_travel():
    wholes = banded(100_000, "csr"), dense(100_000, 2)
    A, X = (distribute(x, "even") for x in wholes)
    for fetches, function, part, whole in [
        (1, functools.partial(ss.matmul, semiring="min_plus"), A, wholes[0]),
        (2, lambda mask, X: attention(X, X, X, mask), A != 0, wholes[0] != 0),
    ]:
        assert_same(function(part, X), function(whole, wholes[1]))
        assert bytes_sent(functools.partial(function, part, X)) <= fetches * 3 * 2 * 8


def the_rest_names_gather():
    A, X, x = (distribute(whole, "even") for whole in (sparse(9, 9, format="csr"), dense(9, 3), dense(9)))
    for refused in (
        lambda: ss.matmul(x, x, semiring="log"),
        lambda: ss.matmul(A, X, topk=2),
        lambda: ss.einsum("ij,j->", A, x, semiring="log"),
        lambda: ss.einsum("ij,j->ij", A, x, semiring="log"),
        lambda: ss.einsum("ij,jk,k->i", A, A, x, semiring="log"),
        lambda: attention(X, X, X),
        lambda: attention(*dense(3, 2, 9, 3), A != 0),
        lambda: attention(X, X, X, (A != 0)[:1]),
    ):
        with pytest.raises(NotImplementedError, match=r"gather\(\)"):
            refused()
    for error, match, wrong in [
        (ValueError, "semiring must be", lambda: ss.matmul(A, X, semiring="plus")),
        (ValueError, "fill_value", lambda: ss.matmul(A + 1, X, semiring="log")),
        (RuntimeError, "one dtype", lambda: ss.matmul(A, X.float(), semiring="log")),
        (RuntimeError, "cannot be multiplied", lambda: ss.matmul(A, X[:1], semiring="log")),
        (ValueError, "fill_value", lambda: attention(X, X, X, A)),
        (RuntimeError, "does not broadcast", lambda: attention(X[1:], X, X, A != 0)),
    ]:
        with pytest.raises(error, match=match):
            wrong()


def run():
    torch.manual_seed(0)
    check_tables(semirings, attentions)
    dropout_draws_anew_on_each_rank()
    only_the_ghosts_travel()
    the_rest_names_gather()
