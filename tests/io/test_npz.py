"""SciPy's archives: every format that it saves, and bad input."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsum as ss

DENSE = np.array([[1, 0, 0, 2, 0, 0], [0, 3, 0, 0, 0, 4], [0, 0, 0, 0, 0, 0], [5, 0, 6, 0, 0, 0]])
CSR = {"format": b"csr", "shape": [2, 3], "data": [1.0, 2.0], "indices": [2, 0], "indptr": [0, 1, 2]}
COO = {"format": b"coo", "shape": [2, 3], "data": [1.0, 2.0], "row": [0, 1], "col": [2, 0]}
BSR = {**CSR, "format": b"bsr", "data": [[[1.0]], [[2.0]]]}
DIA = {"format": b"dia", "shape": [2, 3], "data": [[9, 9, 1.0, 9], [2.0, 9, 9, 9]], "offsets": [2, -1]}


def npy(array, claimed_shape=None):
    stream, array = io.BytesIO(), np.asarray(array)
    if claimed_shape is None:
        np.save(stream, array)
        return stream.getvalue()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": claimed_shape})
    return stream.getvalue() + array.tobytes()


def archive(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as zipped:
        for name, member in members.items():
            is_file = isinstance(member, bytes) and name != "format"
            zipped.writestr(zipfile.ZipInfo(f"{name}.npy"), member if is_file else npy(member))
    return stream.getvalue()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("npz") / "a.npz"

    def write_and_load(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else archive(content))
        return ss.io.load(path, **options)

    return write_and_load


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "q", "Q", "f4", "f8", "c8"])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
def test_what_scipy_saves(tmp_path, format, dtype):
    matrix = sp.csr_matrix(DENSE.astype(dtype))
    matrix = matrix.tobsr((2, 3)) if format == "bsr" else matrix.asformat(format)
    sp.save_npz(tmp_path / "a.npz", matrix)
    A = ss.io.load(tmp_path / "a.npz")
    assert (A.format, A.nnz) == (format if format in ("csc", "coo") else "csr", matrix.tocoo().nnz)
    np.testing.assert_array_equal(A.to_scipy().toarray(), DENSE.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("members", "dense"),
    [
        *[(members, [[0, 0, 1], [2, 0, 0]]) for members in (CSR, COO, BSR, DIA)],
        ({**CSR, "format": "csr", "data": np.array([1, 2], ">f4")}, [[0, 0, 1], [2, 0, 0]]),
        ({**COO, "data": np.array([1, 2], "f2")}, [[0, 0, 1], [2, 0, 0]]),
        ({**CSR, "indptr": [0, 2, 2]}, [[2, 0, 1], [0, 0, 0]]),
        ({**CSR, "indptr": [0, 2, 2], "indices": [1, 1]}, [[0, 3, 0], [0, 0, 0]]),
        ({**CSR, "shape": [3], "indptr": [0, 2]}, [2, 0, 1]),
        ({**COO, "shape": [1, 2, 2], "coords": np.array([[0, 0, 1], [0, 1, 1]]).T}, [[[0, 1], [0, 2]]]),
    ],
)
def test_unusual_archives(load, members, dense):
    assert load(members).to_dense().tolist() == dense


def test_options(load):
    A = load(CSR, dtype=torch.int8, size=(3, 3), format="csc")
    assert (A.format, A.dtype, A.to_dense().tolist()) == ("csc", torch.int8, [[0, 0, 1], [2, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an .npz"),
        (npy([1.0]), "not an .npz"),
        (archive(CSR)[:-9], "cut short"),
        (archive(CSR).replace(np.float64(2).tobytes(), np.float64(3).tobytes()), "damaged"),
        ({"edge_index": [[0], [1]]}, "holds 'edge_index' but no 'format'"),
        ({**CSR, "format": b"lil"}, "unknown format 'lil'"),
        ({**CSR, "format": b"coo"}, "'row' is missing"),
        ({**CSR, "data": np.array([1, None])}, "pickled"),
        ({**CSR, "data": ["a", "b"]}, "must hold numbers"),
        ({**CSR, "data": npy([1.0], (10**11,))}, "promises 800,000,000,000 bytes, but 8 follow"),
        ({**CSR, "data": npy([1.0, 2.0], (1,))}, "promises 8 bytes, but 16 follow"),
        ({**CSR, "indices": [2.0, 0.5]}, "must hold integers"),
        ({**CSR, "indices": [3, 0]}, r"3 at entry 0, which is outside 0\.\.2"),
        ({**CSR, "indices": [0]}, "has 1 indices"),
        ({**CSR, "indptr": [0, 10**11, 2]}, "never fall"),
        ({**CSR, "indptr": [0, 1, 10**11]}, "must end at"),
        ({**CSR, "shape": [10**11, 3]}, "has 3 elements"),
        ({**CSR, "shape": [2, -3]}, "negative"),
        ({**CSR, "shape": [2, 3, 1]}, "cannot have the shape"),
        ({**COO, "shape": [2**40, 2**40]}, "int64"),
        ({**COO, "row": [0, -1]}, "-1 at entry 1"),
        ({**COO, "coords": np.zeros((10**9, 0), int)}, "needs 2 vector"),
        ({**BSR, "data": np.ones((2, 2, 2))}, "do not tile"),
        ({**DIA, "offsets": [0]}, "1 offsets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives_are_refused_without_allocating(load, content, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"a\.npz: .*{cause}"):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_huge_shape_costs_its_entries(load):
    assert load({**DIA, "shape": [10**9, 10**9]}).nnz == 6


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.data(), st.sampled_from([CSR, COO, BSR, DIA]))
def test_damaged_archives_load_validly_or_are_refused(load, data, members):
    def damaged(content):
        at = data.draw(st.integers(0, len(content) - 1))
        return content[:at] + data.draw(st.binary(min_size=1, max_size=1)) + content[at + 1 :]

    name = data.draw(st.sampled_from([None, *list(members)[1:]]))
    content = {**members, name: damaged(npy(members[name]))} if name else damaged(archive(members))
    try:
        outcome = load(content, format="coo")
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "a.npz: " in outcome
    else:
        assert all(0 <= i < size for index in outcome.indices().T for i, size in zip(index, outcome.shape, strict=True))
