"""Saving: exact round trips through every format, what other programs read, and refusals."""

import itertools
import math

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsum as ss
from sparsum.io import _entries, _write_matrix_market

REALS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
COMPLEX = [torch.complex128, torch.complex64]
# The ranks and dtypes that each name holds.
NAMES = {
    **dict.fromkeys(["a.mtx", "a.MM.gz", "a.mtx.bz2"], ((1, 2), REALS + INTEGERS + COMPLEX)),
    "a.npz": ((1, 2, 3), REALS + INTEGERS + COMPLEX),
    "a.tns": ((1, 2, 3), REALS + INTEGERS),
    **dict.fromkeys(["a.txt", "a.csv", "a.tsv.gz"], ((2,), REALS + INTEGERS)),
}
SYMMETRIC = [[1.0, 2, 0], [2, 0, -3], [0, -3, 4]]


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_entries, "CHUNK", 4)
        patch.setattr(_write_matrix_market, "CHUNK", 4)
        yield


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found, expected = found.tocoo(), expected.tocoo()
    assert found.indices().tolist() == expected.indices().tolist()
    assert repr(found.values().tolist()) == repr(expected.values().tolist())  # which tells -0.0 from 0.0


def numbers(dtype):
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return st.integers(limits.min, limits.max) | st.sampled_from([limits.min, 0, limits.max])
    if dtype == torch.bool:
        return st.booleans()
    reals = st.floats() | st.floats(-9, 9) | st.sampled_from([0.0, -0.0, 1.0, math.nan, -math.inf])
    return st.builds(complex, reals, reals) if dtype.is_complex else reals


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_round_trips_are_exact(tmp_path_factory, name, data):
    ranks, dtypes = NAMES[name]
    rank, dtype = data.draw(st.sampled_from(ranks)), data.draw(st.sampled_from([*dtypes, torch.bool]))
    shape = data.draw(st.permutations([data.draw(st.sampled_from([0, 1, 6, 2**31, 10**15])), 3, 5][:rank]))
    position = st.tuples(*(st.integers(0, max(size - 1, 0)) for size in shape))
    entries = data.draw(st.dictionaries(position, numbers(dtype), max_size=9 if all(shape) else 0))
    indices = torch.tensor(list(entries), dtype=torch.int64).reshape(-1, rank).T
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    A = ss.coo_tensor(indices, torch.tensor(list(entries.values()), dtype=wide).to(dtype), shape)
    if rank == 2 and max(shape) < 9:
        A = ss.asarray(A, format=data.draw(st.sampled_from(["coo", "csr", "csc"])))
    path = tmp_path_factory.getbasetemp() / name
    ss.io.save(path, A)
    loaded = ss.io.load(path)
    if name == "a.npz":
        assert loaded.format == A.format
        assert_same(loaded, A)
        if A.ndim == 2 or np.lib.NumpyVersion(scipy.__version__) >= "1.17.0":  # 1.15 opens only matrices
            assert (scipy.sparse.load_npz(path).shape, scipy.sparse.load_npz(path).nnz) == (A.shape, A.nnz)
    elif entries or "m" in name.lower():  # an empty table has no number to show its kind
        assert_same(loaded, A.to(wide))
    assert_same(ss.io.load(path, dtype=dtype), A)


FORMS = [
    (layout, field, symmetry)
    for layout, field, symmetry in itertools.product(
        ["coordinate", "array"],
        ["real", "integer", "complex", "pattern"],
        ["general", "symmetric", "skew-symmetric", "hermitian"],
    )
    if (symmetry != "hermitian" or field == "complex")
    and (field != "pattern" or (layout == "coordinate" and symmetry != "skew-symmetric"))
]


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
@pytest.mark.parametrize(("layout", "field", "symmetry"), FORMS)
def test_every_matrix_market_form(tmp_path, layout, field, symmetry, format):
    dense = np.arange(25).reshape(5, 5) ** 2 % 7 * (np.arange(25).reshape(5, 5) % 3 == 0)
    dense = dense * {"real": 0.1, "complex": 1 + 0.5j}.get(field, 1)
    mirrored = {"symmetric": dense + dense.T, "skew-symmetric": dense - dense.T, "hermitian": dense + dense.T.conj()}
    dense = mirrored.get(symmetry, dense[:, :4])
    dense = dense != 0 if field == "pattern" else dense
    path = tmp_path / "a.mtx"
    ss.io.save(path, ss.asarray(dense, format=format), layout=layout, field=field, symmetry=symmetry)
    assert scipy.io.mminfo(path)[3:] == (layout, field, symmetry)
    np.testing.assert_array_equal(scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray(), dense)
    np.testing.assert_array_equal(ss.io.load(path).to_dense(), dense)


@pytest.mark.parametrize(
    ("name", "dense", "options", "text"),
    [
        ("a.mtx", [1, 0, 1], {}, "vector coordinate integer general\n3 2\n1 1\n3 1\n"),
        ("a.mtx", [1, 0, 1], {"field": "pattern"}, "vector coordinate pattern general\n3 2\n1\n3\n"),
        ("a.mtx", [1, 0, 2], {"layout": "array", "field": "real"}, "vector array real general\n3\n1\n0\n2\n"),
        ("a.mtx", [[0, 2 + 0j]], {"field": "integer"}, "matrix coordinate integer general\n1 2 1\n1 2 2\n"),
        ("a.mtx", [[0, 2]], {"field": "complex"}, "matrix coordinate complex general\n1 2 1\n1 2 2 0\n"),
        ("a.tns", [[[0, 2.0]]], {}, "# entries: 1 before the end mark\n# shape: 1 1 2\n1 1 2 2.0\n# end\n"),
        ("a.txt", [[0, 2, 0]], {}, "# entries: 1 before the end mark\n# shape: 1 3\n0 1 2\n# end\n"),
        ("a.csv", [[0, 0.5, 0]], {}, "# entries: 1 before the end mark\n# shape: 1 3\n0,1,0.5\n# end\n"),
        ("a.tsv", [[False, True]], {}, "# entries: 1 before the end mark\n# shape: 1 2\n0\t1\t1\n# end\n"),
    ],
)
def test_the_text(tmp_path, name, dense, options, text):
    ss.io.save(tmp_path / name, ss.asarray(dense), **options)
    assert (tmp_path / name).read_text().removeprefix("%%MatrixMarket ") == text


@pytest.mark.parametrize("name", ["a.mtx", "a.npz"])
def test_a_parameter_and_a_conjugate_view_are_saved(tmp_path, name):
    A = ss.asarray(np.array([[1 + 2j, 0]])).requires_grad_()
    ss.io.save(tmp_path / name, A.conj())
    assert ss.io.load(tmp_path / name).values().tolist() == [1 - 2j]


STORED_ZERO = ss.coo_tensor([[0], [1]], [0.0], (2, 2))


@pytest.mark.parametrize(
    ("name", "A", "options", "cause"),
    [
        ("a.xlsx", SYMMETRIC, {}, "expected .mtx"),
        ("a.npz.gz", SYMMETRIC, {}, "compressed already"),
        ("a.npz", STORED_ZERO + 1, {}, "fill_value of 0"),
        ("a.npz", 1.0, {}, "scalar"),
        ("a.csv", SYMMETRIC, {"symmetry": "symmetric"}, "only to Matrix Market"),
        ("a.csv", [1.0], {}, "holds a matrix"),
        ("a.tns", [1j], {}, "complex"),
        ("a.mtx", [[[1]]], {}, "matrices and vectors"),
        ("a.mtx", SYMMETRIC, {"layout": "dense"}, "'coordinate', 'array'"),
        ("a.mtx", SYMMETRIC, {"field": "pattern"}, "value 2.0"),
        ("a.mtx.gz", [1, 1, 1, 1, 1, 0.5], {"field": "integer"}, "value 0.5"),
        ("a.mtx", [math.nan], {"field": "integer"}, "value nan"),
        ("a.mtx", [2.0**63], {"field": "integer"}, "cannot hold"),
        ("a.mtx", [2**53 + 1], {"field": "real"}, "cannot hold"),
        ("a.mtx", [1j], {"field": "real"}, "cannot hold"),
        ("a.mtx", [1], {"field": "pattern", "layout": "array"}, "no values"),
        ("a.mtx", STORED_ZERO, {"layout": "array"}, "eliminate_zeros"),
        ("a.mtx", ss.coo_tensor([[0], [0]], [1], (10**9, 10**9)), {"layout": "array"}, "limit"),
        ("a.mtx", [1], {"symmetry": "symmetric"}, "vector cannot"),
        ("a.mtx", [[1, 1]], {"symmetry": "symmetric"}, "square"),
        ("a.mtx", STORED_ZERO, {"symmetry": "symmetric"}, r"A\[1, 0\] is not stored"),
        ("a.mtx", [[0, 1], [2, 0]], {"symmetry": "symmetric"}, r"A\[0, 1\] is 1 and A\[1, 0\] is 2"),
        ("a.mtx", [[math.nan]], {"symmetry": "skew-symmetric"}, "not skew"),
        ("a.mtx", [[0, -(2**63)], [-(2**63), 0]], {"symmetry": "skew-symmetric"}, "not skew"),
        ("a.mtx", [[1j]], {"symmetry": "hermitian"}, "not hermitian"),
        ("a.mtx", SYMMETRIC, {"symmetry": "hermitian"}, "must be complex"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_old_file(tmp_path, name, A, options, cause):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        ss.io.save(path, ss.asarray(A), **options)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_only_sparse_tensors_are_saved(tmp_path):
    with pytest.raises(TypeError, match="asarray"):
        ss.io.save(tmp_path / "a.mtx", torch.eye(2))
