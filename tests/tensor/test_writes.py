"""Rule 7: a write by any route lands or raises."""

import copy
import pickle

import numpy as np
import pytest
import torch
from oracle import check, dense, sparse
from torch.autograd import forward_ad
from torch.testing import assert_close

import sparsum as ss

LOST = "would not reach the original"

DENSE_COPIES = {
    "diagonal": lambda A: A.diagonal(),
    "einsum's diagonal": lambda A: torch.einsum("ii->i", A).values(),
    "values of a slice": lambda A: A[:2].values(),
    "values of a row": lambda A: next(iter(A)).values(),
    "private values": lambda A: A[1:]._values(),
    "values of a detached reshape": lambda A: A.reshape(9).detach().values(),
    "values of a permutation": lambda A: A.tocoo().T.values(),
}
ALIASES = {
    "itself": lambda x: x,
    "slice": lambda x: x[:2],
    "element": lambda x: x[0],
    "data": lambda x: x.data,
    "detach": lambda x: x.detach(),
    "iteration": lambda x: next(iter(x)),
    "split": lambda x: x.split(1)[1],
    "view": lambda x: x.view(1, -1).T.contiguous().to(x.dtype),
    "broadcast": lambda x: torch.broadcast_tensors(torch.ones(1), x)[1],
    "with_values": lambda x: ss.eye(len(x)).with_values(x).values(),
}
WRITES = [
    lambda x: x.zero_(),
    lambda x: x.__setitem__(..., 1),
    lambda x: x.__iadd__(1),
    lambda x: torch.nn.init.uniform_(x),
    lambda x: torch.ones(x.shape, out=x),
    lambda x: torch.frexp(x.clone(), out=(x, x.int())),
    lambda x: torch._foreach_mul_([x.clone(), x], 2),
    lambda x: torch.nn.functional.relu(x, inplace=True),
    lambda x: torch.ops.aten.add_.Scalar(x, 1),
]


@pytest.mark.parametrize("name", DENSE_COPIES)
def test_a_write_to_a_dense_copy_raises(format, name):
    found = DENSE_COPIES[name](sparse(3, 3, format=format, density=1))
    before = found.clone()
    for alias in ALIASES.values():
        for write in WRITES:
            with pytest.raises(RuntimeError, match=LOST):
                write(alias(found))
    assert torch.equal(found, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda A: A[1, 2].zero_(),
        lambda A: A[0].unbind()[1].fill_(2),
        lambda A: A[0][1].__iadd__(1),
        lambda A: A[:2].data.mul_(2),
        lambda A: torch._foreach_zero_([A[:2]]),
        lambda A: A[:2].with_values(A[:2].values()).mul_(2),
        lambda A: torch.nn.functional.embedding(torch.tensor([0]), A.diagonal()[None], max_norm=1e-9),
    ],
)
def test_other_lost_writes_raise(format, write):
    with pytest.raises(RuntimeError, match=LOST):
        write(sparse(3, 3, format=format, density=1))


@pytest.mark.host
def test_a_copys_numpy_array_is_read_only():
    diagonal = ss.eye(3).diagonal()
    for array in (diagonal.numpy(), np.asarray(diagonal[1:])):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 5
    assert diagonal.clone().numpy().flags.writeable


def increment(element):
    element += 1


@pytest.mark.parametrize(
    "write",
    [
        lambda A: A.conj_physical().mul_(2),
        lambda A: A.conj().real.positive().mul_(2),
        lambda A: increment(A[1, -1]),
        lambda A: torch._foreach_mul_([A.detach(), A.data], 3),
    ],
)
def test_writes_that_land(format, write):
    A = sparse(3, 3, format=format)
    D = A.to_dense()
    write(A), write(D)
    assert_close(A.to_dense(), D)


def test_a_layers_weight_refuses_a_new_fill():
    layer = ss.nn.SparseLinear(ss.eye(2))
    with torch.no_grad(), pytest.raises(RuntimeError, match="set_weight"):
        layer.weight.add_(1)
    assert layer.values.tolist() == [1, 1]


def forward_gradient(function):
    def derivative(v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(v, torch.ones_like(v)))).tangent

    return derivative


TRANSFORMS = [torch.func.grad, torch.func.jacfwd, lambda f: lambda v: torch.vmap(f)(v[None]), forward_gradient]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_writes_under_a_transform(format, transform):
    def written(make):
        def function(v):
            A = make(own := v * 1)
            detached = A.detach()
            A.mul_(3)
            total = own.sum() if isinstance(A, ss.SparseTensor) else A.sum()
            A += 1
            return total + (A * detached).sum()

        return function

    v, eye = torch.tensor([1.0, 2]), ss.eye(2, format=format)
    assert_close(transform(written(eye.with_values))(v), transform(written(torch.diag))(v))
    for write in (lambda A: A.diagonal()[:1].add_(1), lambda A: A[:1].values().add_(1), lambda A: A.detach().add_(1)):
        with pytest.raises(RuntimeError, match=LOST):
            transform(lambda v, write=write: write(eye.with_values(v * 1)).sum())(v)


@pytest.mark.parametrize(
    "write",
    [lambda A, S: A.diagonal()[:2].add_(1), lambda A, S: S.values().add_(1), lambda A, S: A[0].unbind()[0].add_(1)],
)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_lost_write_raises_in_compiled_code(write, compiler):
    torch.compiler.reset()
    A = sparse(3, 3, format="csr", density=1)
    with pytest.raises(RuntimeError, match=f"{LOST}|cannot be compiled"):
        torch.compile(write, backend=compiler)(A, A[:2])


def test_a_dense_copy_reads_as_a_plain_tensor(format):
    def function(A):
        A = A.clone()
        A[0, 1] += A[2, 2]
        return A @ A.diagonal() + A.diagonal().clone().mul_(2) + (A.diagonal() * A).sum(0) + A[0].dot(A.diagonal())

    assert type(check(function, sparse(3, 3, format=format, density=0.8))) is torch.Tensor
    diagonal = sparse(3, 3).diagonal()
    for twin in (pickle.loads(pickle.dumps(diagonal)), copy.deepcopy(diagonal), diagonal[[0, 1, 2]]):
        assert torch.equal(twin.add_(0), diagonal)
    assert repr(diagonal).startswith("tensor(")


def test_a_dense_copy_has_its_own_gradient():
    values = sparse(3, 3, density=1).requires_grad_()[:2].values()
    assert_close(torch.autograd.grad(values.square().sum(), values)[0], 2 * values)


def test_a_write_through_values_has_its_gradient(format):
    A, k, x = sparse(4, 5, format=format), dense().requires_grad_(), dense(5)
    before, earlier = A.to_dense(), A.detach()
    A.values().mul_(k)
    for product in (A @ x, x @ A.T, A.clone() @ x):
        torch.testing.assert_close(torch.autograd.grad(product.sum(), k, retain_graph=True)[0], (before @ x).sum())
    for alias in (earlier, A.detach(), A.data, A.detach().T.T):
        assert not (alias @ x).requires_grad
        torch.testing.assert_close(alias.to_dense(), before * k.item())


def test_a_write_through_detached_values_has_none(format):
    A, k = sparse(4, 5, format=format), dense().requires_grad_()
    A.data.values().mul_(k)
    assert not A.sum().requires_grad
