"""Each case runs on distributed operands and on whole ones, and must agree in value and gradient."""

import itertools
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from oracle import assert_canonical
from torch.testing import assert_close

import sparsum as ss
import sparsum.distributed as sd
from sparsum.distributed import _comm

WORLD = sd.MPI_WORLD
BUILDERS = {"csr": (sd.sparse_csr_matrix, 0), "csc": (sd.sparse_csc_matrix, 1), "dense": (sd.array, 0)}
BUILDERS["coo"] = (sd.sparse_coo_tensor, 0)


def sampled(cases):
    """The share of a table that this job runs. The arguments `first step` ask for one, and by default it is all."""
    first, step = map(int, sys.argv[1:3] or (0, 1))
    return itertools.islice(cases, first, None, step)


def on_first_rank(work):
    """The others wait for it."""
    _comm.on_all_ranks(WORLD, work if WORLD.rank == 0 else lambda: None)


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(_comm.objects_of_all(WORLD, own)[0])
        on_first_rank(lambda: None)  # All have finished with it.


def uneven_offsets(extent, salt):
    """Cuts at random places. From three ranks up, one block is empty."""
    cuts = torch.randint(extent + 1, (WORLD.size - 1,), generator=torch.Generator().manual_seed(salt)).tolist()
    if WORLD.size > 2:
        cuts[0] = cuts[1]
    return [0, *sorted(cuts), extent]


def distribute(whole, how, salt=0):
    """`how` is "even", "uneven", "replicated" or "plain". The result shares nothing with `whole`."""
    whole = whole.detach().clone()
    if how == "plain":
        return whole
    build, axis = BUILDERS[getattr(whole, "format", "dense")]
    if how != "uneven":
        return build(whole, split=axis if how == "even" else None)
    start, stop = uneven_offsets(whole.shape[axis], salt)[WORLD.rank : WORLD.rank + 2]
    return build(whole.narrow(axis, start, stop - start).clone(), is_split=axis)


def gathered(x):
    return x if isinstance(x, torch.Tensor) else x.gather()


def assert_same(found, expected):
    if not isinstance(found, torch.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert not hasattr(found, "nnz") or found.nnz == expected.nnz
    found = gathered(found)
    assert isinstance(found, ss.SparseTensor) == isinstance(expected, ss.SparseTensor)
    if isinstance(expected, ss.SparseTensor):
        assert_canonical(found)
        assert torch.equal(found.tocoo().indices(), expected.tocoo().indices())
    assert_close(found.to_dense(), expected.to_dense(), equal_nan=True)


def _is_variable(x):
    return x.dtype in (torch.float64, torch.complex128)


def _energy(result):
    result = gathered(result).to_dense()
    weights = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return (result * weights).sum().real


def check(function, *operands, hows):
    """`hows` says how each operand is distributed. Returns the distributed result."""
    wholes = [x.detach().clone().requires_grad_(_is_variable(x)) for x in operands]
    parts = [
        distribute(x, how, salt).requires_grad_(_is_variable(x))
        for salt, (x, how) in enumerate(zip(operands, hows, strict=True))
    ]
    found, expected = function(*parts), function(*wholes)
    assert_same(found, expected)
    assert found.requires_grad == expected.requires_grad
    if expected.requires_grad:
        _energy(found).backward()
        _energy(expected).backward()
        for part, whole in zip(parts, wholes, strict=True):
            assert (part.grad is None) == (whole.grad is None)
            if whole.grad is not None:
                assert_same(part.grad, whole.grad)
    return found
