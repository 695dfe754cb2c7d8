"""Each job's script, run on a small generated input whose answer is known."""

import importlib
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import HUGE
from places import ROOT
from torch.testing import assert_close

import sparsum as ss

EXAMPLES = ROOT / "examples"
MADE = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "make_data.py")))
NODES, CLASSES = 120, MADE.CLASSES


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def run(monkeypatch, capsys):
    def printed(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return printed


def number_after(words, output):
    return float(re.search(re.escape(words) + r" ([-+.e\d]+)", output)[1])


@pytest.fixture
def citations(tmp_path):
    MADE.citations(tmp_path / "graph.npz", NODES, 60)
    return tmp_path / "graph.npz"


@pytest.mark.host
@pytest.mark.parametrize("script", ["gcn.py", "gat.py", "graph_transformer.py"])
def test_node_classifiers_find_planted_classes(script, run, citations):
    assert number_after("mean test accuracy:", run(script, citations, "--seeds=1", "--epochs=30")) > 90


@pytest.mark.host
def test_the_manuals_commands_name_the_files_that_are_made(run, tmp_path):
    made = {Path(line).name for line in run("make_data.py", tmp_path / "data").splitlines()}
    manual = (EXAMPLES.parent / "docs" / "examples.md").read_text(encoding="utf-8")
    assert set(re.findall(r"build/data/([\w.]+)", manual)) == made == {x.name for x in (tmp_path / "data").iterdir()}


@pytest.mark.host
def test_the_likelihood_finds_a_random_fields_parameters(run):
    output = run("gmrf.py")
    for name, true in {"reach": 4, "stiffness": 2, "noise": 0.3}.items():
        assert number_after(f"{name}:", output) == pytest.approx(true, rel=0.2)
    assert number_after("95% intervals hold", output) == pytest.approx(95, abs=2)


@pytest.mark.host
def test_attention_equals_its_dense_definition(citations):
    A, X, _, _ = importlib.import_module("gcn").load(citations)
    layer = importlib.import_module("gat").Attention(X.shape[1], 8, 4).eval()
    H = (X.to_dense() @ layer.weight).view(NODES, 8, 4)
    scores = F.leaky_relu((H * layer.query).sum(2)[:, None] + (H * layer.key).sum(2), 0.2)
    attention = scores.masked_fill(A.to_dense()[..., None] == 0, -torch.inf).softmax(1)
    assert_close(layer(A, X), torch.einsum("ijh,jhd->ihd", attention, H).flatten(1))


@pytest.mark.host
def test_graphsage_finds_planted_classes(run, citations):
    assert number_after("test accuracy:", run("graphsage.py", "--epochs=2")) > 90
    assert number_after("test accuracy:", run("graphsage.py", citations, "--epochs=20")) > 90


def test_sampling_every_neighbour_is_the_whole_graphs_model():
    sage, batch = importlib.import_module("graphsage"), torch.tensor([7, 2, 31])
    A, X, model = (ss.random((40, 40), density=0.06) != 0).float(), torch.randn(40, 5), sage.GraphSAGE(5, CLASSES)
    nodes, blocks = sage.sample(A, batch, [40, 40])
    assert len(nodes) < 40
    assert_close(model(X[nodes], blocks), model(X, [(A, slice(None))] * 2)[batch])


def test_topology_optimisation_stiffens_the_beam(run):
    output = run("topology.py", "--width=24", "--height=12", "--steps=25")
    assert number_after("final compliance", output) < 0.35 * number_after("step 0: compliance", output)
    assert number_after("volume", output) == pytest.approx(0.4, abs=0.005)


def test_a_solid_cantilever_bends_as_beam_theory_says():
    """Timoshenko's tip deflection under a unit load: bending and shear."""
    topology, width, height = importlib.import_module("topology"), 80, 10
    expected = 4 * (width / height) ** 3 + 2.4 * (1 + topology.POISSON) * width / height
    found = topology.cantilever(width, height)(torch.ones(width * height, dtype=torch.float64))
    assert found.item() == pytest.approx(expected, rel=0.02)


def test_lightgcn_beats_popularity(run, tmp_path):
    MADE.likes(tmp_path / "likes.csv", 90, 90)
    output = run("lightgcn.py", tmp_path / "likes.csv", "--epochs=30")
    assert number_after("LightGCN: recall@20", output) > 0.8
    assert number_after("popularity: recall@20", output) < 0.4


def test_item_knn_finds_planted_tastes(run, tmp_path):
    MADE.likes(tmp_path / "likes.csv", 90, 90)
    assert number_after("recall@20", run("item_knn.py", tmp_path / "likes.csv", "--neighbours=30")) > 0.8


@pytest.mark.host
def test_shortest_paths_agree_with_scipy(run, tmp_path):
    A = ss.random((200, 200), density=0.012)
    ss.io.save(tmp_path / "roads.mtx", A.with_values(torch.randint(9, (A.nnz,))))  # Some have no length.
    output = run("shortest_paths.py", tmp_path / "roads.mtx", "--source", (A != 0).sum(1).argmax().item())
    assert 100 < number_after("levels:", output) < 200
    assert "same distances as SciPy: True" in output
    assert "same levels as SciPy: True" in output


def test_evaluation_masks_seen_items():
    """Items rank in order. With the first ten seen, item 10 comes first, item 29 last, and item 30 is missed."""
    seen, held_out = torch.zeros(2, 2, 40)
    seen[0, :10], held_out[0, [10, 29, 30]] = 1, 1
    vectors = torch.ones(2, 1), -torch.arange(40.0)[:, None]
    found = importlib.import_module("lightgcn").evaluate(*vectors, ss.asarray(seen), ss.asarray(held_out))
    assert found == pytest.approx((2 / 3, (1 + 1 / np.log2(21)) / (1 + 1 / np.log2(3) + 1 / 2)))


def test_single_cell_agrees_with_dense(run, tmp_path):
    counts = MADE.blocks(150, 80, 0.6, 0.1) * torch.randint(1, 9, (150, 80))
    counts[:7], counts[:, :5] = 0, 0
    ss.io.save(tmp_path / "matrix.mtx", ss.asarray(counts))
    output = run("single_cell.py", tmp_path / "matrix.mtx", "--min-genes=5", "--genes=60", "--components=5", "--check")
    assert "kept 75 of 80 cells and 60 of 150 genes" in output
    assert "same genes as dense: True" in output
    assert number_after("relative difference from dense:", output) < 1e-10


def test_single_cell_takes_counts_too_large_to_densify():
    cells, genes = torch.arange(HUGE // 50).repeat_interleave(3), torch.randint(5000, (3 * HUGE // 50,)) * 200
    counts = ss.coo_tensor((cells, genes), torch.ones(len(cells), dtype=torch.float64), (HUGE, HUGE)).tocsr()
    kept, scores, _ = importlib.import_module("single_cell").analyse(counts, 1, 1000, 2)
    assert (len(kept), scores.shape) == (1000, (HUGE // 50, 2))


def test_cp_recovers_a_tensor_of_low_rank(run, tmp_path):
    MADE.low_rank(tmp_path / "low.tns", (20, 9, 15))
    output = run("cp.py", tmp_path / "low.tns", "--rank=6", "--steps=150")
    assert number_after("least squares: relative error", output) < 0.02
    assert number_after("Adam: relative error", output) < 0.02


def test_cp_error_counts_unstored_positions():
    T, factors = ss.random((5, 4, 3), density=0.3), [torch.randn(size, 2) for size in (5, 4, 3)]
    residual = T.to_dense() - torch.einsum("ir,jr,kr->ijk", *factors)
    assert_close(importlib.import_module("cp").squared_error(T, factors), (residual.norm() / T.norm()) ** 2)


@pytest.mark.host
def test_pruning_keeps_a_tenth_and_reloads(run, citations, tmp_path):
    output = run("prune.py", citations, tmp_path / "pruned.pt", "--steps=30")
    assert number_after("regrown: test accuracy", output) > 80
    assert "same scores after reloading: True" in output
    assert torch.load(tmp_path / "pruned.pt")["0.weight"].density == pytest.approx(0.1)


@pytest.mark.host
def test_a_language_model_is_sparsified_and_reloaded(run, tmp_path):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    for part in (GPT2LMHeadModel(config), ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "tiny")
    output = run("sparse_gpt2.py", tmp_path / "sparse", "--model", tmp_path / "tiny", "--steps=5")
    assert "converted 4 of 4 layers" in output
    assert number_after("pruned model's logits:", output) < 1e-5
    assert number_after("fine-tuned: loss", output) < number_after("sparse: loss", output)
    assert "same logits after reloading: True" in output


def test_regrowing_trades_the_smallest_weights_for_new_ones():
    prune = importlib.import_module("prune")
    W = ss.random((prune.HIDDEN, 50), density=0.1).tocsr()
    model = prune.network(ss.nn.SparseLinear(W), CLASSES)
    prune.regrow(model, prune.adam(model), torch.randn(20, 50), torch.arange(20) % CLASSES)
    new, traded = model[0].weight.detach(), W.nnz // 5
    is_fresh = W[tuple(new.indices())] == 0
    assert (new.nnz, is_fresh.sum()) == (W.nnz, traded)
    assert torch.equal(new.values().sort().values, F.pad(W.values().sort().values[traded:], (traded, 0)))
