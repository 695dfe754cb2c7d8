"""scaled_dot_product_attention with a sparse mask, against the dense mask."""

import math

import pytest
import torch
from guard_pages import guard_allocations
from oracle import FORMATS, HUGE, dense, huge, sparse
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import sparsum as ss
from sparsum._autograd import attention as implementation
from sparsum._pattern import Pattern


def bias(*shape, format="coo"):
    return sparse(*shape, format=format, fill=-math.inf, density=0.3)


def agree(q, k, v, mask, dense_mask=None, **options):
    leaves = [x.requires_grad_() for x in (q, k, v, mask) if x.is_floating_point()]
    found = attention(q, k, v, mask, **options)
    options.pop("is_causal", None)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = attention(q, k, v, mask.to_dense() if dense_mask is None else dense_mask, **options)
    assert_close(found, wanted)
    weights = torch.randn_like(wanted)
    for pair in zip(
        *(torch.autograd.grad(x, leaves, weights, materialize_grads=True) for x in (found, wanted)), strict=True
    ):
        assert_close(*(x.to_dense() for x in pair))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("batch", [(), (2, 4)])
def test_masks_and_biases(format, batch):
    q, k, v = dense(*batch, 9, 3), dense(*batch, 6, 3), dense(*batch, 6, 5)
    agree(q, k, v, bias(9, 6, format=format), scale=30)
    agree(q, k, v, sparse(9, 6, format=format) > 0)


@pytest.mark.parametrize("shape", [(2, 1, 9, 6), (4, 9, 6), (2, 4, 9, 6), (1, 1, 9, 6), (2, 1, 1, 6), (9, 1)])
def test_masks_that_broadcast(shape):
    agree(dense(2, 9, 4, 3).transpose(1, 2), dense(1, 4, 6, 3), dense(2, 1, 6, 5), bias(*shape))


@pytest.mark.host
def test_on_several_threads_between_guard_pages(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    guard_allocations(monkeypatch, at_end=True)
    agree(dense(4, 300, 3), dense(4, 200, 3), dense(4, 200, 5), bias(300, 200))


def test_grouped_queries_and_causal_masks():
    q, k, v, mask = dense(2, 4, 6, 3), dense(2, 2, 6, 3), dense(2, 2, 6, 5), sparse(6, 6) != 0
    agree(q, k, v, mask, mask.to_dense().tril(), enable_gqa=True, is_causal=True)


@pytest.mark.parametrize(("rows", "columns", "width"), [(0, 3, 3), (3, 0, 3), (3, 3, 0), (3, 3, 300)])
def test_empty_and_wide(rows, columns, width):
    agree(dense(rows, 3), dense(columns, 3), dense(columns, width), bias(rows, columns))


@pytest.mark.parametrize("longest", [2, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrower_floats(dtype, longest, monkeypatch):
    monkeypatch.setattr(implementation, "LONGEST_IN_FLOAT32", longest)
    x, mask = dense(4, 20, 16).to(dtype), sparse(20, 20) != 0
    assert_close(attention(x, x, x, mask), attention(x.double(), x.double(), x.double(), mask.to_dense()).to(dtype))


@pytest.mark.parametrize("p", [0, 0.4])
def test_derivatives(p):
    mask = bias(4, 4, format="csr")

    def function(x, v, values):
        torch.manual_seed(0)
        return attention(x, x, v, mask.with_values(values, fill_value=-math.inf), p)

    operands = [x.requires_grad_() for x in (dense(4, 3), dense(4, 5), mask.values().clone())]
    assert gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, operands, fast_mode=True)


def test_dropout_drops_weights_for_each_head():
    mask, nothing = ss.asarray(torch.ones(500, 5, dtype=torch.bool)), torch.zeros(4, 500, 3, dtype=torch.float64)
    weights = attention(nothing, nothing[:, :5], torch.eye(5, dtype=torch.float64), mask, 0.25) * 5 * 0.75
    assert_close(weights, weights.round())
    assert_close([weights.mean().item(), (weights[0] * weights[1]).mean().item()], [0.75, 0.75**2], rtol=0.08, atol=0)


def test_too_large_to_densify_and_keeps_nothing_for_each_entry():
    mask, x, sizes = huge(format="csr").detach() != 0, dense(HUGE, 1).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        out = attention(x, x, x, mask)
    out.sum().backward()
    assert x.grad.count_nonzero() == 50
    assert sum(size % mask.nnz == 0 for size in sizes) <= 1  # The mask's own values.


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (lambda: sparse(3, 3), ValueError, "fill_value=-torch.inf"),
        (lambda: sparse(3, 3) == 0, ValueError, "every position"),
        (lambda: sparse(3, 3).long(), RuntimeError, "A != 0"),
        (lambda: bias(2, 3, 3), RuntimeError, "does not broadcast"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        attention(dense(3, 2), dense(3, 2), dense(3, 2), mask())


@pytest.mark.parametrize(("dim", "equation"), [(1, "ijh,jhd->ihd"), (0, "ijh,id->hdj")])
def test_the_einsum_spelling_sorts_no_heads(dim, equation, monkeypatch):
    A, x = sparse(6, 6, format="csr").requires_grad_(), dense(6, 2, 3).requires_grad_()

    def layer(copy):
        weights = torch.sparse.softmax(copy(ss.einsum("ij,ihd,jhd->ijh", A, x, x)), dim)
        out = ss.einsum(equation, weights, x if dim else x[:, 0])
        return out, *(each.to_dense() for each in torch.autograd.grad(out.square().sum(), (A, x)))

    on_a_pattern_of_its_own, grouped = layer(lambda S: ss.coo_tensor(S.indices(), S.values(), S.shape)), Pattern.grouped
    monkeypatch.setattr(Pattern, "grouped", lambda self, dims: len(self.shape) == 2 and grouped(self, dims))
    assert_close(layer(lambda S: S), on_a_pattern_of_its_own)
