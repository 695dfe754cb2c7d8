"""Run on every rank: each operation against its serial self."""

import itertools
import math
import operator

import torch
import torch.nn.functional as F
from oracle import DTYPES, dense, sparse
from serial_oracle import WORLD, assert_same, check, distribute, sampled

import sparsum as ss
import sparsum.distributed as sd

N, M = 11, 5  # With seven ranks, an even split of M leaves two blocks empty.
FORMATS = ["csr", "csc"]
SPLITS = ["even", "uneven"]
# How two operands are laid out. Uneven operands get different cuts.
PAIRS = [("even", "even"), ("uneven", "uneven"), ("uneven", "plain"), ("plain", "even"), ("replicated", "replicated")]


def positive(*shape):
    return dense(*shape).abs() + 0.5


def banded(n, format):
    """So few rows have ghosts that the product takes its other route."""
    return ss.asarray(ss.diags([dense(n - 1), dense(n), dense(n - 2)], offsets=[-1, 0, 2]), format=format)


def products():
    for format, hows in itertools.product(FORMATS, [*PAIRS, ("replicated", "uneven")]):
        A = sparse(N, M, format=format)
        yield operator.matmul, (A, dense(M)), hows
        yield operator.matmul, (A, dense(M, 3)), hows
        yield lambda A, X: A.T @ X, (A, dense(N, 3)), hows
        yield lambda x, A: x @ A, (dense(N), A), hows
        for other in FORMATS:
            yield operator.matmul, (A, sparse(M, 8, format=other)), hows
    for format, how in itertools.product(FORMATS, SPLITS):
        square = sparse(N, N, format=format, dtype=torch.complex128)
        yield lambda A, X: A @ (A.T @ X), (square, dense(N, 2, dtype=torch.complex128)), (how, how)
        yield lambda A: A @ A @ A.T, (square,), (how,)
        yield lambda A, X: A @ (A @ X), (banded(400, format), dense(400, 2)), (how, "even")
        yield operator.matmul, (sparse(N, M, format=format, density=0), dense(M, 2)), (how, how)
        yield operator.matmul, (sparse(N, M, format=format), dense(M, 0)), (how, how)
        yield F.linear, (sparse(N, M, format=format), dense(3, M), dense(3)), (how, "plain", "plain")
    for dtype in DTYPES[1:]:
        yield operator.matmul, (sparse(N, N, format="csr", dtype=dtype), dense(N, 2, dtype=dtype)), ("uneven", "even")
    for hows in PAIRS:
        yield operator.matmul, (dense(N), dense(N, 3)), hows
        yield torch.vdot, (dense(N, dtype=torch.complex128), dense(N, dtype=torch.complex128)), hows
    yield operator.matmul, (dense(3, N), dense(N, 2)), ("plain", "uneven")
    yield F.linear, (dense(N, 2, M), dense(3, M), dense(3)), ("uneven", "plain", "plain")
    yield F.linear, (dense(N, M), sparse(3, M, format="csr")), ("uneven", "plain")


def elementwise():
    binary = [operator.add, operator.mul, operator.gt, torch.maximum, lambda A, B: (A > 0) | (B > 0)]
    for format, hows in itertools.product(FORMATS, PAIRS):
        A = sparse(N, M, format=format)
        for function in binary:
            yield function, (A, sparse(N, M, format="csr")), hows
        for shape in [(N, M), (N, 1), (M,)]:
            yield operator.mul, (A, positive(*shape)), hows
            yield operator.truediv, (A, positive(*shape)), hows
        yield operator.sub, (A, dense(N, M)), hows
        yield lambda D, A: D * A, (dense(N, 1), A), hows
    unary = [
        lambda A: 2 * A.exp() - 1,
        lambda A: -A * A + A,
        lambda A: ~(A == 0),
        lambda A: A.float().to(torch.float64),
        lambda A: A / A.abs().sum(1, keepdim=True).clamp_min(0.1),
        lambda A: A / A.abs().sum(0, keepdim=True).clamp_min(0.1),
        lambda A: A.clone().mul_(3).add_(A),
        lambda A: torch.where(A > 0, A, 0.0),
        lambda A: F.gelu(A) + torch.zeros_like(A),
    ]
    for function, how in itertools.product(unary, ["uneven", "replicated"]):
        for operand in (*(sparse(N, M, format=format) for format in FORMATS), dense(N, M)):
            yield function, (operand,), (how,)
    yield lambda A, B: A.clone().add_(B), (sparse(N, M, format="csr"), sparse(N, M, format="csc")), ("uneven", "even")
    yield operator.add, (sparse(N, M, format="csr"), dense(M)), ("uneven", "even")
    for hows in PAIRS:
        yield operator.sub, (dense(N, M), dense(N, 1)), hows
        yield lambda X, Y: torch.cat([X, Y], 1), (dense(N, M), dense(N, 2)), hows
    yield operator.pow, (positive(N, M), dense()), ("uneven", "plain")
    yield operator.mul, (dense(1, M), dense(N, M)), ("even", "uneven")


def reductions():
    functions = [torch.sum, torch.mean, torch.amax, torch.amin, torch.any, torch.all, torch.linalg.vector_norm]
    for operand in (*(sparse(N, M, format=format) for format in FORMATS), dense(N, M)):
        for function, dim in itertools.product(functions, [0, 1, (0, 1)]):
            keepdim = function in functions[::2]
            yield lambda x, f=function, d=dim, k=keepdim: f(x, dim=d, keepdim=k), (operand,), ("uneven",)
        for order in ("fro", 1, math.inf):
            yield lambda x, order=order: torch.linalg.norm(x, order), (operand,), ("uneven",)
        for order in (0, 1, 3):
            yield lambda x, order=order: x.norm(order), (operand,), ("even",)
        yield lambda x: x.round().max(), (operand,), ("uneven",)
        yield lambda x: x.round().amin(0), (operand,), ("uneven",)
        yield torch.count_nonzero, (operand,), ("replicated",)
    for dtype in (torch.bool, torch.int8, torch.bfloat16):
        yield torch.sum, (dense(N, M, dtype=dtype),), ("uneven",)
        yield torch.amin, (dense(N, M, dtype=dtype),), ("uneven",)
    yield torch.linalg.vector_norm, (torch.zeros(N, dtype=torch.float64),), ("uneven",)
    yield lambda X: (X + torch.where(X > 0, math.inf, 0)).amax(0), (dense(N, M),), ("uneven",)
    yield lambda X: X.max(1).values * X.argmin(1), (dense(N, M),), ("uneven",)


def rows():
    mask, labels = torch.arange(N) < 3, torch.randint(M, (N,))
    keys = [slice(2, 9), slice(1, None, 3), slice(4, 4), mask, (slice(3, None), slice(1, 4)), (..., [3, 0])]
    for key, how in itertools.product(keys, SPLITS):
        for operand in (sparse(N, M, format="csr"), dense(N, M)):
            yield lambda x, key=key: x[key], (operand,), (how,)
    yield lambda A: A[1:9, 1::2], (sparse(N, M, format="csc"),), ("uneven",)
    yield lambda X: X[:, 1][:, None], (dense(N, M),), ("uneven",)
    yield lambda X: F.log_softmax(X, dim=1) + X.softmax(-1) * F.normalize(X), (dense(N, M),), ("uneven",)
    yield lambda X, w: F.layer_norm(X, (M,), w), (dense(N, M), dense(M)), ("uneven", "plain")
    yield lambda A: torch.sparse.softmax(A, 1), (sparse(N, M, format="csr"),), ("uneven",)
    for hows in [("even",) * 3, ("uneven",) * 3, ("uneven", "plain", "plain")]:
        # The mask leaves most ranks without a labelled row.
        yield lambda X, y, m: F.cross_entropy(X[m], y[m]), (dense(N, M), labels, mask), hows
    options = {"weight": positive(M), "ignore_index": int(labels[0])}
    for reduction in ("mean", "sum", "none"):
        for loss, target in [
            (lambda *args, **more: F.cross_entropy(*args, label_smoothing=0.1, **options, **more), labels),
            (lambda *args, **more: F.nll_loss(*args, **options, **more), labels),
            (F.cross_entropy, dense(N, M).softmax(1)),
            (F.mse_loss, dense(N, M)),
            (F.binary_cross_entropy_with_logits, dense(N, M).sigmoid()),
        ]:
            yield lambda X, y, f=loss, r=reduction: f(X, y, reduction=r), (dense(N, M), target), ("uneven", "even")


def conversions():
    for format, how in itertools.product(FORMATS, [*SPLITS, "replicated"]):
        A = sparse(N, M, format=format)
        for name in ("tocsr", "tocsc", "to_dense"):
            yield operator.methodcaller(name), (A,), (how,)
        yield lambda A: A.T, (A,), (how,)
        yield lambda A: A if isinstance(A, ss.SparseTensor) else A.balance(), (A,), (how,)
        yield lambda A: (A + 1).tocsc().tocsr(), (A,), (how,)
        yield lambda A: A if isinstance(A, ss.SparseTensor) else sd.sparse_csc_matrix(A, split=1), (A,), (how,)
    for format in FORMATS:

        def to_sparse(X, format=format):
            return getattr(X, f"to_sparse_{format}")() if isinstance(X, sd.DNDarray) else ss.asarray(X, format=format)

        yield to_sparse, (dense(N, M).relu(),), ("uneven",)


def gradients_reach_the_whole():
    A, X = sparse(N, M, format="csr").requires_grad_(), dense(M, 2).requires_grad_()
    expected = torch.autograd.grad((A @ X).square().sum(), (A, X))
    found = torch.autograd.grad((sd.sparse_csr_matrix(A, split=0) @ sd.array(X, split=0)).square().sum(), (A, X))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def second_derivatives():
    def penalty_gradient(A, X, W):
        (first,) = torch.autograd.grad((A @ (X @ W)).tanh().square().sum(), W, create_graph=True)
        first.square().sum().backward()

    wholes = [sparse(N, N, format="csr"), dense(N, 3), dense(3, 2)]
    parts = [distribute(x, how) for x, how in zip(wholes, ("uneven", "even", "plain"), strict=True)]
    for operands in (wholes, parts):
        penalty_gradient(*(x.requires_grad_() for x in operands))
    for part, whole in zip(parts, wholes, strict=True):
        assert_same(part.grad, whole.grad)


def a_block_of_zeros_has_second_derivatives_in_a_norm():
    whole = torch.eye(N, dtype=torch.float64)[-1]
    part = distribute(whole, "even")
    for x, leaf in ((whole, whole), (part, part.larray)):
        (first,) = torch.autograd.grad(x.requires_grad_().norm(), leaf, create_graph=True)
        (first if x is whole else sd.array(first, is_split=0)).sum().backward()
    assert_same(part.grad, whole.grad)


def ties_share_a_gradient_in_full_precision():
    x = distribute(torch.ones(N, dtype=torch.float64), "even").requires_grad_()
    x.max().backward()
    torch.testing.assert_close(x.grad.gather(), torch.full((N,), 1 / N, dtype=torch.float64), rtol=1e-14, atol=0)


def check_tables(*families):
    for family in families:
        for number, (function, operands, hows) in sampled(enumerate(family())):
            try:
                check(function, *operands, hows=hows)
            except Exception as error:
                error.add_note(f"rank {WORLD.rank}, case {number} of {family.__name__}: {function} {hows} {operands}")
                raise


def run():
    torch.manual_seed(0)
    check_tables(products, elementwise, reductions, rows, conversions)
    gradients_reach_the_whole()
    second_derivatives()
    a_block_of_zeros_has_second_derivatives_in_a_norm()
    ties_share_a_gradient_in_full_precision()
