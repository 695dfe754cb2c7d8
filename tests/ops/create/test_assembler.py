import copy
import pickle

import pytest
import torch
from oracle import DTYPES, HUGE, assert_equals_dense, check_stays_sparse, dense, gradcheck

import sparsum as ss

# Repeats or none, in order or not.
POSITIONS = {
    "shuffled repeats": [[2, 0, 2, 1, 0, 2], [1, 3, 1, 0, 3, 1]],
    "sorted repeats": [[0, 0, 1, 2, 2], [1, 1, 2, 3, 3]],
    "shuffled": [[2, 0, 1], [1, 3, 0]],
    "sorted": [[0, 1, 2], [0, 1, 3]],
    "none": [[], []],
}


def summed(indices, values, shape):
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


@pytest.mark.parametrize("name", POSITIONS)
def test_it_sums_as_dense_torch_does(name, format, backend):
    indices = torch.tensor(POSITIONS[name], dtype=torch.long)
    assemble, values = ss.Assembler(indices, (3, 4), format=format), dense(indices.shape[1])
    expected, A = summed(indices, values, (3, 4)), assemble(values)
    assert A.format == format
    if len(values):
        gradcheck(assemble, values)
    indices.zero_(), values.zero_()
    assert_equals_dense(A, expected)


@pytest.mark.host
@pytest.mark.parametrize("name", POSITIONS)
def test_copies(name, format):
    assemble, values = ss.Assembler(POSITIONS[name], (3, 4), format=format), dense(len(POSITIONS[name][0]))
    expected = assemble(values).to_dense()
    for twin in (copy.deepcopy(assemble), pickle.loads(pickle.dumps(assemble))):
        assert twin(values).format == format
        assert_equals_dense(twin(values), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_gives_the_bits_of_coo_tensor(dtype, backend):
    indices = torch.randint(70, (2, 40_000))
    assemble, values = ss.Assembler(indices), dense(2 * 40_000, dtype=dtype)
    for given in (values[::2], values[40_000:], values[:1].expand(40_000)):
        A, expected = assemble(given), ss.coo_tensor(indices, given)
        assert A.dtype == dtype
        assert torch.equal(A.indices(), expected.indices())
        assert torch.equal(A.values(), expected.values())


def test_results_share_one_pattern_and_no_values():
    assemble = ss.Assembler(POSITIONS["shuffled repeats"])
    A, B = assemble([1.0] * 6), assemble(torch.ones(6, dtype=torch.float64))
    assert A._pattern is B._pattern
    A += ss.eye(3, 4)
    assert assemble([1.0] * 6).tolist() == B.tolist() == [[0, 0, 0, 2], [1, 0, 0, 0], [0, 3, 0, 0]]


@pytest.mark.parametrize("shape", [(5,), (3, 2, 4)])
def test_other_ranks(shape):
    indices, values = tuple(torch.randint(size, (30,)) for size in shape), dense(30)
    assert_equals_dense(ss.Assembler(indices, shape, format="coo")(values), summed(indices, values, shape))


def test_transforms_and_inference_mode():
    indices, values = torch.tensor(POSITIONS["shuffled repeats"]), dense(6)
    with torch.inference_mode():
        assemble = ss.Assembler(indices)
        assemble(values)
    gradcheck(assemble, values)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        expected = transform(lambda v: summed(indices, v, (3, 4)))(values)
        assert_equals_dense(transform(lambda v: assemble(v).to_dense())(values), expected)
        assert_equals_dense(transform(lambda v: ss.Assembler(indices)(v).to_dense())(values), expected)


def test_it_stays_sparse(format):
    assemble = ss.Assembler(torch.randint(20, (2, 500)) * 999, (HUGE, HUGE), format=format)
    check_stays_sparse(assemble, dense(500).requires_grad_())


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: ss.Assembler([[0, 3], [0, 0]], (3, 3)), IndexError, "index 3 at entry 1"),
        (lambda: ss.Assembler([[0, -1], [0, 0]]), IndexError, "negative"),
        (lambda: ss.Assembler([[0.5], [0]]), TypeError, "integers"),
        (lambda: ss.Assembler([[0], [0], [0]]), ValueError, "use COO"),
        (lambda: ss.Assembler([[0], [0]], format="ell"), ValueError, "format must be"),
        (lambda: ss.Assembler([[0], [0]])(torch.ones(2)), ValueError, r"needs the shape \(1,\)"),
        (lambda: ss.Assembler([[0], [0]])(torch.ones(1, 1)), ValueError, "flatten"),
        (lambda: ss.Assembler([[0], [0]])(torch.ones(1, device="meta")), ValueError, "values are on meta"),
    ],
)
def test_bad_input_raises_with_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
