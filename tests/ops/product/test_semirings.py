"""Products under a semiring, and their rows' largest entries, against dense torch."""

import math

import pytest
import torch
from guard_pages import guard_allocations
from oracle import FORMATS, HUGE, assert_canonical, bytes_allocated, dense, huge, sparse
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import sparsum as ss
from sparsum._autograd import semirings

# The sum, the product and the zero.
RINGS = {
    "min_plus": (torch.amin, torch.add, math.inf),
    "max_plus": (torch.amax, torch.add, -math.inf),
    "max_times": (torch.amax, torch.mul, 0),
    "max_min": (torch.amax, torch.minimum, -math.inf),
    "log": (torch.logsumexp, torch.add, -math.inf),
    "or_and": (torch.amax, torch.minimum, False),
}
# Each semiring compiles every kernel again. These take all routes, and the rest only a matrix times a dense one.
THROUGHOUT = ["min_plus", "log", "or_and"]


def operand(name, kind, *shape):
    x = dense(*shape) if kind == "dense" else sparse(*shape, format=kind)
    return x > 0 if name == "or_and" else x.abs() if name == "max_times" else x


def expected(name, equation, *operands):
    (plus, times, zero), (inputs, output) = RINGS[name], equation.split("->")
    labels, total = list(dict.fromkeys(output + inputs.replace(",", ""))), None
    for own, x in zip(inputs.split(","), operands, strict=True):
        x = x.with_values(x.values(), fill_value=zero).to_dense() if isinstance(x, ss.SparseTensor) else x
        present = "".join(label for label in labels if label in own)
        x = torch.einsum(f"{own}->{present}", x)[tuple(slice(None) if label in own else None for label in labels)]
        total = x if total is None else times(total, x)
    return plus(total, tuple(range(len(output), len(labels)))) if len(labels) > len(output) else total


@pytest.mark.parametrize("name", THROUGHOUT)
@pytest.mark.parametrize(
    "kinds", [("csr", "dense"), ("dense", "csr"), ("csc", "coo"), ("coo", "csc"), ("dense", "dense")]
)
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,j->i", "j,jk->k", "j,j->", "bij,jk->bik", "bij,bjk->bik"])
def test_matmul(name, kinds, equation):
    sizes = {"b": 2, "i": 5, "j": 11, "k": 6}
    shapes = [[sizes[label] for label in own] for own in equation.partition("->")[0].split(",")]
    a, b = (operand(name, kind, *shape) for kind, shape in zip(kinds, shapes, strict=True))
    found = ss.matmul(a, b, semiring=name)
    assert_close(found.to_dense(), expected(name, equation, a, b))
    assert type(found) is type(ss.einsum(equation, a, b))
    if isinstance(found, ss.SparseTensor):
        assert_canonical(found)
        assert (found.fill_value, found.format) == (RINGS[name][2], (a @ b).format)


@pytest.mark.parametrize("name", [name for name in RINGS if name not in THROUGHOUT])
def test_the_other_semirings(name):
    a, b = operand(name, "csr", 5, 11), operand(name, "dense", 11, 6)
    assert_close(ss.matmul(a, b, semiring=name), expected(name, "ij,jk->ik", a, b))
    function, values = differentiable(lambda a, b: ss.matmul(a, b, semiring=name), a, b)
    assert gradcheck(function, values, check_forward_ad=True, fast_mode=True)


EQUATIONS = ["*ij,ik,jk->ij", "*ijk,jl,kl->il", "*ij,*jk,*ik->", "*ij,jk,kl->li", "*ij,jk->ijk", "*ijk->ki", "*ii->i"]
EQUATIONS += ["*ij->", "*ij,*ij->ji", "*ijk,*kl->i", "*ij,*jk,*ik->ik", "ij,k->ik", "*i,*j->ij", "ij->j", "*ij,->ij"]
EQUATIONS += ["*ji,jk->ik", "*ij,jk->k"]


@pytest.mark.parametrize("name", THROUGHOUT)
@pytest.mark.parametrize("marked", EQUATIONS)
def test_einsum(name, marked, monkeypatch):
    monkeypatch.setattr(semirings, "SLAB", 1)
    inputs, equation = marked.partition("->")[0].split(","), marked.replace("*", "")
    operands = [operand(name, "csc" if "*" in own else "dense", *[4] * len(own.strip("*"))) for own in inputs]
    found = ss.einsum(equation, *operands, semiring=name)
    assert_close(found.to_dense(), expected(name, equation, *operands))
    assert type(found) is type(ss.einsum(equation, *operands))


def differentiable(function, *operands):
    def of_values(*values):
        given = [
            x.with_values(v) if isinstance(x, ss.SparseTensor) else v for x, v in zip(operands, values, strict=True)
        ]
        return function(*given).to_dense().nan_to_num(0, 0, 0)

    return of_values, [(x.values() if isinstance(x, ss.SparseTensor) else x).clone().requires_grad_() for x in operands]


@pytest.mark.parametrize("name", ["min_plus", "log", None])
@pytest.mark.parametrize(("kind", "shape"), [("dense", (4, 6)), ("dense", (4,)), ("csr", (4, 3)), ("coo", (4,))])
def test_derivatives(name, kind, shape):
    topk = 2 if name in (None, "log") and len(shape) == 2 else None
    a, b = operand(name, "csc", 5, 4), operand(name, kind, *shape)
    function, values = differentiable(lambda a, b: ss.matmul(a, b, semiring=name, topk=topk), a, b)
    assert gradcheck(function, values, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize("name", ["max_plus", "log"])
def test_derivatives_of_einsum(name):
    operands = sparse(4, 3, 5), dense(3, 2), dense(5, 2)
    assert gradcheck(
        *differentiable(lambda *x: ss.einsum("ijk,jl,kl->il", *x, semiring=name), *operands), fast_mode=True
    )


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_first_of_equal_terms_wins(kind, create_graph):
    A = ss.csc_tensor([0, 1, 2, 3], [0, 0, 0], torch.tensor([5.0, 0, 1], dtype=torch.float64)).requires_grad_()
    x = torch.tensor([[0.5], [2], [1]], dtype=torch.float64)
    found = ss.matmul(A, ss.asarray(x) if kind == "sparse" else x, semiring="min_plus").to_dense()
    assert found.item() == 2
    assert torch.autograd.grad(found.sum(), A, create_graph=create_graph)[0].values().tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["min_plus", "log"])
def test_extreme_values(name):
    zero = RINGS[name][2]
    x = torch.tensor([[1e4, zero, math.nan, -zero, 1], [1e4, zero, 1, 1, math.nan]], dtype=torch.float64)
    a = ss.asarray(torch.ones(1, 2, dtype=torch.float64))
    for b in (x, ss.asarray(x)):
        assert_close(ss.matmul(a, b, semiring=name).to_dense(), expected(name, "ij,jk->ik", a, x), equal_nan=True)


def test_half_types():
    a, b = sparse(4, 5, format="csr", dtype=torch.bfloat16), dense(5, 5, dtype=torch.bfloat16)
    assert_close(ss.matmul(a, b, semiring="min_plus"), expected("min_plus", "ij,jk->ik", a, b))


def test_torch_func():
    A, x = sparse(4, 5, format="csr"), dense(3, 5)
    for name in ("max_times", "log"):
        total = torch.func.grad(lambda x, name=name: ss.matmul(A, x, semiring=name).nan_to_num(0, 0, 0).sum())
        assert_close(torch.func.vmap(total)(x), torch.stack([*map(total, x)]))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kinds", ["sparse sparse", "sparse dense", "dense dense"])
@pytest.mark.parametrize("k", [0, 3, 120, 999])
def test_topk(format, kinds, k, monkeypatch):
    monkeypatch.setattr(semirings, "SLAB", 1)
    a, b = (
        sparse(9, 4, format=format, dtype=torch.float32),
        sparse(4, 300, dtype=torch.float32) * torch.randint(-9, 9, (300,)),
    )
    b = b * torch.where(torch.arange(300) % 100 == 7, math.nan, 1)
    a, b = (x if kind == "sparse" else x.to_dense() for x, kind in zip((a, b), kinds.split(), strict=True))
    whole, found = a @ b, ss.matmul(a, b, topk=k)
    ranked = whole.with_values(whole.values(), fill_value=-math.inf).to_dense() if "dense" not in kinds else whole
    best = ranked.argsort(dim=1, descending=True, stable=True)[:, :k]
    kept = torch.zeros(9, 300, dtype=torch.bool).scatter(1, best, True) & (ranked != -math.inf)
    assert_canonical(found)
    assert_close(found.tocoo().indices(), kept.nonzero().T)
    assert_close(found.tocoo().values(), ranked[kept], equal_nan=True)


@pytest.mark.parametrize("other", [sparse, dense])
def test_vmap_cannot_vary_the_entries_that_are_kept(other):
    A, B = sparse(5, 5, format="csr"), other(5, 5)
    with pytest.raises(NotImplementedError, match="vmap cannot vary"):
        torch.func.vmap(lambda x: ss.matmul(A.with_values(x), B, topk=2).values())(dense(2, A.nnz))


@pytest.mark.host
@pytest.mark.parametrize("name", ["min_plus", "log"])
def test_on_several_threads_between_guard_pages(name, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    guard_allocations(monkeypatch, at_end=True)
    A, X = sparse(3000, 300, format="csc", density=0.02).requires_grad_(), dense(40, 300).T.requires_grad_()
    found, weights = ss.matmul(A, X, semiring=name), dense(3000, 40)
    by_kernels, by_torch = (
        torch.autograd.grad(found, (A, X), weights, retain_graph=True, create_graph=again) for again in (False, True)
    )
    assert_close(by_kernels, by_torch)
    assert_close(found[::50], expected(name, "ij,jk->ik", A[::50], X))


@pytest.mark.host
def test_bool_products_stay_one_byte_wide(monkeypatch):
    monkeypatch.setattr(ss._kernels, "forced", "cpu")  # The portable kernels also hold a slab of terms.
    A, X = sparse(300, 300, format="csr", density=0.02) > 0, dense(300, 600) > 1
    assert_close(torch.einsum("ji,jk->ik", A, X), A.to_dense().T.double() @ X.double() > 0)
    for product in (lambda: A @ X, lambda: torch.einsum("ji,jk->ik", A, X)):
        assert bytes_allocated(product) < 2 * X.numel()


@pytest.mark.parametrize("name", ["min_plus", "log"])
def test_too_large_to_densify(name):
    A, x = huge(format="csr"), torch.rand(HUGE, 2, dtype=torch.float64)
    results = [ss.matmul(A, b, semiring=name, topk=k) for b, k in ((A, None), (A, 3), (x, None), (A[0], None))]
    results.append(ss.einsum("ij,ik,jk->ij", A, x, x, semiring=name))
    for found in results:
        numbers = found.values() if isinstance(found, ss.SparseTensor) else found[found.isfinite()]
        assert torch.autograd.grad(numbers.sum(), A)[0].values().sum() >= 0.999 * len(numbers) > 0


def test_intermediates_stay_sparse():
    T, x, y = huge(HUGE, HUGE, 3), dense(3, 2), dense(HUGE, 2)
    in_steps, at_once = (
        ss.einsum("ijk,kl,jl->il", T, x, y, semiring="min_plus", optimize=path)
        for path in ([(0, 1), (0, 1)], [(0, 1, 2)])
    )
    assert_close(in_steps, at_once)


def test_a_sparse_vector_reads_only_its_rows():
    A = ss.asarray(torch.tensor([[1.0, 2], [math.nan, math.nan]]))
    assert (ss.coo_tensor([[0]], [3.0], (2,)) @ A).tolist() == [3, 6]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: ss.matmul(A, A, semiring="tropical"), ValueError, "'min_plus'.*not 'tropical'"),
        (lambda A: ss.matmul(A + 1, A, semiring="min_plus"), ValueError, "fill_value 1"),
        (lambda A: ss.einsum("ij->i", A - math.inf, semiring="min_plus"), ValueError, "fill_value -inf"),
        (lambda A: ss.matmul(A.long(), A.long(), semiring="min_plus"), RuntimeError, "floating-point"),
        (lambda A: ss.matmul(A, A, semiring="or_and"), RuntimeError, "x != 0"),
        (lambda A: ss.matmul(A, A[:2], semiring="log"), RuntimeError, "cannot be multiplied"),
        (lambda A: ss.matmul(A, A, topk=-1), ValueError, "0 or more"),
        (lambda A: ss.matmul(A, A[0], topk=1), RuntimeError, "two real matrices"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sparse(3, 3))
