"""A sparse Parameter under stock PyTorch, against a dense one whose gradient is masked."""

import copy
import io
import itertools
import multiprocessing

import pytest
import torch
from oracle import HUGE, assert_equals_dense, dense, densified, huge, sparse
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import sparsum as ss


class Net(nn.Module):
    def __init__(self, A, B, bias):
        super().__init__()
        self.A, self.bias = nn.Parameter(A), nn.Parameter(bias)
        self.B = nn.Buffer(B)

    def forward(self, X):
        return self.B @ (self.A @ X + self.bias).tanh()


def mask_of(A):
    return A.detach().with_values(torch.ones(A.nnz, dtype=A.dtype)).to_dense()


def twins(format, dtype=torch.float64):
    A, B, bias = (x.to(dtype) for x in (sparse(5, 6, format=format), sparse(4, 5, format=format), dense(3)))
    model, twin, mask = Net(A, B, bias), Net(A.to_dense(), B.to_dense(), bias.clone()), mask_of(A)
    twin.A.register_hook(lambda gradient: gradient * mask.to(gradient.dtype))
    return model, twin, dense(6, 3).to(dtype)


def assert_agree(model, twin, **tolerances):
    assert isinstance(model.A, nn.Parameter)
    assert type(model.A) is ss.SparseTensor
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_equals_dense(ours, theirs, **tolerances)
        assert_equals_dense(ours.grad, theirs.grad, **tolerances)
    if model.A.grad is not None:
        assert torch.equal(model.A.grad.indices(), model.A.indices())


def train(model, optimizer, X, steps=3, set_to_none=True):
    for _ in range(steps):
        optimizer.zero_grad(set_to_none)
        model(X).abs().square().sum().backward()
        optimizer.step()


OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, {}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"lr": torch.tensor(0.05), "foreach": False}),
    (optim.AdamW, {"weight_decay": 0.1}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    (optim.Adagrad, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    *((kind, {}) for kind in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop)),
]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimizers_and_their_checkpoints(format, kind, options, foreach):
    model, twin, X = twins(format)
    pattern, options = model.A._pattern, {"lr": 0.05, "foreach": foreach} | options
    for module in (model, twin):
        optimizer, file = kind(module.parameters(), **options), io.BytesIO()
        train(module, optimizer, X)
        torch.save(optimizer.state_dict(), file)
        optimizer = kind(module.parameters(), **options)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        train(module, optimizer, X, steps=4, set_to_none=False)
    assert_agree(model, twin)
    assert (model.A._pattern.is_same(pattern), model.A.fill_value) == (True, 0)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_a_huge_parameter_trains(kind, foreach):
    P = nn.Parameter(huge(10**9, 10**9))
    values = nn.Parameter(P.values().detach().clone())
    for parameter in (P, values):
        optimizer = kind([parameter], lr=0.1, foreach=foreach)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            (parameter * parameter).sum().backward()
            nn.utils.clip_grad_norm_(parameter, 1, foreach=foreach)
            optimizer.step()
    assert_close(P.values(), values)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad])
def test_fused_optimizers_are_refused(kind):
    model, _, X = twins("csr")
    with pytest.raises(NotImplementedError, match="fused=True"):
        train(model, kind(model.parameters(), fused=True), X)


FOREACH = [
    lambda xs, ys: torch._foreach_add(xs, ys, alpha=2),
    lambda xs, ys: torch._foreach_mul(self=xs, scalars=[2, 3]),
    lambda xs, ys: torch._foreach_div_(xs, torch.tensor(2.0)),
    lambda xs, ys: torch._foreach_addcmul(xs, ys, ys, torch.tensor([2.0, 3.0])),
    lambda xs, ys: torch._foreach_addcmul_(xs, tensor2=ys, tensor1=ys, value=2),
    lambda xs, ys: torch._foreach_lerp(xs, ys, 0.25),
    lambda xs, ys: torch._foreach_pow(2, xs),
    lambda xs, ys: torch._foreach_minimum_(xs, ys),
    lambda xs, ys: torch._foreach_maximum(xs, 0.5),
    lambda xs, ys: torch._foreach_copy_(xs, ys),
    lambda xs, ys: torch._foreach_exp(xs),
    lambda xs, ys: torch._foreach_max(xs),
    lambda xs, ys: torch._foreach_norm(xs, 1),
]


@pytest.mark.parametrize("function", FOREACH)
def test_foreach_functions(format, function):
    lists = [[dense(3), sparse(4, 5, format=format)] for _ in range(2)]
    expected = [[densified(x).clone() for x in tensors] for tensors in lists]
    assert_equals_dense([function(*lists), lists], [function(*expected), expected])


def test_foreach_lists_must_match():
    with pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add([sparse(3)], [sparse(3), sparse(3)])


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("norm", [1, 2, "inf", None])
def test_accumulating_and_clipping(format, norm, foreach):
    model, twin, X = twins(format)
    totals = []
    for module in (model, twin):
        for batch in (X, 2 * X):
            module(batch).square().sum().backward()
        if norm is None:
            nn.utils.clip_grad_value_(module.parameters(), 0.1, foreach=foreach)
        else:
            totals.append(nn.utils.clip_grad_norm_(module.parameters(), 0.1, norm, True, foreach))
    assert_close(totals[:1], totals[1:])
    assert_agree(model, twin)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_drops_history(format, set_to_none):
    model, twin, X = twins(format)
    for module in (model, twin):
        module(X).sum().backward(create_graph=True)
        module.zero_grad(set_to_none)
    assert_agree(model, twin)
    assert set_to_none or not model.A.grad.requires_grad
    for module in (model, twin):
        module(X).sum().backward()
    assert_agree(model, twin)


@pytest.mark.host
def test_autocast_and_grad_scaler(format):
    model, twin, X = twins(format, torch.float32)
    scales = []
    for module in (model, twin):
        optimizer, scaler = optim.SGD([module.A], 0.01), torch.amp.GradScaler("cpu")
        for factor in (1, float("inf"), 1):
            module.zero_grad()
            with torch.autocast("cpu"):
                output = module(X)
            assert output.dtype == torch.bfloat16
            scaler.scale(output.float().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**15, 2**15]
    assert_agree(model, twin, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(format, use_reentrant):
    model, twin, X = twins(format)
    for module in (model, twin):
        X = X.detach().requires_grad_()
        closed_over = checkpoint(module, X, use_reentrant=use_reentrant)
        passed_and_returned = checkpoint(lambda A: (A * A).T, module.A * 2, use_reentrant=use_reentrant)
        unchanged = checkpoint(lambda A: A, module.A, use_reentrant=use_reentrant)
        (closed_over.sum() + unchanged.sum() + (passed_and_returned.T @ X).square().sum()).backward()
    assert_agree(model, twin)


def test_inference_mode_between_steps(format):
    model, twin, X = twins(format)
    with torch.inference_mode():
        assert_close(model(X), twin(X))
        assert torch.result_type((model.A * 2).detach_(), 1j) == torch.complex128
        assert_close(copy.deepcopy(model).float()(X.float()), twin(X).float())
    for module in (model, twin):
        train(module, optim.Adam(module.parameters()), X)
    assert_agree(model, twin)


@pytest.mark.parametrize("move", ["double", "float", "half", "bfloat16", "cpu", "share_memory"])
def test_moving_a_module(format, move):
    model, twin, X = twins(format)
    parameter = model.A
    for module in (model, twin):
        loss = module(X).sum()
        loss.backward()
        getattr(module, move)()
    assert model.A is parameter
    assert_agree(model, twin)
    assert_equals_dense(model.B, twin.B)
    for module in (model, twin):
        train(module.to("cpu", torch.float64), optim.SGD(module.parameters(), 0.1), X, set_to_none=False)
    assert_agree(model, twin)
    assert model.to("meta").A.grad.is_meta


@pytest.mark.parametrize("how", ["copy", "assign", "swap", "data.copy_", "data ="])
def test_loading_another_pattern(format, how):
    (model, twin, X), (source, source_twin, _) = twins(format), twins("csr")
    for module in (model, twin):
        module(X).sum().backward()
    kept = torch.zeros_like(twin.A) if how == "assign" else twin.A.grad * mask_of(source.A)
    torch.__future__.set_swap_module_params_on_conversion(how == "swap")
    try:
        state = copy.deepcopy(source.state_dict())
        if how.startswith("data"):
            model.A.data.copy_(state.pop("A")) if how == "data.copy_" else setattr(model.A, "data", state.pop("A"))
        model.load_state_dict(state, assign=how == "assign", strict=False)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    source_twin.A.grad, model.bias.grad = None if how == "swap" else kept, None
    for module in (model, source_twin):
        module(X).sum().backward()
        optim.SGD(module.parameters(), 0.1).step()
    assert_agree(model, source_twin)
    assert model.A.nnz == source.A.nnz


CHANGES = {
    "load": lambda model, W: model.load_state_dict({"A": W}, strict=False),
    "copy_": lambda model, W: model.A.detach().copy_(W),
    "data =": lambda model, W: setattr(model.A, "data", W),
}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("optimizer", "how"), [*zip(OPTIMIZERS, itertools.cycle(CHANGES))])
def test_state_follows_a_new_pattern(optimizer, how, foreach):
    (kind, options), W = optimizer, sparse(5, 6, format="csr")
    (model, twin, X), mask = twins("csr"), mask_of(W)
    twin.A = nn.Parameter(twin.A.detach())
    hook = twin.A.register_hook(mask_of(model.A).mul)
    ours, theirs = (kind(m.parameters(), **{"lr": 0.05, "foreach": foreach} | options) for m in (model, twin))
    train(model, ours, X)
    train(twin, theirs, X)
    CHANGES[how](model, W.clone())
    hook.remove()
    twin.A.register_hook(mask.mul)
    twin.A.data, twin.A.grad = W.to_dense(), twin.A.grad * mask
    for _ in range(2):  # The first step takes the gradient from before the change.
        for module, stepper in ((model, ours), (twin, theirs)):
            stepper.step()
            twin.A.data *= mask
            stepper.zero_grad(set_to_none=False)
            module(X).square().sum().backward()
    assert torch.equal(model.A.indices(), W.indices())
    assert_agree(model, twin)


def test_an_optimizer_that_holds_a_replaced_parameter_raises():
    model, _, X = twins("csr")
    optimizer = optim.Adam(model.parameters())
    model.load_state_dict({"A": sparse(5, 6)}, strict=False, assign=True)
    with pytest.raises(RuntimeError, match="make the optimizer afterwards"):
        train(model, optimizer, X)
    optimizer.add_param_group({"params": [model.A]})
    train(model, optimizer, X)
    assert optimizer.state[model.A]["step"] == 3


def test_lbfgs_refuses_a_history_from_another_pattern(format):
    model, twin, X = twins(format)

    def step(module, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := module(X).square().sum()).backward()
            return loss

        optimizer.step(closure)

    for module in (twin, model):
        optimizer = optim.LBFGS(module.parameters(), lr=0.1, max_iter=2)
        for _ in range(2):
            step(module, optimizer)
    assert_agree(model, twin)
    model.A.data = sparse(5, 6)
    with pytest.raises(RuntimeError, match="make a new optimizer"):
        step(model, optimizer)


def test_muon_is_refused():
    model, _, X = twins("csr")
    with pytest.raises(NotImplementedError, match="Muon"):
        train(model, optim.Muon([model.A]), X)


# Each initialiser, and the mean and standard deviation that it gives a 100 x 400 matrix.
INITIALISERS = [
    (lambda P: nn.init.uniform_(P, 1, 2), 1.5, 12**-0.5),
    (lambda P: nn.init.normal_(P, 1, 2), 1, 2),
    (lambda P: nn.init.trunc_normal_(P, a=-1, b=1), 0, 0.54),
    (lambda P: nn.init.trunc_normal_(P, 2, a=1, b=3), 2, 0.54),
    (lambda P: nn.init.trunc_normal_(P, a=2, b=3), 2.316, 0.248),
    (nn.init.xavier_uniform_, 0, 250**-0.5),
    (nn.init.xavier_normal_, 0, 250**-0.5),
    (lambda P: nn.init.kaiming_uniform_(P, mode="fan_out"), 0, 50**-0.5),
    (nn.init.kaiming_normal_, 0, 200**-0.5),
]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("initialise", "mean", "std"), INITIALISERS)
def test_random_initialisers_see_stored_entries(format, initialise, mean, std):
    P = nn.Parameter(sparse(100, 400, format=format))
    indices = P.indices()
    assert initialise(P) is P
    assert (torch.equal(P.indices(), indices), P.fill_value) == (True, 0)
    assert torch.std_mean(P.values().detach()) == pytest.approx((std, mean), abs=std / 20)


@pytest.mark.parametrize("initialise", [nn.init.zeros_, nn.init.ones_, lambda P: nn.init.constant_(P, 3)])
def test_constant_initialisers_equal_dense(format, initialise):
    assert_equals_dense(initialise(nn.Parameter(sparse(4, 5, format=format))), initialise(dense(4, 5)))


@pytest.mark.parametrize("initialise", [nn.init.orthogonal_, nn.init.eye_])
def test_dense_initialisers_are_refused(initialise):
    with pytest.raises(RuntimeError, match=r"dense|eye"):
        initialise(nn.Parameter(sparse(4, 5)))


def test_pinning(format):
    A = sparse(4, 5, format=format, fill=2)
    assert not A.is_pinned()
    if torch.accelerator.is_available():
        assert A.pin_memory().is_pinned()
        assert_equals_dense(A.pin_memory(), A.to_dense())
    else:
        with pytest.raises(RuntimeError, match=r"pin|accelerator|driver"):
            A.pin_memory()


needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@needs_fork
def test_another_process_writes_to_shared_values(format):
    A = sparse(4, 5, format=format)
    expected, address = 2 * A.to_dense(), A._pattern.arrays[-1].data_ptr()
    assert (A.is_shared(), A.share_memory_().is_shared()) == (False, True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(torch.Tensor.mul_, (A, 2)).get(60)
        for term in (1, sparse(4, 5)):
            with pytest.raises(RuntimeError, match="processes that share"):
                pool.apply_async(torch.Tensor.add_, (A, term)).get(60)
    assert_equals_dense(A, expected)
    assert A._pattern.arrays[-1].data_ptr() == address


@pytest.mark.parametrize("context", [None, pytest.param("fork", marks=needs_fork), "spawn"])
def test_data_loader(context):
    samples = [
        {"A": sparse(4, 5, format=format), "row": sparse(6, fill=1), "huge": huge(HUGE, HUGE, entries=5).detach()}
        for format in ("csr", "csc", "coo", "csr", "csr")
    ]
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 120} if context else {}
    batches = list(DataLoader(samples, batch_size=2, **options))
    assert len(batches) == 3
    for start, batch in zip((0, 2, 4), batches, strict=True):
        for key in ("A", "row"):
            assert type(batch[key]) is ss.SparseTensor
            assert_equals_dense(batch[key], torch.stack([x[key].to_dense() for x in samples[start : start + 2]]))
        assert_close(batch["huge"].values(), torch.cat([x["huge"].values() for x in samples[start : start + 2]]))
