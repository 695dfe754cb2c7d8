"""Dense PyTorch as the oracle, and the inputs to try against it."""

import subprocess
import sys
import textwrap

import torch
from torch.testing import assert_close

import sparsum as ss

FORMATS = ["coo", "csr", "csc"]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]
# Dense float32 of this size squared would take 4 TB.
HUGE = 1_000_000


def generator(seed):
    """A generator for the tests' device. The stand-in draws from the CPU's."""
    device = torch.get_default_device()
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)


def dense(*shape, dtype=torch.float64):
    """Random elements. Only the double types get fractions, so sums in the others are exact in any order."""
    if dtype in (torch.float64, torch.complex128):
        return torch.randn(shape, dtype=dtype)
    return torch.randint(1, 4, shape).to(dtype) * (1 + 1j if dtype.is_complex else True)


def sparse(*shape, format="coo", dtype=torch.float64, density=0.45, fill=0):
    """A random SparseTensor. `format` applies to matrices; other ranks are COO."""
    mask = ss.asarray(torch.rand(shape) < density, format=format if len(shape) == 2 else "coo")
    return mask.with_values(dense(mask.nnz, dtype=dtype), fill_value=fill)


def huge(*shape, format="coo", entries=2000):
    """A leaf that needs its gradient and is far too large to densify. Its entries share rows and columns."""
    shape = shape or (HUGE, HUGE)
    index = [torch.randint(min(size, 50), (entries,)) * max(1, (size - 1) // 49) for size in shape]
    tensor = ss.coo_tensor(tuple(index), torch.rand(entries, dtype=torch.float64) + 0.5, shape)
    return ss.asarray(tensor, format=format if len(shape) == 2 else "coo").requires_grad_()


def assert_canonical(tensor):
    """Rule 5, checked without the library's own sorting."""
    positions = [tuple(p[::-1] if tensor.format == "csc" else p) for p in tensor.indices().T.tolist()]
    assert positions == sorted(set(positions))
    assert len(positions) == tensor.nnz == len(tensor.values())
    assert ((tensor.indices() >= 0) & (tensor.indices() < torch.tensor(tensor.shape, dtype=torch.long)[:, None])).all()
    assert tensor.values().dtype == tensor.dtype
    assert tensor.format == "coo" or tensor.dim() == 2


def assert_equals_dense(found, expected, **tolerances):
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_equals_dense(*pair, **tolerances)
        return
    if isinstance(found, ss.SparseTensor):
        assert_canonical(found)
        found = found.to_dense()
    assert_close(found, expected, equal_nan=True, **tolerances)


def densified(x):
    return x.to_dense() if isinstance(x, ss.SparseTensor) else x


def check(function, *operands, is_sparse=None, gradient=True, **tolerances):
    """Rules 1, 2 and 4: `function` gives dense torch's value and gradients. Returns the sparse run's result."""
    found = function(*operands)
    assert_equals_dense(found, function(*map(densified, operands)), **tolerances)
    first = found[0] if isinstance(found, tuple | list) else found
    assert is_sparse is None or isinstance(first, ss.SparseTensor) == is_sparse
    if gradient and first.dtype in (torch.float64, torch.complex128):
        check_gradients(function, *operands)
    return found


def _is_variable(x):
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float64, torch.complex128)


def check_gradients(function, *operands):
    def gradients(inputs):
        leaves = [x.detach().clone().requires_grad_() if _is_variable(x) else x for x in inputs]
        result = function(*leaves)
        result = (result[0] if isinstance(result, tuple | list) else result).to_dense()
        weights = torch.randn(result.shape, dtype=result.dtype, generator=generator(1))
        return torch.autograd.grad(result, list(filter(_is_variable, leaves)), weights, materialize_grads=True)

    ours = gradients(operands)
    try:
        pairs = zip(ours, gradients(map(densified, operands)), strict=True)
    except RuntimeError as error:
        if torch.__version__ < "2.13" and "derivative for aten::" in str(error):
            return  # Older dense tensors lack a few derivatives, so there is nothing to compare with.
        raise
    for operand, (found, expected) in zip(filter(_is_variable, operands), pairs, strict=True):
        assert type(found) is type(operand)
        if isinstance(operand, ss.SparseTensor):
            assert (found.format, found.fill_value) == (operand.format, 0)
            assert torch.equal(found.indices(), operand.indices())
            found, expected = found.values(), expected[tuple(operand.indices())].reshape(-1)[: operand.nnz]
        # Where dense torch has NaN from 0 * inf at unstored positions, there is nothing to compare with.
        assert_close(found[expected.isfinite()], expected[expected.isfinite()])


def gradcheck(function, *operands):
    """First and second derivatives, backward and forward, against finite differences."""

    def on_values(*inputs):
        given = iter(inputs)
        arguments = [
            x.with_values(next(given), fill_value=x.fill_value) if isinstance(x, ss.SparseTensor) else next(given)
            for x in operands
        ]
        return function(*arguments).to_dense()

    inputs = [(x.values() if isinstance(x, ss.SparseTensor) else x).detach().requires_grad_() for x in operands]
    assert torch.autograd.gradcheck(on_values, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(on_values, inputs, fast_mode=True)


def check_stays_sparse(function, *operands):
    """Forward, backward and double backward on operands whose dense form could not be allocated."""
    leaves = [x for x in operands if isinstance(x, torch.Tensor) and x.requires_grad]

    def energy(x):
        return (x.values() if isinstance(x, ss.SparseTensor) else x).pow(2).sum()

    result = function(*operands)
    result = result[0] if isinstance(result, tuple | list) else result
    gradients = torch.autograd.grad(energy(result), leaves, create_graph=True)
    sum(map(energy, gradients)).backward()
    for leaf in leaves:
        assert type(leaf.grad) is type(leaf)
        assert not isinstance(leaf, ss.SparseTensor) or torch.equal(leaf.grad.indices(), leaf.indices())


def bytes_allocated(call):
    """All that a warm call asks of torch's allocator, freed or not."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())


def start_python(code, **options):
    command = [sys.executable, "-c", "import torch, sparsum as ss\n" + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    """What a process printed, having checked that it ended well and in time."""
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
