"""A sparsified model against the dense one that it was, and through each way of saving."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import HUGE
from places import ROOT
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.pytorch_utils import Conv1D

import sparsum as ss
from sparsum.nn import SparseLinear, load, sparsify

pytestmark = pytest.mark.host
N = 10


def zeroed(model, amount=0.9, keep_masks=False):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            prune.random_unstructured(layer, "weight", amount)
            if not keep_masks:
                prune.remove(layer, "weight")
    return model


def linear(cls=nn.Linear, **options):
    return zeroed(cls(N, N, **options))


def sparse_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, SparseLinear)]


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.stack = linear(), linear(), nn.ModuleList([linear()])
        nn.init.zeros_(self.b.weight[0])

    def forward(self, x):
        return self.stack[0](self.b(self.a(x.to(self.a.weight.dtype))))


class ReadsChild(Calls):
    def forward(self, x):
        return super().forward(x) @ self.b.weight.view(N, N)


class ReadsItems(Calls):
    def forward(self, x):
        return super().forward(x) + sum(F.linear(x, layer.weight) for layer in self.stack)


class Doubles(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OnlyInitialises(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight), nn.init.ones_(self.bias)


def tied(second=nn.Linear, masked=False):
    model = nn.Sequential(linear(), second(N, N))
    model[1].weight = model[0].weight
    if masked:
        prune.random_unstructured(model[1], "weight", 0.9)
    return model


def viewed():
    model = nn.Sequential(linear(), linear())
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    return model


def hooked():
    layer = linear()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    layer.register_forward_hook(lambda module, _, output: output @ module.weight)
    return layer


def with_gradient_hook():
    layer = linear()
    layer.weight.register_hook(lambda gradient: 2 * gradient)
    return layer


def pruned_bias():
    return prune.random_unstructured(zeroed(nn.Linear(N, N), keep_masks=True), "bias", 0.5)


def mixed():
    return nn.Sequential(zeroed(nn.Linear(N, N), 0.5, True), zeroed(nn.Linear(N, N), 0.85, True), nn.Linear(N, N))


# Each model, and the layers that become sparse.
MODELS = {
    "a layer alone": (linear, [""]),
    "no bias": (lambda: linear(bias=False), [""]),
    "all zeros": (lambda: zeroed(nn.Linear(N, N), 1.0), [""]),
    "Conv1D": (lambda: nn.Sequential(zeroed(Conv1D(7, N)), zeroed(Conv1D(7, 7), keep_masks=True)), ["0", "1"]),
    "mixed": (mixed, ["1"]),
    "pruned bias": (pruned_bias, [""]),
    "twice": (lambda: nn.Sequential(*[linear()] * 2), ["0"]),
    "tied": (tied, ["0", "1"]),
    "tied to another kind": (lambda: tied(Conv1D), []),
    "tied under another mask": (lambda: tied(masked=True), []),
    "hooks": (hooked, [""]),
    "gradient hook": (with_gradient_hook, []),
    "own forward": (lambda: linear(Doubles), []),
    "own initialiser": (lambda: linear(OnlyInitialises), [""]),
    "parametrized": (lambda: parametrizations.spectral_norm(linear()), []),
    "reads a dtype": (Calls, ["a", "b", "stack.0"]),
    "reads a weight": (ReadsChild, ["a", "stack.0"]),
    "reads weights in a loop": (ReadsItems, ["a", "b"]),
    "masked encoder": (lambda: zeroed(nn.TransformerEncoderLayer(N, 2, 20, dtype=torch.float64), keep_masks=True), []),
    "encoder": (lambda: zeroed(nn.TransformerEncoderLayer(N, 2, 20, batch_first=True)), []),
}


def made(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name][0]().double().eval()


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        layer, twin = model.get_submodule(path), reference.get_submodule(path)
        if leaf == "values":
            rows, columns = layer.weight.indices()
            gradient = getattr(twin, "weight_orig", twin.weight).grad
            if isinstance(twin, Conv1D):
                columns, rows = layer.weight.T.indices()
            assert_close(parameter.grad, gradient[rows, columns])
        else:
            assert_close(parameter.grad, getattr(twin, leaf).grad)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_dense(name):
    model, reference, x = made(name), made(name), torch.randn(2, 3, N, dtype=torch.float64)
    assert sparsify(sparsify(model)) is model
    assert sparse_names(model) == MODELS[name][1]
    assert not any(module.training for module in model.modules())
    assert len(list(model.parameters())) == len(list(reference.parameters()))
    assert_close(model(x), reference(x))
    for module in (model, reference):
        module(x).square().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("start", [lambda model: model, sparsify], ids=["dense", "sparsified"])
@pytest.mark.parametrize("name", MODELS)
def test_safetensors_round_trip(name, start, tmp_path):
    model, x = sparsify(made(name)), torch.randn(2, 3, N, dtype=torch.float64)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load(start(made(name, seed=1)), tmp_path / "model.safetensors")
    assert sparse_names(loaded) == sparse_names(model)
    assert list(dict(loaded.named_parameters())) == list(dict(model.named_parameters()))
    assert torch.equal(loaded(x), model(x))


def test_a_layer_keeps_its_flags_and_its_bias():
    layer = linear(dtype=torch.bfloat16)
    layer.weight.requires_grad_(False)
    bias = layer.bias
    sparsify(layer)
    assert (layer.values.dtype, layer.values.requires_grad, layer.training) == (torch.bfloat16, False, True)
    assert layer.bias is bias


def test_a_zero_that_the_mask_keeps_stays_an_entry():
    layer = nn.Linear(N, N)
    nn.init.zeros_(layer.weight)
    assert sparsify(prune.custom_from_mask(layer, "weight", torch.eye(N))).weight.nnz == N


@pytest.mark.parametrize("make", [viewed, lambda: tied(nn.Embedding), lambda: linear().to("meta")])
def test_a_weight_that_is_not_the_layers_alone_stays_dense(make):
    assert sparse_names(sparsify(make())) == []


@pytest.mark.parametrize("route", ["set_weight", "load", "assign", "load_model"])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_tied_layers_take_a_new_pattern_together(route, copied, tmp_path):
    model, source = copied(sparsify(made("tied"))), sparsify(made("tied", seed=1))
    if route == "set_weight":
        model[1].set_weight(source[0].weight.tocsc())
    elif route == "load_model":
        save_model(source, tmp_path / "file")
        load_model(model, tmp_path / "file")
    else:
        model.load_state_dict(source.state_dict(), assign=route == "assign")
    assert model[0].values is model[1].values
    for layer in model:
        assert_close(layer.weight.to_dense(), source[0].weight.to_dense())


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(3, N, dtype=torch.float64)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", ["tied", "Conv1D", "mixed"])
def test_training_resumes_and_state_follows_a_pattern(name, tmp_path):
    model = sparsify(made(name))
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    save_model(model, tmp_path / "file")
    loaded = load(made(name, seed=1), tmp_path / "file")
    resumed = torch.optim.Adam(loaded.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    layer = loaded[1]
    layer.set_weight(layer.weight.detach() + 0 * ss.asarray(torch.ones(layer.weight.shape)), resumed)
    for pair in ((model, optimizer), (loaded, resumed)):
        step(*pair)
    entries = tuple(model[1].weight.indices())
    assert_close(layer.weight[entries], model[1].weight[entries])


@pytest.mark.parametrize("name", ["tied", "Conv1D"])
def test_compiles_whole(name):
    model, x = sparsify(made(name)), torch.randn(3, N, dtype=torch.float64)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), made(name)(x))


def test_under_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model, reference = nn.parallel.DistributedDataParallel(sparsify(made("tied"))), made("tied")
        for module in (model, reference):
            step(module, torch.optim.SGD(module.parameters()))
        assert_same_gradients(model.module, reference)
        step(model, torch.optim.SGD(model.parameters()))  # DDP fixes its buckets in its second pass.
        with pytest.raises(ValueError, match="then wrap it"):
            sparsify(model)
        model.module[1].set_weight(ss.asarray(torch.ones(N, N)))
        with pytest.raises(RuntimeError, match="wrap the model again"):
            step(model, torch.optim.SGD(model.parameters()))
    finally:
        torch.distributed.destroy_process_group()


def test_an_optimizer_made_before_converting_raises():
    model = made("Conv1D")
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="make the optimizer"):
        step(sparsify(model), optimizer)


def test_a_sparse_linear_too_large_to_densify_saves(tmp_path):
    W = ss.coo_tensor([[0, HUGE - 1], [5, 1]], [1.0, 2.0], (HUGE, HUGE)).tocsc()
    save_file(sparsify(SparseLinear(W)).state_dict(), tmp_path / "file")
    loaded = load(SparseLinear(ss.zeros(W.shape)), tmp_path / "file")
    assert_close(loaded(x := torch.randn(HUGE)), W @ x)


def test_a_released_checkpoint_loads_into_a_converted_layer():
    state = torch.load(ROOT / "tests/data/release_0_1_0/linear.pt", weights_only=True)["model"]
    W = state["0.weight"]
    model = sparsify(nn.Sequential(nn.Linear(*W.T.shape, dtype=W.dtype)), min_sparsity=0)
    model.load_state_dict(state)
    assert_close(model[0].weight.to_dense(), W.to_dense())


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("sparsum_col_indices", lambda x: x + N, "cannot be read"),
        ("sparsum_col_indices", torch.zeros_like, "unsorted or repeated"),
        ("sparsum_col_indices", lambda x: x + 0.5, "cannot be read"),
        ("sparsum_col_indices", None, "lacks"),
        ("sparsum_crow_indices", lambda x: x.flip(0), "cannot be read"),
        ("sparsum_shape", lambda x: x + torch.tensor([0, 1]), "size mismatch"),
        ("weight", lambda x: x[1:], "damaged"),
        ("weight", None, "Missing"),
        ("bias", None, "Missing"),
    ],
)
def test_a_damaged_file_is_refused(key, change, message, tmp_path):
    state = sparsify(zeroed(nn.Linear(N, N), 0.5), min_sparsity=0.5).state_dict()
    old = state.pop(key)
    if change:
        state[key] = change(old)
    save_file(state, tmp_path / "file")
    with pytest.raises(RuntimeError, match=message):
        load(nn.Linear(N, N), tmp_path / "file")


def test_wrong_arguments_raise(tmp_path):
    save_file(sparsify(linear()).state_dict(), file := tmp_path / "file")
    with pytest.raises(ValueError, match="from 0 to 1"):
        sparsify(linear(), min_sparsity=85)
    with pytest.raises(TypeError, match="pass a module"):
        load(nn.Linear, file)
    with pytest.raises(ValueError, match="to_empty"):
        load(linear().to("meta"), file)
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(N, N).load_state_dict(load_file(file), strict=False)


SIZES = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
# The class, the config, and how many layers become sparse.
PRETRAINED = {
    "gpt2": (AutoModelForCausalLM, {"n_embd": 16, "n_layer": 1, "n_head": 2}, 4),
    "llama": (AutoModelForCausalLM, BLOCKS, 8),
    "gpt_neox": (AutoModelForCausalLM, BLOCKS, 5),
    "t5": (AutoModelForSeq2SeqLM, T5, 14),
}
TOKENS = torch.tensor([[3, 7, 9, 4]])


def pretrained(name, *pruning):
    torch.manual_seed(0)
    auto, options, _ = PRETRAINED[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **options)
    return zeroed(auto.from_config(config, dtype=torch.float64).eval(), *pruning)


def outputs(model):
    return model(TOKENS, labels=TOKENS).logits, model.generate(TOKENS, max_new_tokens=3)


@pytest.mark.parametrize(("keep_masks", "shard"), [(False, "1GB"), (True, "4KB")])
@pytest.mark.parametrize("name", PRETRAINED)
def test_hugging_face_models(name, keep_masks, shard, tmp_path):
    auto, _, count = PRETRAINED[name]
    model, reference = sparsify(pretrained(name, 0.9, keep_masks)), pretrained(name, 0.9, keep_masks)
    assert len(sparse_names(model)) == count
    assert_close(outputs(model), outputs(reference))
    for module in (model, reference):
        module(TOKENS, labels=TOKENS).loss.backward()
    assert_same_gradients(model, reference)

    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path, max_shard_size=shard)
    loaded = load(type(model) if keep_masks else auto, tmp_path)
    assert sparse_names(loaded) == sparse_names(model)
    assert (loaded.num_parameters(), loaded.generation_config.repetition_penalty) == (model.num_parameters(), 1.5)
    assert_close(outputs(loaded), outputs(model), rtol=0, atol=0)
    for plain in (auto, AutoModel):
        with pytest.raises(RuntimeError, match="mismatched"):
            plain.from_pretrained(tmp_path)


def test_from_pretrained_gets_the_weights_of_layers_that_keep_their_masks(tmp_path):
    model = sparsify(pretrained("gpt2", 0.5, True))
    model.save_pretrained(tmp_path)
    assert_close(outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), outputs(model))


def test_the_last_save_into_a_folder_is_the_one_loaded(tmp_path):
    model = sparsify(pretrained("gpt2"))
    for shard in ("1GB", "4KB", "1GB"):
        nn.init.normal_(model.transformer.h[0].mlp.c_fc.values)
        model.save_pretrained(tmp_path, max_shard_size=shard)
        assert_close(outputs(load(AutoModelForCausalLM, tmp_path)), outputs(model))
