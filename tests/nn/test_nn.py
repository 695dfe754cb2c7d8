"""SparseLinear, against nn.Linear with a masked weight."""

import copy
import io
import sys

import pytest
import torch
from oracle import HUGE, assert_equals_dense, dense, finish, huge, sparse, start_python
from torch import nn, optim
from torch.testing import assert_close

import sparsum as ss
from sparsum.nn import SparseLinear


def layer(format="csr", **options):
    return SparseLinear(sparse(5, 6, format=format, **options), dense(5))


def mask_of(A):
    return A.with_values(torch.ones(A.nnz)).to_dense()


def twin_of(model):
    twin = nn.Linear(6, 5, dtype=torch.float64)
    twin.load_state_dict(model.state_dict())
    return twin


def step(model, optimizer, x, mask=None):
    optimizer.zero_grad()
    loss = model(x).sin().sum()
    loss.backward()
    if mask is not None:
        model.weight.grad *= mask
    optimizer.step()
    return loss


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_equals_a_masked_linear(format, batch, bias):
    linear, mask, x = nn.Linear(6, 5, bias, dtype=torch.float64), mask_of(sparse(5, 6)), dense(*batch, 6)
    linear.weight.data *= mask
    linear.weight.data[0] = 0
    model = SparseLinear.from_dense(linear, ss.asarray(mask, format=format) if bias else mask.bool())
    assert (type(model.values), model.values.shape) == (nn.Parameter, (mask.sum(),))
    assert_close(model(x), linear(x))
    for module in (model, linear):
        module(x).square().sum().backward()
    assert_close(model.values.grad, linear.weight.grad[tuple(model.weight.indices())])
    assert_close(model.bias.grad if bias else None, linear.bias.grad if bias else None)


def test_copies_its_arguments_and_describes_itself():
    W, bias = ss.asarray(torch.eye(2, 3)), torch.ones(2)
    model = SparseLinear(W, bias)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert (W.sum(), bias.sum()) == (2, 2)
    assert repr(model) == "SparseLinear(in_features=3, out_features=2, nnz=2, bias=True)"
    frozen = SparseLinear.from_dense(nn.Linear(3, 2).requires_grad_(False), W)
    assert [p.requires_grad for p in frozen.parameters()] == [False, False]


def test_a_huge_layer_trains_and_keeps_its_cache(format):
    model = SparseLinear(huge(format=format))
    optimizer, x = optim.Adam(model.parameters(), fused=True), dense(HUGE).requires_grad_()
    step(model, optimizer, x)
    cache = dict(model.weight._pattern.store.cache)
    model.load_state_dict(copy.deepcopy(model.to("cpu").state_dict()))
    step(model, optimizer, x)
    assert cache
    assert all(model.weight._pattern.store.cache[key] is cache[key] for key in cache)


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    "Adam": lambda p: optim.Adam(p, lr=0.1, amsgrad=True),
    "Adagrad": lambda p: optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.5),
    "Rprop": lambda p: optim.Rprop(p, lr=0.1),
    "fused": lambda p: optim.AdamW(p, lr=0.1, fused=True),
    "foreach": lambda p: optim.RMSprop(p, lr=0.1, momentum=0.5, centered=True, foreach=True),
}
NEW_PATTERNS = {
    "same": lambda W: W * 2,
    "same count": lambda W: ss.asarray(W.to_dense().flip(1)),
    "other order": lambda W: W.tocsc(),
    "more": lambda W: W + sparse(5, 6),
    "fewer": lambda W: W * sparse(5, 6),
    "none": lambda W: sparse(5, 6, density=0),
}


def load_weight(model, W, optimizer):
    model.load_state_dict({"weight": W}, strict=False)


ROUTES = {
    "set_weight, told": SparseLinear.set_weight,
    "set_weight": lambda model, W, optimizer: model.set_weight(W),
    "load": load_weight,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("change", NEW_PATTERNS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_follows_its_entries(name, change, route):
    model, x = layer(), dense(3, 6)
    twin, old = twin_of(model), mask_of(model.weight)
    ours, theirs = (OPTIMIZERS[name](module.parameters()) for module in (model, twin))
    for _ in range(2):
        # The loss keeps its graph alive across the change, as in any training loop.
        loss, _ = step(model, ours, x), step(twin, theirs, x, old)
    W, values = NEW_PATTERNS[change](model.weight.detach()), model.values
    ROUTES[route](model, W, ours)
    assert model.values is values
    assert_close(values.grad, twin.weight.grad[tuple(W.indices())])
    twin.weight.data = W.to_dense()
    for _ in range(2):
        loss, expected = step(model, ours, x), step(twin, theirs, x, mask_of(W))
        twin.weight.data *= mask_of(W)
        assert_close(loss, expected)
    assert_equals_dense(model.weight, twin.weight)


def trained(name, x, W=None):
    model = SparseLinear(sparse(5, 6, format="csr") if W is None else W, dense(5))
    optimizer = OPTIMIZERS[name](model.parameters())
    step(model, optimizer, x)
    return model, optimizer


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("change", ["same count", "more"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "fused"])
def test_resuming_from_a_checkpoint_saved_just_after_pruning(name, change, order):
    x, file = dense(3, 6), io.BytesIO()
    source = trained(name, x)
    live = trained(name, x, source[0].weight)
    source[0].set_weight(NEW_PATTERNS[change](source[0].weight.detach()))
    torch.save([part.state_dict() for part in source], file)
    states = torch.load(io.BytesIO(file.getvalue()))
    for part in order:
        live[part].load_state_dict(states[part])
    for pair in (source, live, copied := copy.deepcopy(live)):
        step(*pair, x)
    assert_close([live[0].values, copied[0].values], [source[0].values] * 2)


def test_an_optimizer_checkpoint_without_checksums_loads():
    x = dense(3, 6)
    source, live = trained("Adam", x), trained("Adam", x)
    states = copy.deepcopy([part.state_dict() for part in source])
    del states[1]["param_groups"][0]["sparsum_patterns"]
    for part, state in zip(live, states, strict=True):
        part.load_state_dict(state)
    for pair in (source, live):
        step(*pair, x)
    assert_close(live[0].values, source[0].values)


def test_adagrad_may_be_made_before_loading():
    model, source, x = layer(density=0.2), layer(density=0.8), dense(3, 6)
    optimizers = [OPTIMIZERS["Adagrad"](module.parameters()) for module in (model, source)]
    model.load_state_dict(source.state_dict())
    for pair in zip((model, source), optimizers, strict=True):
        step(*pair, x)
    assert_close(model.values, source.values)


@pytest.mark.parametrize("how", ["another checkpoint", "copy", "assign", "LBFGS"])
def test_state_that_cannot_follow_raises(how):
    x = dense(3, 6)
    model, optimizer = trained("fused", x)
    W = NEW_PATTERNS["same count"](model.weight.detach())
    if how == "another checkpoint":
        optimizer.load_state_dict(copy.deepcopy(trained("fused", x, W)[1].state_dict()))
    else:
        if how == "copy":
            model, optimizer = copy.deepcopy((model, optimizer))
        if how == "LBFGS":
            optimizer = optim.LBFGS(model.parameters(), max_iter=1)
            optimizer.step(lambda: model(x).sum().item())
        model.load_state_dict({"weight": W}, strict=False, assign=how == "assign")
    with pytest.raises(RuntimeError, match=r"make (a new|the) optimizer"):
        step(model, optimizer, x)


def test_an_average_over_two_patterns_raises():
    model, x = layer(), dense(6)
    average = optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    assert_close(average(x), model(x))
    model.set_weight(NEW_PATTERNS["same count"](model.weight.detach()))
    average.update_parameters(model)
    for use in (lambda: average(x), average.state_dict):
        with pytest.raises(RuntimeError, match="new AveragedModel"):
            use()


def test_a_gradient_for_an_earlier_pattern_raises():
    model = layer()
    loss = model(dense(6)).sum()
    model.set_weight(NEW_PATTERNS["same count"](model.weight.detach()))
    with pytest.raises(RuntimeError, match="between the forward and the backward"):
        loss.backward()


@pytest.mark.host
def test_a_shared_layer_keeps_its_pattern():
    with pytest.raises(RuntimeError, match="processes that share"):
        layer().share_memory().set_weight(sparse(5, 6))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("change", NEW_PATTERNS)
def test_loads_another_pattern(change, assign):
    model, x, file = nn.Sequential(layer()), dense(3, 6), io.BytesIO()
    source = nn.Sequential(SparseLinear(NEW_PATTERNS[change](model[0].weight), dense(5)))
    torch.save(source.state_dict(), file)
    earlier, expected = model[0].weight, model[0].weight.to_dense()
    model(x).sum().backward()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    model.zero_grad(set_to_none=False)
    for module in (model, source):
        module(x).square().sum().backward()
    assert_close(model(x), source(x))
    assert_close(model[0].values.grad, source[0].values.grad)
    if change != "same":
        assert_equals_dense(earlier, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": None}, 'Missing key.*"weight"'),
        ({"values": torch.ones(3)}, 'Unexpected key.*"values"'),
        ({"weight": torch.ones(5, 6)}, "from_dense"),
        ({"weight": sparse(5, 6, fill=1)}, "fill_value"),
        ({"weight": sparse(5, 4)}, "size mismatch"),
    ],
)
def test_a_wrong_checkpoint_is_refused(change, message):
    model = layer()
    state = {key: value for key, value in (model.state_dict() | change).items() if value is not None}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)


@pytest.mark.host
def test_moves_and_copies(format):
    model, x, file = layer(format), dense(3, 6), io.BytesIO()
    expected = model(x)
    torch.save(model, file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected)
    single = copy.deepcopy(model).float().share_memory()
    assert_close(single(x.float()), expected.float())
    with torch.autocast("cpu"):
        assert_close(single(x.float()), expected.bfloat16(), atol=0.05, rtol=0.05)
    meta = copy.deepcopy(model).to("meta")
    assert meta.weight.is_meta
    meta.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_close(meta(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: SparseLinear(sparse(5)), "shape"),
        (lambda m: SparseLinear(m.weight + 1), "fill_value"),
        (lambda m: SparseLinear(m.weight, dense(6)), "bias"),
        (lambda m: SparseLinear(m.weight, True), "bias"),
        (lambda m: SparseLinear.from_dense(nn.Linear(6, 5), torch.ones(6, 5)), "shape"),
        (lambda m: m.set_weight(sparse(6, 5)), "shape"),
        (lambda m: m.set_weight(sparse(5, 6), optim.SGD([m.bias])), "does not hold"),
        (lambda m: m.set_weight(sparse(5, 6), optim.LBFGS(m.parameters())), "LBFGS"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    model = layer()
    expected = model.weight.to_dense()
    with pytest.raises(ValueError, match=message):
        call(model)
    assert_equals_dense(model.weight, expected)


def test_writes_to_the_weight_reach_the_layer_or_raise(format):
    model, other = layer(format), sparse(5, 6)
    expected = 2 * model.weight.to_dense()
    model.weight.data.mul_(2)
    for write in (lambda W: W.data.copy_(other), lambda W: setattr(W, "data", other)):
        with pytest.raises(RuntimeError, match="set_weight"):
            write(model.weight)
    assert_equals_dense(model.weight, expected)


def test_a_layer_loaded_in_inference_mode_still_trains():
    model, source, x = layer(), layer(), dense(3, 6).requires_grad_()
    with torch.inference_mode():
        model.load_state_dict(source.state_dict())
    for module in (model, source):
        step(module, optim.SGD(module.parameters()), x)
    assert_close(model.values, source.values)


RANK = """
import copy, datetime, os, pytest
from torch.nn.parallel import DistributedDataParallel as DDP
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store, datetime.timedelta(seconds=60), 2, rank)
torch.manual_seed(0)
X, W = torch.randn(2, 4, 6), torch.randn(5, 6).relu()
serial = ss.nn.SparseLinear(ss.asarray(W), torch.ones(5))
model = ss.nn.SparseLinear(ss.asarray(W * (1 + rank)), torch.ones(5))
wrapped = DDP(model)
optimizers = {module: torch.optim.SGD(module.parameters(), 0.1, 0.9) for module in (model, serial)}

def train():
    for _ in range(3):
        wrapped(X[rank]).square().mean().backward()
        serial(X).square().mean().backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.weight.to_dense(), serial.weight.to_dense())

def set_weight(D):
    for module, optimizer in optimizers.items():
        module.set_weight(ss.asarray(D), optimizer)

train()
set_weight(W.flip(0))
train()
set_weight(W + W.flip(0))
with pytest.raises(RuntimeError, match="wrap the model again"):
    wrapped(X[rank])
wrapped = DDP(model)
train()
wrapped = DDP(model, broadcast_buffers=False)
train()
for broadcast in (True, False):
    try:
        DDP(ss.nn.SparseLinear(ss.asarray(W.roll(rank, 1))), broadcast_buffers=broadcast)(X[rank])
    except RuntimeError as error:
        print(error)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path):
    ranks = [start_python(f"rank, store = {rank}, {(tmp_path / 'store').as_uri()!r}" + RANK) for rank in (0, 1)]
    try:
        assert [finish(rank).count("another pattern") for rank in ranks] == [0, 2]
    finally:
        for rank in ranks:
            rank.kill()
