import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, FORMATS, assert_canonical, assert_equals_dense, bytes_allocated, gradcheck, sparse
from torch.testing import assert_close

import sparsum as ss


def test_five_node_graph():
    graph = nx.Graph([(0, 1), (0, 2), (3, 4)])
    A = ss.asarray(graph, dtype=torch.bool)
    assert (A.crow_indices().tolist(), A.col_indices().tolist()) == ([0, 2, 3, 4, 5, 6], [1, 2, 0, 0, 4, 3])
    assert A.values().tolist() == [True] * 6
    assert nx.utils.edges_equal(nx.from_scipy_sparse_array(A.to_scipy()).edges, graph.edges)
    summary = "SparseTensor(format='csr', shape=(5, 5), nnz=6, density=0.24, nbytes=54, dtype=torch.bool)"
    assert repr(A).splitlines()[:2] == [summary, "  (0, 1)  True"]


ROUND_TRIPS = {
    "dense": lambda A: A.to_dense(),
    "native": lambda A: A.to_native(),
    "scipy": lambda A: A.to_scipy(),
    "lists": lambda A: A.tolist(),
    "coo": lambda A: A.to_sparse_coo(),
    "csr": lambda A: A.to_sparse_csr(),
    "csc": lambda A: A.to_sparse_csc(),
    "constructor": lambda A: ss.SparseTensor(A, layout="csc"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trip", ROUND_TRIPS)
def test_trailing_empty_lines_survive_conversion(backend, format, dtype, trip):
    expected = torch.tensor([[0, 2, 0, 0], [3, 0, 1, 0], [0, 0, 0, 0]]).to(dtype)
    A = ss.asarray(expected, format=format)
    assert_equals_dense(ss.asarray(ROUND_TRIPS[trip](A), dtype=dtype), expected)


FOREIGN = {
    **{name: (lambda D, name=name: sp.coo_array(D.numpy()).asformat(name)) for name in ("bsr", "dia", "dok", "lil")},
    "scipy matrix": lambda D: sp.csc_matrix(D.numpy()),
    "bsr": lambda D: D.to_sparse_bsr((2, 2)),
    "hybrid": lambda D: D.to_sparse(1),
    "reversed": lambda D: D.flip(0).numpy()[::-1],
    "big-endian": lambda D: D.numpy().astype(">f8"),
    "read-only": lambda D: np.broadcast_to(D.numpy(), D.shape),
    "unsorted product": lambda D: D.to_sparse_csr() @ torch.eye(6, dtype=D.dtype).flip(0).to_sparse_csr(),
}


@pytest.mark.host
@pytest.mark.parametrize("kind", FOREIGN)
def test_foreign_inputs(kind):
    D = sparse(4, 6).to_dense()
    assert_equals_dense(ss.asarray(FOREIGN[kind](D)), D.flip(1) if kind == "unsorted product" else D)


def test_a_native_tensor_that_claims_to_be_coalesced_is_not_believed():
    native = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (3,), is_coalesced=True, check_invariants=False)
    assert_equals_dense(ss.asarray(native), torch.tensor([2.0, 0, 4]))


@given(st.lists(st.integers(0, 4), max_size=4), st.integers(0, 30), st.sampled_from(["sum", "mean", "amax", "amin"]))
def test_duplicates_are_combined(shape, entries, reduce):
    size = torch.Size(shape).numel()
    offsets = torch.randint(max(size, 1), (entries if size else 0,))
    index = torch.stack(torch.unravel_index(offsets, shape)) if shape and size else offsets.expand(len(shape), -1)
    values = torch.randn(len(offsets), dtype=torch.float64)
    expected = values.new_zeros(size).scatter_reduce(0, offsets, values, reduce, include_self=False)
    assert_equals_dense(ss.coo_tensor(index, values, shape, reduce=reduce), expected.view(shape))


def test_duplicates_are_cast_before_they_are_combined():
    index, values = [[0, 0]], torch.tensor([100, 100], dtype=torch.int8)
    assert ss.coo_tensor(index, values, dtype=torch.int32).values().tolist() == [200]
    assert ss.coo_tensor(index, values, reduce="mean").values().tolist() == [100]
    assert ss.coo_tensor(index, [0.1, 0.0], dtype=torch.float64).values().tolist() == [0.1]


BUILDERS = {
    "coo": lambda v, **options: ss.coo_tensor(([1, 0, 1, 1], [2, 1, 0, 2]), v, (2, 3), **options),
    "csr": lambda v, **options: ss.csr_tensor([0, 1, 4], [1, 2, 0, 2], v, (2, 3), **options),
    "csc": lambda v, **options: ss.csc_tensor([0, 1, 2, 4], [1, 0, 1, 1], v, (2, 3), **options),
}


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_constructors_are_differentiable(backend, format, reduce):
    values = torch.tensor([0.0, -2, 3, -1], dtype=torch.float64)
    assert_canonical(BUILDERS[format](values, reduce=reduce))
    gradcheck(lambda v: BUILDERS[format](v, reduce=reduce) * 2, values)


def test_conversions_are_differentiable(format):
    for target in FORMATS:
        gradcheck(lambda A, target=target: ss.asarray(A, format=target), sparse(3, 4, format=format))
    A = sparse(3, 4, format=format).requires_grad_()
    A.to_native().to_dense().square().sum().backward()
    assert_close(A.grad.values(), 2 * A.values())
    D = A.detach().to_dense().requires_grad_()
    ss.asarray(D, format=format).sum().backward()
    assert_close(D.grad, (D != 0).double())


def test_bytes_follow_the_index_dtype():
    wide = ss.asarray(torch.eye(10, dtype=torch.int64), index_dtype=torch.int64)
    assert (wide.nbytes, wide.tocoo().nbytes, wide.tocsc().nbytes) == (248, 240, 248)
    assert ss.asarray(wide, index_dtype=torch.int32).nbytes == 164
    assert ss.coo_tensor([[2**31]], [1.0]).nbytes == 12


def test_a_billion_squared():
    n = 10**9
    A = ss.coo_tensor([[0, 7, 7, 5, n - 1], [7, 0, n - 1, 5, 5]], [1.0, 2, 3, 4, 5], (n, n), requires_grad=True)
    square = A @ A
    assert square.indices().T.tolist() == [[0, 0], [0, n - 1], [5, 5], [7, 5], [7, 7], [n - 1, 5]]
    assert square.values().tolist() == [2, 3, 16, 15, 2, 20]
    assert ((A + A.T).nnz, A.nbytes) == (7, 60)
    square.sum().backward()
    assert A.grad.values().tolist() == [7, 13, 2, 6, 7]
    with pytest.raises(MemoryError, match="4,000,000,000,000,000,000 bytes"):
        A.to_dense()


def test_the_largest_shape():
    A = ss.coo_tensor([[2**63 - 2]], [1j], (2**63 - 1,), dtype=torch.complex128)
    assert (A + A).indices().item() == 2**63 - 2


def test_inputs_and_accessors_are_copies(format):
    ptr, idx, values = torch.tensor([0, 1, 2], dtype=torch.int32), np.array([1, 0], np.int32), torch.ones(2)
    A = ss.coo_tensor((ptr[:2], idx), values) if format == "coo" else getattr(ss, f"{format}_tensor")(ptr, idx, values)
    for array in (ptr, idx, values, A.indices(), A.tocsr().col_indices(), A.tocsc().ccol_indices(), A.to_scipy().data):
        array[:] = 10**6
    A.values().resize_(0)
    assert (A @ torch.tensor([1.0, 2.0])).tolist() == [2, 1]


def test_eliminate_zeros_drops_what_equals_the_fill(format):
    A = ss.asarray([[1, 2], [3, 4]], format=format)
    assert (A * 0).nnz == 4
    assert (A * 0).eliminate_zeros().nnz == 0
    B = A.with_values(torch.tensor([0.0, 7, 7, 1]), fill_value=7)
    assert B.eliminate_zeros().nnz == 2
    assert_equals_dense(B.eliminate_zeros(), B.to_dense())


ONE = [1.0]
BAD = [
    (lambda: ss.coo_tensor([[0], [5]], ONE, (2, 5)), IndexError, r"indices\[1\] holds the index 5.*size 5"),
    (lambda: ss.coo_tensor([[-3]], ONE), IndexError, "negative index -3"),
    (lambda: ss.coo_tensor([[2**32]], ONE, (5,), index_dtype=torch.int32), IndexError, "4294967296"),
    (lambda: ss.coo_tensor([[2**70]], ONE), ValueError, "fit its dtype"),
    (lambda: ss.coo_tensor([[2**63 - 1]], ONE), ValueError, "int64"),
    (lambda: ss.coo_tensor([[0.5]], ONE), TypeError, "integers"),
    (lambda: ss.coo_tensor([[0, 1], [0]], ONE), ValueError, r"lengths \[1, 2\]"),
    (lambda: ss.coo_tensor([[0, 1]], ONE), ValueError, r"2 indices.*\(1,\)"),
    (lambda: ss.coo_tensor([[0]], ONE, (2, 2)), ValueError, "2 dimensions"),
    (lambda: ss.coo_tensor([[0], [0]], ONE, (2**32, 2**31)), ValueError, r"4294967296, 2147483648.*int64"),
    (lambda: ss.coo_tensor([[0]], ONE, (-1,)), ValueError, "negative dimension -1"),
    (lambda: ss.coo_tensor([[0]], ONE, (2**31,), index_dtype=torch.int32), ValueError, "int32 cannot"),
    (lambda: ss.coo_tensor([[0]], ONE, reduce="max"), ValueError, "'max'"),
    (lambda: ss.coo_tensor([[0]], [1], fill_value=0.5), ValueError, "int64 cannot hold the fill_value 0.5"),
    (lambda: ss.coo_tensor(torch.tensor([[0]]), torch.ones(1, device="meta")), ValueError, "cpu.*meta"),
    (lambda: ss.csr_tensor([0, 2, 1], [0], ONE), ValueError, "from 2 to 1"),
    (lambda: ss.csr_tensor([0, 3], [0], ONE), ValueError, "entries, 1, not at 3"),
    (lambda: ss.csr_tensor([1, 1], [0], ONE), ValueError, "start at 0, not at 1"),
    (lambda: ss.csr_tensor([], [], []), ValueError, "at least 1"),
    (lambda: ss.csc_tensor([0, 1], [0], ONE, (1, 4)), ValueError, "ccol_indices has 2 elements, but needs 5"),
    (lambda: ss.csc_tensor([0, 1], [9], ONE, (4, 1)), IndexError, "row_indices holds the index 9"),
    (lambda: ss.asarray(torch.ones(2), format="csr"), ValueError, "CSR holds matrices"),
    (lambda: ss.asarray(torch.ones(2), format="dok"), ValueError, "'dok'"),
    (lambda: ss.asarray("text"), TypeError, "numbers"),
    (lambda: ss.asarray([ss.eye(2), ss.eye(2)]), TypeError, "input is a list.*torch.stack"),
    (lambda: ss.asarray([[torch.ones(2), ss.zeros(2)]]), TypeError, "holds a SparseTensor"),
    (lambda: ss.asarray(np.ma.array([1.0, 2.0], mask=[0, 1])), ValueError, "masked elements"),
    (lambda: ss.asarray(ss.eye(2), dtype=np.float32), TypeError, "torch's.*numpy.float32"),
    (lambda: ss.coo_tensor([[0]], torch.ones(1), dtype="float32"), TypeError, "torch's.*'float32'"),
    (lambda: ss.random((2, 2), dtype=np.float64), TypeError, "torch's.*numpy.float64"),
    (lambda: ss.random((2, 2), generator=np.random.default_rng(0)), TypeError, "manual_seed"),
    (lambda: ss.asarray([[1.0]]).with_values(torch.ones(2)), ValueError, r"1 entries.*\(2,\)"),
    (lambda: ss.asarray([[1.0]]).ccol_indices(), RuntimeError, r"tocsc\(\)"),
    (lambda: (ss.asarray([[1.0]]) + 1).to_scipy(), ValueError, "fill_value of 0"),
    (lambda: ss.coo_tensor([[0], [0]], ONE, (10**13, 2)).tocsr(), MemoryError, "bytes"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.host
def test_one_unsorted_row_costs_little_memory():
    A = sparse(300, 300, format="csr", density=0.9)
    ptr, idx, values = A.crow_indices(), A.col_indices(), A.values().clone()
    idx[:2], values[:2] = idx[:2].flip(0), values[:2].flip(0)
    assert torch.equal(ss.csr_tensor(ptr, idx, values, A.shape), A)
    assert bytes_allocated(lambda: ss.csr_tensor(ptr, idx, values, A.shape)) < 1.7 * A.nbytes
