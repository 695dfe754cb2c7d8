"""Each of PyTorch's private names exists and does what sparsum needs. One that vanishes takes only its feature."""

import ast
import ctypes
import os
import re
import threading
from pathlib import Path

import pytest
import torch
from oracle import finish, start_python
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import sparsum as ss
from sparsum import _torch
from sparsum._kernels.cpu.runtime import pool

pytestmark = pytest.mark.host
SOURCES = Path(ss.__file__).parent


@pytest.mark.parametrize("path", _torch.FOUND)
def test_the_name_exists(path):
    assert _torch.FOUND[path]


def under(context, probe):
    with context:
        return probe()


def under_vmap(probe):
    answers = []
    torch.vmap(lambda x: (answers.append(probe(x)), x)[1])(torch.ones(2))
    return answers[0]


def in_backward(probe):
    answers, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_post_accumulate_grad_hook(lambda _: answers.append(probe()))
    leaf.backward()
    return answers[0]


def while_tracing(probe):
    answers = []
    with pytest.warns((DeprecationWarning, FutureWarning), match="deprecated"):
        torch.jit.trace(lambda x: (answers.append(probe()), x + 1)[1], x, check_trace=False)
    return answers[0]


x = torch.ones(2)
# Each probe, where it must say yes, and where it must say no.
ANSWERS = {
    "has_storage": (lambda f: f(x), under_vmap),
    "is_alias": (lambda f: f(x, x[1:]), lambda f: f(x, x + 1)),
    "is_view": (lambda f: f(x[1:]), lambda f: f(x)),
    "is_zero_tensor": (lambda f: f(torch._efficientzerotensor(2)), lambda f: f(x)),
    "any_requires_grad": (lambda f: f(x, x.clone().requires_grad_()), lambda f: f(x, x)),
    "version_of": (lambda f: f(x.clone().add_(1)), lambda f: f(x.clone())),
    "is_accumulating": (in_backward, lambda f: f()),
    "is_legacy_batch": (lambda f: f(torch._add_batch_dim(x, 0, 1)), lambda f: f(x)),
    "dual_level_is_open": (lambda f: under(forward_ad.dual_level(), f), lambda f: f()),
    "transforms_active": (lambda f: under_vmap(lambda _: f()), lambda f: f()),
    "is_wrapped": (under_vmap, lambda f: under_vmap(lambda x: f(_torch.unwrapped(x)))),
    "is_batched": (under_vmap, lambda f: f(x)),
    "dispatch_modes": (lambda f: under(FlopCounterMode(display=False), f), lambda f: f()),
    "jit_is_tracing": (while_tracing, lambda f: f()),
    "autocast_is_on": (
        lambda f: under(torch.autocast("cpu"), f),
        lambda f: under(torch.autocast("cpu"), lambda: under(_torch.without_autocast(), f)),
    ),
    "storage_id": (lambda f: f(x) == f(x[1:]), lambda f: f(x) == f(x + 1)),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_probe_answers(name):
    assert [bool(ask(getattr(_torch, name))) for ask in ANSWERS[name]] == [True, False]


@pytest.mark.parametrize("guards", [_torch._guards, _torch._SlowGuards])
def test_a_guard_sees_every_difference_but_memory(guards, monkeypatch):
    monkeypatch.setattr(_torch, "_guards", guards)
    fits = _torch.guard_for(x)
    assert fits(torch.zeros(3)[1:])
    others = [x.double(), x[:1], x[None], torch.ones(4)[::2], x.to("meta"), x.to_sparse(), ss.asarray(x), 1.0]
    others += [x.clone().requires_grad_(), torch._neg_view(x), torch._efficientzerotensor(2)]
    assert not any(map(fits, others))
    assert not under_vmap(lambda _: fits(x))
    assert not under(FlopCounterMode(display=False), lambda: fits(x))
    assert not while_tracing(lambda: fits(x))


def test_a_guard_takes_one_tensor_twice():
    fits = _torch.guard_for(x, x)
    assert [fits(x, x), fits(x, x + 1), fits(x, x[:1]), fits(x.double(), x)] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("call", [torch.matmul, torch.mul, lambda A, x: ss.einsum("ij,j->i", A, x)])
def test_a_warm_call_refuses_a_nested_tensor(call):
    A = ss.eye(2)
    call(A, x)
    with pytest.raises((RuntimeError, TypeError), match=r"[Nn]ested"):
        call(A, torch.nested.nested_tensor([x, x]))


def test_fresh_arrays_are_ordinary_tensors_on_the_cpu():
    array = under(torch.device("meta"), lambda: _torch.empty_on_cpu((2, 3), (3, 1), torch.int16))
    torch.testing.assert_close(array.resize_(9).fill_(1), torch.ones(9, dtype=torch.int16))
    start = _torch.reinterpret(torch.arange(9), (2, 2), (2, 1))
    assert (start.tolist(), _torch.is_view(start)) == ([[0, 1], [2, 3]], False)


def test_flags_and_attributes_mean_what_they_did():
    A, layer = ss.eye(2), torch.nn.Linear(1, 1, bias=False)
    _torch.mark_as_parameter(A)
    assert isinstance(A, torch.nn.Parameter)
    assert _torch.own_parameters(layer)["weight"] is layer.weight
    assert all(hasattr(torch.Tensor, name) for name in _torch.HIDDEN_ATTRIBUTES.split())
    assert all(map(_torch.hidden_functions, _torch.HIDDEN_METHODS.split()))


def test_no_other_file_reaches_into_torch():
    private = re.compile(r"(torch|Tensor|aten|init|forward_ad|DistributedDataParallel|dist)(\.\w+)*\._[^_]")
    attributes = re.compile(r".*\.(_version|_base|_cdata|_parameters|_is_param|_is_view|_is_zerotensor)$")
    found = []
    for path in set(SOURCES.rglob("*.py")) - {SOURCES / "_torch.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            names += [f"{node.module}.{x.name}" for x in node.names] if isinstance(node, ast.ImportFrom) else []
            found += [(path.name, name) for name in names if private.match(name) or attributes.match(name)]
    assert found == []


def test_a_vanished_name_takes_only_its_feature():
    core = "_make_wrapper|TorchFunction|_version|_current_autograd_node|AccumulateGrad"
    code = f"""
        import pkgutil, re, sys, warnings
        import pytest
        for name in [name for name in sys.modules if name.startswith("sparsum")]:
            del sys.modules[name]
        ss._autograd.primitive._LIBRARY._destroy()
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda path: resolve(path if re.search({core!r}, path) else "torch:vanished")
        with pytest.warns(RuntimeWarning, match="lacks it: upgrade sparsum"):
            import sparsum as ss
        pkgutil.resolve_name = resolve
        A = ss.asarray(torch.tensor([[1.0, 0], [2, 3]])).requires_grad_()
        (A.tanh() @ torch.ones(2, 3) + A[0, 0]).sum().backward()
        torch.testing.assert_close(A.grad.values(), 3 / A.values().cosh() ** 2 + torch.tensor([6, 0, 0]))
        with pytest.raises(NotImplementedError, match="_calculate_correct_fan for kaiming_uniform_"):
            torch.nn.init.kaiming_uniform_(A)
    """
    finish(start_python(code))


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_kernels_run_on_torchs_threads():
    threads, before = {}, torch.get_num_threads()
    note = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda at, *_: threads.update({at: threading.get_ident()}))
    torch.set_num_threads(2)
    try:
        assert pool.run_workers(2, ctypes.cast(note, ctypes.c_void_p), b"")
    finally:
        torch.set_num_threads(before)
    assert threads[0] != threads[1]


def test_losing_the_pool_is_announced(monkeypatch):
    monkeypatch.setattr(torch, "__file__", __file__)
    with pytest.warns(RuntimeWarning, match="its CPU kernels use one thread"):
        assert pool.find_parallel_for.__wrapped__() is None
