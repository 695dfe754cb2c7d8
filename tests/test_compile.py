"""torch.compile and torch.func."""

import pytest
import torch
from oracle import assert_equals_dense, dense, sparse
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

import sparsum as ss


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def check_compiled(function, *operands, fullgraph=True):
    found, expected = torch.compile(function, fullgraph=fullgraph, backend="aot_eager")(*operands), function(*operands)
    assert type(found) is type(expected)
    assert_equals_dense(found, expected.to_dense())
    gradients = (torch.autograd.grad((x * x).sum(), operands, materialize_grads=True) for x in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert type(ours) is type(theirs)
        assert_equals_dense(ours, theirs.to_dense())


WHOLE_GRAPHS = {
    "products": lambda A, B, X: (A @ X).T @ (B @ X) + (X.T @ X) * (A @ X[:, 0]).sum(),
    "one pattern": lambda A, B, X: (A * B - A / 2) @ X + A.sum(1, keepdim=True),
    "with_values": lambda A, B, X: A.with_values(B.values().exp()) @ X,
    "a sparse result with a fill": lambda A, B, X: A * X[:, 0] + 1,
}


@pytest.mark.parametrize("name", WHOLE_GRAPHS)
def test_whole_graphs(format, name):
    A = sparse(5, 6, format=format)
    check_compiled(WHOLE_GRAPHS[name], *(x.requires_grad_() for x in (A, A * 3, dense(6, 3))))


def test_other_operations_break_the_graph():
    def function(A, B, v):
        return ((A + B) @ A.T).T @ ss.coo_tensor([[0, 1], [1, 0]], v, (5, 2)).tocsr()

    operands = sparse(5, 6, format="csr"), sparse(5, 6), dense(2)
    check_compiled(function, *(x.requires_grad_() for x in operands), fullgraph=False)


def test_a_graph_for_one_pattern_is_not_used_for_two():
    function = torch.compile(lambda A, B: (A * B).sum(1), backend="aot_eager")
    A, B = ss.asarray(torch.eye(4)), ss.asarray(torch.eye(4).flip(0))
    assert (function(A, A * 2).tolist(), function(A, B).tolist()) == ([2] * 4, [0] * 4)


def test_new_shapes_and_patterns_do_not_compile_again():
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(lambda A, X: A.T @ X, backend=counter, fullgraph=True)
    for n in range(5, 10):
        A, X = sparse(n, n + 3, format="csr").requires_grad_(), dense(n, 4)
        assert_close(function(A, X), A.T @ X)
    assert counter.frame_count == 2


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).square().sum()),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, 2 * x])),
    "hessian": lambda f: jacfwd(grad(lambda x: f(x).square().sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(format, name):
    transform, A, B = TRANSFORMS[name], sparse(5, 6, format=format), sparse(5, 6).requires_grad_()
    D, E, x, v, at = A.to_dense(), B.to_dense(), dense(6), dense(A.nnz), tuple(A.indices())
    assert_close(transform(lambda x: B.T @ (A @ x))(x), transform(lambda x: E.T @ (D @ x))(x))
    found = transform(lambda v: ((A.with_values(v) + B) @ A.T).sum(1))(v)
    assert_close(found, transform(lambda v: ((D.index_put(at, v) + E) @ D.T).sum(1))(v))


def test_a_sparse_argument_of_a_transform_is_refused():
    with pytest.raises(NotImplementedError, match="close over"):
        grad(lambda A: (A @ dense(3)).sum())(sparse(3, 3))
