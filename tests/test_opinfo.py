"""PyTorch's own samples for each of its operations, with the first operand made sparse.

pytest runs a few samples of every operation. `python tests/test_opinfo.py` runs them all, and counts.
"""

import collections
import itertools
import sys
import warnings

import torch
from oracle import FORMATS, assert_canonical, densified
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import sparsum as ss

# Rule 1's exceptions. These see stored entries only, or have no value to compare.
UNLIKE_DENSE = """
    cauchy exponential geometric log_normal normal.in_place uniform rand_like randn_like randint_like multinomial
    nn.functional.dropout empty_like new_empty new_empty_strided sparse.mm.reduce sparse.sampled_addmm to_sparse
    svd_lowrank pca_lowrank
"""
# These give 0 where an unstored zero meets NaN or infinity.
ANNIHILATING = ["mul", "__rmul__", "div.no_rounding_mode", "true_divide", "addcmul", "addcdiv"]
# These raise on a singular matrix, where dense torch may return infinities, so their samples get a strong diagonal.
SOLVERS = ["linalg.solve", "linalg.solve_triangular"]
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
    A = ss.asarray(D, format=format if D.dim() == 2 else "coo")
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
        if op.full_name == "topk" and theirs.dtype == torch.int64:
            continue  # torch leaves the order of ties open.
        assert_close(densified(ours), theirs, equal_nan=True)
    if is_variable and gradient is not None and A.nnz:
        stored = (D != 0) & gradient.isfinite()
        assert_close(_gradient(found, A).to_dense()[stored], gradient[stored])
    return True


def outcome(op, most_samples=None):
    """Gives "equal" on every sample, "refused" on some, or "untried". Any other result raises."""
    torch.manual_seed(0)
    supported = op.supported_dtypes("cpu")
    tried = refused = False
    for dtype in [x for x in (torch.float64, torch.int64, torch.complex128, torch.bool) if x in supported]:
        # op.sample_inputs would inspect the whole stack on every call, which takes minutes under pytest.
        samples = itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), most_samples)
        for sample, format in zip(samples, itertools.cycle(FORMATS)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    tried |= _compare(op, sample, format)
            except NotImplementedError:
                refused = True
            except Exception as error:
                error.add_note(f"{dtype}, {format}: {sample.summary()}")
                raise
        if most_samples or refused:
            break
    return "refused" if refused else "equal" if tried else "untried"


def test_a_few_samples_of_every_operation():
    outcomes = collections.defaultdict(list)
    for name, op in OPERATIONS.items():
        try:
            outcomes[outcome(op, most_samples=3)].append(name)
        except Exception as error:
            outcomes["wrong"].append(f"{name}: {error}")
    assert not outcomes["wrong"]
    assert len(outcomes["equal"]) >= 250


if __name__ == "__main__":
    outcomes = collections.defaultdict(list)
    for name in sys.argv[1:] or OPERATIONS:
        try:
            outcomes[outcome(OPERATIONS[name])].append(name)
        except Exception as error:
            outcomes["wrong"].append(name)
            print(f"{name}: {type(error).__name__}: {str(error)[:200]!r} {getattr(error, '__notes__', '')}")
    for kind, names in outcomes.items():
        print(f"\n{kind} ({len(names)}):", *names)
    sys.exit(bool(outcomes["wrong"]))
