"""torch.compile and torch.func."""

import copy
import operator
import shutil

import pytest
import torch
from oracle import assert_equals_dense, dense, sparse
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

import sparsum as ss
from sparsum._autograd.products import spmm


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


@pytest.mark.parametrize("name", ["T", "mT", "H", "mH"])
def test_every_transposing_attribute_compiles(name):
    function = torch.compile(lambda A, X: getattr(A, name) @ X, backend="aot_eager", fullgraph=True)
    A, X = sparse(5, 8, format="csr"), dense(5, 4)
    assert_close(function(A, X), A.to_dense().T @ X)


def test_new_shapes_and_patterns_do_not_compile_again():
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(lambda A, X: A.T @ X, backend=counter, fullgraph=True)
    for n in range(5, 10):
        A, X = sparse(n, n + 3, format="csr").requires_grad_(), dense(n, 4)
        assert_close(function(A, X), A.T @ X)
    assert counter.frame_count == 2


class Model(nn.Module):
    def __init__(self, format):
        super().__init__()
        self.A, self.B = nn.Parameter(sparse(5, 6, format=format)), nn.Buffer(sparse(5, 5, format=format))
        self.linear = ss.nn.SparseLinear(sparse(4, 3, format=format), dense(4))

    def forward(self, X):
        return self.linear(self.B @ (self.A.relu() @ X)).tanh().sum() + self.A.square().sum()


def check_training(model, backend):
    """Values change in place, and then every pattern changes, under one compiled function."""
    twin, X = copy.deepcopy(model), dense(6, 3)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for state in (model.state_dict(), Model(model.A.format).state_dict()):
        for module in (model, twin):
            module.load_state_dict(copy.deepcopy(state))
        for module in (compiled, twin):
            optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
            for _ in range(2):
                optimizer.zero_grad(set_to_none=False)
                module(X).backward()
                optimizer.step()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert type(ours.grad) is type(theirs.grad)
            assert_equals_dense([ours, ours.grad], [theirs.to_dense(), theirs.grad.to_dense()])


def test_modules_train_in_one_graph(format):
    check_training(Model(format), "aot_eager")


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="inductor needs a C++ compiler")
def test_inductor():
    check_training(Model("csr"), "inductor")
    A = sparse(3, 4).requires_grad_()
    B = A.detach().clone().requires_grad_()
    total = torch.compile(lambda A, B: (A + B).sum(), fullgraph=True)
    for _ in range(2):
        total(A, B).backward()
    assert (A.grad.values().unique().item(), B.grad.values().unique().item()) == (2, 2)


def test_a_compiled_layer_sees_a_new_pattern_of_the_same_count(format):
    layer, X = ss.nn.SparseLinear(sparse(5, 6, format=format)), dense(2, 3, 6)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for D in (layer.weight.to_dense(), layer.weight.to_dense().flip(1)):
        layer.set_weight(ss.asarray(D, format=format))
        assert_close(compiled(X), X @ D.T)


WRITES = {
    "values": lambda A, B: A.mul_(2),
    "values()": lambda A, B: A.values().mul_(2),
    "fill": lambda A, B: A.add_(1).mul_(2).sub_(2),
    "pattern": lambda A, B: A.add_(B),
    "operator": lambda A, B: operator.iadd(A, B),
    "alias": lambda A, B: A.detach().mul_(B),
    "transpose": lambda A, B: A.T.add_(B.T),
    "data": lambda A, B: A.data.mul_(B),
    "set data": lambda A, B: setattr(A, "data", B * 2),
    "copy_ values": lambda A, B: A.copy_(A * 3),
    "copy_": lambda A, B: A.copy_(B),
    "zero_": lambda A, B: A.zero_(),
    "out": lambda A, B: torch.add(A, B, out=A),
    "setitem": lambda A, B: operator.setitem(A, 0, 7.0),
    "foreach": lambda A, B: torch._foreach_add_([A], [B]),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_are_never_lost(name):
    def function(A, B, X):
        before, fresh = A @ X, A * 2
        flipped, detached = A.T, fresh.detach()
        WRITES[name](A, B)
        WRITES[name](fresh, B)
        return before, A @ X, fresh @ X, flipped.sum(0), detached @ X

    A, B, X = sparse(5, 6, format="csr"), sparse(5, 6, format="csr"), dense(6, 3)
    compiled, twin = torch.compile(function, backend="aot_eager"), A.clone()
    for _ in range(2):
        assert_close(compiled(A, B, X), function(twin, B, X))
        assert_equals_dense(A, twin.to_dense())


def test_a_compiled_optimizer_step():
    P, X = nn.Parameter(sparse(5, 6, format="csr")), dense(6, 3)
    twin = copy.deepcopy(P)
    steps = [torch.compile(torch.optim.Adam([P]).step, backend="aot_eager"), torch.optim.Adam([twin]).step]
    for parameter, step in zip((P, twin), steps, strict=True):
        for _ in range(2):
            (parameter @ X).square().sum().backward()
            step()
    assert_equals_dense(P, twin.to_dense())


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


@pytest.mark.parametrize(("shape", "dim"), [((4, 6), 0), ((6, 4), 1), ((6, 4, 3), 1), ((0, 6, 3), 0)])
def test_vmap_over_the_dense_operand_is_one_product(format, shape, dim, monkeypatch):
    A, X, calls, forward = sparse(5, 6, format=format), dense(*shape), [], spmm.forward
    monkeypatch.setattr(spmm, "forward", lambda *args: calls.append(args) or forward(*args))
    assert_close(vmap(lambda x: A @ x, dim)(X), vmap(lambda x: A.to_dense() @ x, dim)(X))
    assert len(calls) == 1


def test_per_sample_gradients_of_a_layer(format):
    layer, X = ss.nn.SparseLinear(sparse(5, 6, format=format), dense(5)), dense(3, 6)
    gradient = grad(lambda values, x: functional_call(layer, {"values": values}, x).square().sum())
    expected = [torch.autograd.grad(layer(x).square().sum(), layer.values)[0] for x in X]
    assert_close(vmap(gradient, (None, 0))(layer.values.detach(), X), torch.stack(expected))


def test_a_sparse_argument_of_a_transform_is_refused():
    with pytest.raises(NotImplementedError, match="close over"):
        grad(lambda A: (A @ dense(3)).sum())(sparse(3, 3))
