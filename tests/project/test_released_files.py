"""Every later version opens what 0.1.0 saved, and training goes on from it as dense torch's does."""

import pytest
import torch
from data.release_0_1_0.make import BIAS, FILES, FOLDER, INPUT, MATRIX, RATE, STEPS, TENSORS, train
from oracle import assert_equals_dense
from torch import nn
from torch.testing import assert_close

import sparsum as ss

pytestmark = pytest.mark.host
EXACT = {"rtol": 0, "atol": 0}


def dense_training(trains_bias):
    """The weight and the bias after the saved steps and as many more, with the gradient masked."""
    W, bias = nn.Parameter(MATRIX.clone()), nn.Parameter(BIAS.clone(), trains_bias)
    train(lambda x: x @ (W * (MATRIX != 0)).T + bias, torch.optim.Adam([W, bias], lr=RATE), 2 * STEPS)
    return W, bias


@pytest.mark.parametrize("name", TENSORS)
def test_tensors(name):
    dense, format, fill = TENSORS[name]
    A = torch.load(FOLDER / "tensors.pt", weights_only=True)[name]
    assert (type(A), A.format, A.fill_value, A.nnz) == (ss.SparseTensor, format, fill, (dense != fill).sum())
    assert_equals_dense(A, dense, **EXACT)


def test_a_transpose_still_shares_its_values():
    saved = torch.load(FOLDER / "tensors.pt", weights_only=True)
    saved["csr"].mul_(2)
    assert_equals_dense(saved["transpose"], 2 * MATRIX.T, **EXACT)


def test_a_parameter_resumes():
    saved = torch.load(FOLDER / "parameter.pt", weights_only=True)
    W = saved["weight"]
    assert isinstance(W, nn.Parameter)
    optimizer = torch.optim.Adam([W])
    optimizer.load_state_dict(saved["optimizer"])
    train(lambda x: x @ W.T + BIAS, optimizer)
    assert_equals_dense(W, dense_training(trains_bias=False)[0])


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")], ids=" then ".join)
@pytest.mark.parametrize("start", [MATRIX, MATRIX.flip(1), MATRIX + 1], ids=["same", "as many entries", "more"])
def test_a_layers_state_resumes_whatever_its_pattern_was(start, order):
    saved = torch.load(FOLDER / "linear.pt", weights_only=True)
    model = nn.Sequential(ss.nn.SparseLinear(ss.asarray(start), torch.zeros_like(BIAS)))
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    for name in order:
        parts[name].load_state_dict(saved[name])
    train(model, parts["optimizer"])
    assert_equals_dense((model[0].weight, model[0].bias), dense_training(trains_bias=True))


def test_a_pickled_module_resumes_and_takes_a_new_pattern(tmp_path):
    saved = torch.load(FOLDER / "module.pt", weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    train(model, optimizer)
    assert_equals_dense((model[0].weight, model[0].bias), dense_training(trains_bias=True))

    model[0].set_weight(ss.asarray(MATRIX.relu()), optimizer)
    train(model, optimizer)
    assert optimizer.state[model[0].values]["exp_avg"].shape == (3,)
    torch.save(model, tmp_path / "again.pt")
    assert_close(torch.load(tmp_path / "again.pt", weights_only=False)(INPUT), model(INPUT))


def test_a_plan():
    plan = ss.Plan.load(FOLDER / "plan.json")
    assert plan.path == [(0, 1), (0, 1)]
    assert_close(plan(ss.asarray(MATRIX), INPUT, INPUT), MATRIX @ INPUT.T @ INPUT)


@pytest.mark.parametrize("name", FILES)
def test_files(name):
    dense, format, _ = FILES[name]
    A = ss.io.load(FOLDER / name)
    assert (A.format, A.nnz) == (format, dense.count_nonzero())
    assert_equals_dense(A, dense, **EXACT)
