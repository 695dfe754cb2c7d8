import operator

import pytest
import torch
from oracle import DTYPES, HUGE, assert_equals_dense, check, check_stays_sparse, dense, huge, sparse
from torch.nn import functional as F
from torch.testing import assert_close

import sparsum as ss
from sparsum._ops.elementwise import pointwise
from sparsum._tensor import operators


@pytest.mark.parametrize("name", (pointwise.GENERAL + pointwise.COMPARISONS + " " + pointwise.CONJUNCTIONS).split())
def test_every_name_in_every_form(name):
    """The OpInfo tests try each function's arguments. This finds some that torch takes, and tries every form."""
    function = getattr(torch, name)
    for dtype in (torch.float64, torch.int64):
        A, B = sparse(3, 4, format="csr", dtype=dtype), sparse(3, 4, dtype=dtype, fill=1)
        for args in [(A, B), (A,), (A, 1), (A, B, 0.3), (A, 0.1, 2.0), (1, A)]:
            plain = [x.to_dense() if isinstance(x, torch.Tensor) else x for x in args]
            try:
                expected = function(*plain)
            except (TypeError, RuntimeError):
                continue
            assert_equals_dense(function(*args), expected)
            assert isinstance(function(*args), ss.SparseTensor)
            if hasattr(A, f"{name}_") and args[0] is A:
                assert_equals_dense(getattr(A.clone(), f"{name}_")(*args[1:]), expected.to(dtype))
            return
    pytest.fail("no arguments fitted")


@pytest.mark.parametrize("symbol", [name for name in (*operators.BINARY, *operators.COMPARISONS) if name != "matmul"])
def test_operators(symbol):
    function = getattr(operator, f"__{symbol}__")
    A, B, D = (
        sparse(3, 4, dtype=torch.int64, fill=2),
        sparse(4, dtype=torch.int64, fill=1),
        dense(3, 4, dtype=torch.int64),
    )
    for operands in [(A, B), (A, 2), (2, A)]:
        check(function, *operands, is_sparse=True)
    for operands in [(A, D), (D, A), (torch.nn.Parameter(D, requires_grad=False), A)]:
        check(function, *operands, is_sparse=False)
    if symbol in operators.BINARY and symbol != "truediv":
        for target in (A, D):
            check(lambda a, b: getattr(operator, f"__i{symbol}__")(a.clone(), b), target, B)


RESULTS = {
    "exp": (lambda A, B, D: A.exp() - abs(-B), True),
    "activations": (lambda A, B, D: F.gelu(A) + F.leaky_relu(B * 1, 0.1, inplace=True) + F.softplus(A), True),
    "clamp": (lambda A, B, D: A.clamp(min=B - 1).clamp_(max=0.5), True),
    "clamp, dense": (lambda A, B, D: A.clamp(min=D), False),
    "lerp": (lambda A, B, D: A.lerp(B, 0.3), True),
    "addcmul": (lambda A, B, D: torch.addcmul(A + 1, B, D, value=2), True),
    "addcmul, no zero": (lambda A, B, D: torch.addcmul(A, B + 1, B - 1, value=2), True),
    "addcmul, dense": (lambda A, B, D: torch.addcmul(D, A, B), False),
    "addcdiv": (lambda A, B, D: A.addcdiv(B, D, value=-3), True),
    "addcdiv, dense": (lambda A, B, D: A.addcdiv(D, B + 9), False),
    "0-d sum": (lambda A, B, D: A + D.sum(), False),
    "0-d product": (lambda A, B, D: A * D.sum(), True),
    "0-d comparison": (lambda A, B, D: D.mean() < A, True),
    "and": (lambda A, B, D: (A > 0) & (D > 0), True),
    "or": (lambda A, B, D: (A > 0) | (D > 0), False),
    "where": (lambda A, B, D: torch.where(A > 0, B, 2.0), True),
    "where, selecting": (lambda A, B, D: torch.where(D > 0, A, B), True),
    "where, two fills": (lambda A, B, D: A.where(D > 0, B + 1), False),
    "masked_fill": (lambda A, B, D: A.masked_fill(D[0] > 0, 0), True),
    "masked_fill, sparse mask": (lambda A, B, D: A.masked_fill(B > 0, 5), True),
    "masked_fill, two fills": (lambda A, B, D: A.masked_fill(D > 0, 5), False),
    "masked_fill, dense": (lambda A, B, D: D.masked_fill(A > 0, -torch.inf), False),
    "mse_loss": (lambda A, B, D: F.mse_loss(A, B, reduction="sum") + F.l1_loss(A, D, reduction="sum"), False),
    "complex parts": (lambda A, B, D: torch.complex(A, B + 1).H.imag.T * torch.complex(A, B).real, True),
    "copy_": (lambda A, B, D: A.clone().copy_(B + 1).add_(A), True),
    "dense in place": (lambda A, B, D: D.clone().mul_(A).add_(B), False),
}


@pytest.mark.parametrize("name", RESULTS)
def test_values_gradients_and_kinds(format, name):
    function, is_sparse = RESULTS[name]
    check(function, sparse(4, 5, format=format), sparse(4, 5), dense(4, 5), is_sparse=is_sparse)


def test_out(format):
    A, B, out = sparse(3, 4), sparse(3, 4), sparse(3, 4, format=format)
    assert torch.maximum(A, B, out=out) is out
    assert out.format == format
    assert_equals_dense(out, torch.maximum(A.to_dense(), B.to_dense()))
    assert_close(torch.sin(A, out=dense(0)), A.to_dense().sin())


def test_products_annihilate_nan_in_fused_forms():
    A, zero = ss.asarray([[2.0, 0]]), ss.asarray([[1.0, 0]])
    assert_equals_dense(A.addcdiv(A, zero), torch.tensor([[4.0, 0]]))
    assert_equals_dense(A.addcmul(A, torch.tensor([1, torch.nan]), value=torch.inf), torch.tensor([[torch.inf, 0]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_keep_the_pattern(format, dtype):
    A = sparse(3, 4, format=format, dtype=dtype, fill=1)
    for function in (torch.zeros_like, torch.ones_like, lambda A: torch.full_like(A, 3, dtype=torch.int8)):
        assert check(function, A, gradient=False).nnz == A.nnz
    assert check(lambda A: A.clone().zero_(), A, gradient=False).nnz == A.nnz
    assert check(lambda A: A.clone().fill_(torch.tensor(1)), A, gradient=False).nnz == A.nnz


def test_random_functions_see_stored_entries(format):
    A = sparse(30, 40, format=format)
    for result in (torch.rand_like(A), A.clone().uniform_(1, 2)):
        assert torch.equal(result.to_dense() > 0, A.to_dense() != 0)
    dropped = F.dropout(A.requires_grad_(), 0.75)
    dropped.sum().backward()
    assert set(A.grad.values().tolist()) == {0, 4}
    assert_close(dropped.values(), A.values() * A.grad.values())
    assert F.dropout(A, training=False) is A
    with pytest.raises(ValueError, match="fill_value of 0"):
        F.dropout(A + 1)


def test_sparse_mask(format):
    A, D = sparse(4, 5, format=format), dense(4, 5).requires_grad_()
    for source in (D, ss.asarray(D) + 0):
        assert_equals_dense(source.sparse_mask(A), D * (A.to_dense() != 0))
    D.sparse_mask(A).sum().backward()
    assert_close(D.grad, (A.to_dense() != 0).double())


def test_whole_comparisons(format):
    A = huge(format=format).detach()
    assert torch.equal(A, A.tocoo())
    assert A.allclose(A + 1e-10)
    assert not A.allclose(A.with_values(A.values(), fill_value=1))
    full = sparse(2, 2, density=1)
    assert full.equal(full.with_values(full.values(), fill_value=7))
    assert full.equal(full.to_dense())


def test_huge_operands_stay_sparse(format):
    def function(A, B, row):
        chosen = torch.where(row > 0, A, B).masked_fill(B > 1, 3)
        return F.mse_loss(F.dropout(chosen).addcdiv(A, B.exp()).tanh_(), A.lerp(B, 0.5), reduction="sum")

    A, B = huge(format=format), huge()
    check_stays_sparse(function, A, B, dense(HUGE))


def test_filling_with_a_tensor_never_drops_its_derivative(format):
    A, t = sparse(4, 5, format=format), dense()
    check(torch.fill, A, t, is_sparse=False)
    assert torch.func.jvp(lambda x: torch.fill(A, x).sum(), (t,), (t,))[1].isclose(20 * t)
    with pytest.raises(RuntimeError, match="derivative"):
        torch.func.jvp(lambda x: A.clone().fill_(x).sum(), (t,), (t,))
    with pytest.raises(RuntimeError, match="derivative"):
        A.fill_(t.requires_grad_())


@pytest.mark.parametrize("fill", [0, -1])
def test_prelu_and_glu(format, fill):
    for A in (sparse(4, 6, format=format, fill=fill), sparse(2, 6, 4, fill=fill)):
        for weight in (dense(), dense(1), dense(6)):
            check(F.prelu, A, weight, is_sparse=fill == 0)
        for dim in (0, -1):
            check(lambda A, dim=dim: F.glu(A, dim), A, is_sparse=True)
    with pytest.raises(RuntimeError):
        F.prelu(A, dense(4))
    with pytest.raises(RuntimeError, match="even"):
        F.glu(A[:1], 0)
    check_stays_sparse(lambda A: F.glu(F.prelu(A, dense(HUGE))), huge(format=format))


def test_dropout_follows_torchs_seed():
    A, draws = sparse(40, 40), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws += [F.dropout(A).values(), F.dropout(A).values()]
    assert [torch.equal(draws[0], other) for other in draws[1:5]] == [False, True, False, False]
