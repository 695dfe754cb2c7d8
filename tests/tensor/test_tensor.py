"""Sharing, writing, autograd's engine, and the caches."""

import gc
import weakref

import pytest
import torch
from oracle import assert_equals_dense, check, dense, sparse
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsum as ss
from sparsum._pattern import derived


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_aliases_see_every_write(format):
    A, B = sparse(4, 5, format=format), sparse(4, 5)
    expected, values, detached, flipped = A.to_dense(), A.values(), A.detach(), A.T
    values.mul_(2)
    A.data.add_(1)
    assert_close(values, A.values())
    flipped += B.T
    for alias in (A, detached, flipped.T):
        assert_equals_dense(alias, expected * 2 + 1 + B.to_dense())


def test_results_share_nothing(format):
    A = sparse(4, 5, format=format)
    expected = A.to_dense()
    for result in (A.clone(), A + 0, A * 1, A.tocoo().tocsc().tocsr(), ss.SparseTensor(A, layout=format)):
        result.values().zero_()
    assert_equals_dense(A, expected)


def test_writes_that_would_be_lost_or_dense_raise():
    A = sparse(3, 3)
    expected = A.to_dense()
    with pytest.raises(RuntimeError, match="clone"):
        A.T.mul_(2)
    with pytest.raises(RuntimeError, match="result is dense"):
        A += dense(3, 3)
    with pytest.raises(RuntimeError, match="can't be cast"):
        A *= 1j
    with pytest.raises(RuntimeError, match="leaf"):
        A.requires_grad_().mul_(2)
    assert_equals_dense(A, expected)


def test_a_dense_result_does_not_fit_a_sparse_out():
    with pytest.raises(RuntimeError, match="result is dense"):
        torch.sin(dense(3, 3), out=sparse(3, 3))


def test_in_place_operations_are_recorded(format):
    check(lambda A, B, D: A.clone().mul_(D).add_(B).mul_(A), sparse(4, 5, format=format), sparse(4, 5), dense(5))


def test_a_transpose_sees_the_history_of_a_later_write():
    A, scale = sparse(3, 4, format="csr"), dense().requires_grad_()
    flipped, total = A.T, A.sum()
    A *= scale
    flipped.sum().backward()
    assert_close(scale.grad, total)


def test_setting_data(format):
    P, new = torch.nn.Parameter(sparse(3, 4, format=format)), sparse(2, 2, dtype=torch.float32)
    P.data = new
    assert (P.shape, P.dtype, P.requires_grad) == (new.shape, new.dtype, True)
    assert_equals_dense(P, new.to_dense())


def test_gradients_do_not_alias_and_accumulate(format):
    A = sparse(3, 4, format=format).requires_grad_()
    B = A.detach().clone().requires_grad_()
    (A + B).sum().backward()
    (A * 2 + A).sum().backward()
    assert (A.grad.values().unique().item(), B.grad.values().unique().item()) == (4, 1)


@pytest.mark.parametrize("write", [lambda P: P.mul_(10), lambda P: P.detach().values().mul_(10)])
def test_a_write_before_backward_is_noticed(format, write):
    P, X = sparse(3, 4, format=format).requires_grad_(), dense(4, 2).requires_grad_()
    loss = (P @ X).sum()
    with torch.no_grad():
        write(P)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_write_through_an_alias_of_a_result_is_noticed():
    result = sparse(3, 4).requires_grad_() * 2
    result.values().mul_(3)
    with pytest.raises(RuntimeError, match="alias"):
        result.sum()


@pytest.mark.parametrize("start", [torch.autograd.backward, lambda result, gradient: result.backward(gradient)])
@pytest.mark.parametrize("kind", ["dense", "sparse", "native"])
def test_an_incoming_gradient_is_projected(format, start, kind):
    A, G = sparse(4, 5, format=format).requires_grad_(), sparse(4, 5)
    start(A * 2, {"dense": G.to_dense(), "sparse": G, "native": G.to_native()}[kind])
    assert_close(A.grad.values(), 2 * G.to_dense()[tuple(A.indices())])


def test_hooks_and_checkpoints_run_with_sparse_tensors(format):
    A, X = sparse(4, 4, format=format).requires_grad_(), dense(4, 2)
    (expected,) = torch.autograd.grad((A @ (A @ X)).sum(), A)
    A.register_hook(lambda gradient: torch.mul(gradient, 2))
    (found,) = torch.autograd.grad(checkpoint(lambda A: torch.matmul(A, A @ X), A, use_reentrant=False).sum(), A)
    assert_close(found.values(), 2 * expected.values())


@pytest.mark.parametrize("call", [torch.linalg.qr, torch.Tensor.numpy, torch.Tensor.data_ptr, torch.from_dlpack])
def test_unsupported_functions_name_the_remedy(call):
    with pytest.raises(NotImplementedError, match=r"torch\..*to_dense\(\)"):
        call(sparse(3, 3))


def test_a_cache_filled_in_inference_mode_serves_training(format):
    A, X = sparse(4, 5, format=format), dense(4, 2)
    with torch.inference_mode():
        A.T @ X, A.sum(0), A.tocoo()
    check(lambda A, X: (A * A.sum(0)).T @ X, A, X)


def test_caches_die_with_their_patterns_and_are_bounded(format):
    gc.disable()
    try:
        A = sparse(30, 30, format=format, density=0.1)
        result = (A @ A + A).tocsc()
        stores = [weakref.ref(tensor._pattern.store) for tensor in (A, result)]
        del A, result
        assert [store() for store in stores] == [None, None]
    finally:
        gc.enable()
    first = power = sparse(5, 6)
    for _ in range(3 * derived.MOST_RESULTS):
        power = power.T
    assert len(derived._results) <= derived.MOST_RESULTS
    assert_equals_dense(power, first.to_dense())


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_contiguous_transpose_is_a_copy_where_a_dense_one_is(format, rows):
    def write(A):
        A = A.clone()
        return A.T.contiguous().mul_(2), A

    check(write, sparse(rows, 5, format=format), gradient=False)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_dense_leaf_keeps_all_of_a_dense_gradient_after_a_sparse_one(format, create_graph):
    mask, weights, leaf = sparse(4, 5, format=format), dense(4, 5), dense(4, 5).requires_grad_()
    with leaf.register_hook(lambda gradient: gradient * mask):
        leaf.sum().backward(create_graph=create_graph)
    (leaf * weights).sum().backward(create_graph=create_graph)
    assert_equals_dense(leaf.grad, mask.to_dense() + weights)


def test_a_sparse_leaf_gets_a_dense_gradient_on_its_pattern(format):
    A, noise = sparse(4, 5, format=format).requires_grad_(), dense(4, 5)
    expected = (1 + noise).sparse_mask(A).values()
    A.register_hook(lambda gradient: gradient + noise)
    assert_close(torch.autograd.grad(A.sum(), A)[0].values(), expected)
    for passes in (1, 2):
        A.sum().backward()
        assert_close(A.grad.values(), passes * expected)


@pytest.mark.host
def test_what_a_pattern_keeps_is_a_small_multiple_of_its_size():
    def index_bytes():
        gc.collect()
        arrays = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.dtype in (torch.int32, torch.int64))
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in arrays}.values())

    A = ss.random((40_000, 40_000), density=2.5e-4).requires_grad_()
    before = index_bytes()
    for product in (lambda: A @ A, lambda: A @ A.T, lambda: A.T @ A, lambda: A.flip(0).flip(1).tocoo().T + A):
        product().sum().backward()
    assert index_bytes() - before < 4 * A.nbytes
    held = A @ A
    assert (A @ A)._pattern.is_same(held._pattern)
