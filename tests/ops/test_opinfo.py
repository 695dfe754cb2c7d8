"""PyTorch's own samples for each of its operations, with the first operand made sparse.

data/opinfo_equal.txt names those that equal dense torch on every sample. `python tests/ops/test_opinfo.py` rewrites it.
"""

import itertools
import warnings

import pytest
import torch
from oracle import FORMATS, assert_canonical, densified
from places import FIXTURES
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import sparsum as ss
from sparsum import _kernels

PINNED = FIXTURES / "opinfo_equal.txt"
# Another version of torch has other operations and samples. There a refusal passes, and only a wrong result fails.
IS_PINNED_TORCH = torch.__version__.startswith("2.13.")
# Rule 1's exceptions. These see stored entries only, or have no value to compare.
UNLIKE_DENSE = """
    cauchy exponential geometric log_normal normal.in_place uniform rand_like randn_like randint_like multinomial
    nn.functional.dropout empty_like new_empty new_empty_strided sparse.mm.reduce sparse.sampled_addmm to_sparse
    svd_lowrank pca_lowrank bernoulli
"""
# These give 0 where an unstored zero meets NaN or infinity.
ANNIHILATING = ["mul", "__rmul__", "div.no_rounding_mode", "true_divide", "addcmul", "addcdiv"]
# These raise on a singular matrix, where dense torch may return infinities, so their samples get a strong diagonal.
SOLVERS = ["linalg.solve", "linalg.solve_triangular"]
# One changes the stored values alone, and one the fill too.
WRITES = [lambda x: x.mul_(False if x.dtype == torch.bool else 3), lambda x: x.fill_(1)]
OPERATIONS = {op.full_name: op for op in op_db if op.full_name not in UNLIKE_DENSE.split()}


def _copied(x):
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


def _with_zeros(x):
    return x.detach().masked_fill(torch.rand(x.shape) < 0.5, 0)


def _gradient(results, x):
    results = [densified(y) for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in results]
    return torch.autograd.grad(results, x, weights, materialize_grads=True)[0] if results else torch.zeros_like(x)


def _address(x):
    return x.untyped_storage().data_ptr() if isinstance(x, torch.Tensor) and x.layout == torch.strided else None


def _check_write(run, D, format, write):
    """Rule 7: where dense torch's result is its input or a view of it, a write to ours lands in the input or raises."""
    for place in range(len(tree_leaves(run(D.clone())))):
        written, A = D.clone(), ss.asarray(D, format=format)
        theirs, ours = tree_leaves(run(written))[place], tree_leaves(run(A))[place]
        if _address(theirs) != _address(written):
            continue
        unwritten = densified(ours).clone()
        try:
            write(ours)
        except RuntimeError:
            assert_close(A.to_dense(), D, equal_nan=True)
            continue
        if 0 in theirs.stride():  # torch refuses to write to an expanded view, but what we accept must not be lost.
            assert torch.equal(densified(ours), unwritten) or not torch.equal(A.to_dense(), D), "a write is lost"
        else:
            write(theirs)
            assert_close(A.to_dense(), written, equal_nan=True, msg=lambda details: f"a write is lost\n{details}")


def _compare(op, sample, format):
    """Whether the sample was tried. A difference raises AssertionError."""
    given = sample.input if isinstance(sample.input, list | tuple) else [sample.input]
    if not given or not isinstance(given[0], torch.Tensor) or given[0].layout != torch.strided:
        return False

    def run(first):
        args, kwargs = tree_map(_copied, (sample.args, sample.kwargs))
        return op(first if given is not sample.input else [first, *map(_copied, given[1:])], *args, **kwargs)

    D = _with_zeros(given[0])
    if op.full_name in SOLVERS:
        D.diagonal(dim1=-2, dim2=-1).fill_(100)
    format = format if D.dim() == 2 else "coo"
    A = ss.asarray(D, format=format)
    is_variable = op.supports_autograd and (D.is_floating_point() or D.is_complex())
    try:
        expected = run(D.requires_grad_(is_variable))
    except Exception:  # Zeros made the sample invalid, as they do a matrix to invert.
        return False
    try:
        gradient = _gradient(expected, D) if is_variable else None
    except RuntimeError:  # torch has no derivative for these arguments.
        gradient = None
    found = run(A.requires_grad_(is_variable))
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(ours, ss.SparseTensor):
            assert_canonical(ours)
        if op.full_name in ANNIHILATING:
            theirs = torch.where(theirs.isnan(), densified(ours), theirs)
        if op.full_name in ("topk", "kthvalue") and theirs.dtype == torch.int64:
            continue  # torch leaves the order of ties open.
        assert_close(densified(ours), theirs, equal_nan=True)
    if is_variable and gradient is not None and A.nnz:
        stored = (D != 0) & gradient.isfinite()
        assert_close(_gradient(found, A).to_dense()[stored], gradient[stored])
    if D.numel() and _address(D) in map(_address, tree_leaves(expected)):
        for write in WRITES:
            _check_write(run, D.detach(), format, write)
    return True


def outcome(op):
    """Gives "equal" on every sample, "refused" on some, or "untried". Any other result raises."""
    torch.manual_seed(0)
    supported = op.supported_dtypes("cpu")
    tried = refused = False
    for dtype in [x for x in (torch.float64, torch.int64, torch.complex128, torch.bool) if x in supported]:
        # op.sample_inputs would inspect the whole stack on every call, which takes minutes under pytest.
        samples = op.sample_inputs_func(op, "cpu", dtype, False)
        for sample, format in zip(samples, itertools.cycle(FORMATS)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    tried |= _compare(op, sample, format)
            except NotImplementedError:
                refused = True
            except Exception as error:
                error.add_note(f"{dtype}, {format}: {sample.summary()}")
                raise
        if refused:
            break
    return "refused" if refused else "equal" if tried else "untried"


@pytest.fixture(scope="module")
def pinned():
    return set(PINNED.read_text(encoding="utf-8").split())


@pytest.mark.host
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_sample(name, pinned, monkeypatch):
    # The subject is each operation's meaning. The kernels have tests of their own, and compiling them is slow.
    monkeypatch.setattr(_kernels, "forced", "portable")
    found = outcome(OPERATIONS[name])
    assert not IS_PINNED_TORCH or (found == "equal") == (name in pinned), f"{found}: if meant, rewrite {PINNED.name}"


@pytest.mark.skipif(not IS_PINNED_TORCH, reason="the names are torch 2.13's")
def test_every_pinned_name_is_swept(pinned):
    assert pinned <= set(OPERATIONS)


if __name__ == "__main__":
    outcomes = {name: outcome(op) for name, op in sorted(OPERATIONS.items())}
    PINNED.write_text("".join(f"{name}\n" for name, found in outcomes.items() if found == "equal"), encoding="utf-8")
    print({kind: list(outcomes.values()).count(kind) for kind in ("equal", "refused", "untried")})
