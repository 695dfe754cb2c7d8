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
}
NEW_PATTERNS = {
    "same": lambda W: W * 2,
    "same count": lambda W: ss.asarray(W.to_dense().flip(1)),
    "other order": lambda W: W.tocsc(),
    "more": lambda W: W + sparse(5, 6),
    "fewer": lambda W: W * sparse(5, 6),
    "none": lambda W: sparse(5, 6, density=0),
}


@pytest.mark.parametrize("change", NEW_PATTERNS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_set_weight_moves_the_state(name, change):
    model, x = layer(), dense(3, 6)
    twin, old = twin_of(model), mask_of(model.weight)
    ours, theirs = (OPTIMIZERS[name](module.parameters()) for module in (model, twin))
    for _ in range(2):
        # The loss keeps its graph alive across the change, as in any training loop.
        loss, _ = step(model, ours, x), step(twin, theirs, x, old)
    W, values = NEW_PATTERNS[change](model.weight.detach()), model.values
    model.set_weight(W, ours)
    assert model.values is values
    assert_close(values.grad, twin.weight.grad[tuple(W.indices())])
    twin.weight.data = W.to_dense()
    for _ in range(2):
        loss, expected = step(model, ours, x), step(twin, theirs, x, mask_of(W))
        twin.weight.data *= mask_of(W)
        assert_close(loss, expected)
    assert_equals_dense(model.weight, twin.weight)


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
try:
    DDP(ss.nn.SparseLinear(ss.asarray(W.roll(rank, 1))))(X[rank])
except RuntimeError as error:
    print(error)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path):
    ranks = [start_python(f"rank, store = {rank}, {(tmp_path / 'store').as_uri()!r}" + RANK) for rank in (0, 1)]
    try:
        assert ["another pattern" in finish(rank) for rank in ranks] == [False, True]
    finally:
        for rank in ranks:
            rank.kill()
