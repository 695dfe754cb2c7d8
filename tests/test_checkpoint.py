"""Saving, loading and copying."""

import copy
import io
import pickle
import pickletools
import zipfile

import pytest
import torch
from oracle import DTYPES, HUGE, assert_equals_dense, dense, finish, huge, sparse, start_python
from places import FIXTURES
from torch import nn
from torch.testing import assert_close

import sparsum as ss
from sparsum._checkpoint import VERSION, rebuild

# Written once by torch.save(fixture(), FIXTURE). A new format version adds a file, and leaves this one as it is.
FIXTURE = FIXTURES / "checkpoint_v1.pt"


def saved(obj, **options):
    file = io.BytesIO()
    torch.save(obj, file, **options)
    file.seek(0)
    return file


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "torch.load": lambda obj: torch.load(saved(obj), weights_only=True),
}


@pytest.fixture(params=COPIES)
def copied(request):
    return COPIES[request.param]


def assert_same(found, expected):
    for describe in (type, repr, lambda A: isinstance(A, nn.Parameter), lambda A: repr(A.fill_value)):
        assert describe(found) == describe(expected)
    assert torch.equal(found.indices(), expected.indices())
    assert_close(found.values(), expected.values(), rtol=0, atol=0)


def test_round_trips(format, copied):
    tensors = [sparse(4, 5, format=format, dtype=dtype, fill=1) for dtype in DTYPES]
    tensors += [sparse(4, 5, format=format, fill=fill) for fill in (-0.0, float("nan"), float("-inf"))]
    tensors += [sparse(*shape, format=format) for shape in [(), (4,), (0, 3), (3, 0), (2, 3, 4)]]
    tensors += [sparse(density=1), sparse(3, 3, format=format, density=0), huge(format=format), huge(10**9, 10**9)]
    tensors += [ss.asarray(tensors[0], index_dtype=torch.int64), nn.Parameter(sparse(4, 5, format=format).T, False)]
    for tensor in tensors:
        assert_same(copied(tensor), tensor)


def test_a_copy_is_independent_and_keeps_attributes(format, copied):
    P = nn.Parameter(sparse(4, 5, format=format))
    P.tags, expected = ["no decay"], P.to_dense()
    P.sum().backward()
    Q = copied(P)
    assert_same(Q, P)
    assert (Q.tags, Q.tags is P.tags, Q.grad, Q.is_leaf) == (P.tags, False, None, True)
    Q.data.mul_(2).add_(1)
    assert_equals_dense(P, expected)
    assert isinstance(copied(nn.Buffer(P.detach())), nn.Buffer)


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_aliases_and_patterns_stay_shared(format, copied):
    A, B = sparse(4, 5, format=format), sparse(4, 5)
    new, flipped, double = copied([A, A.T, A * 2])
    assert double._pattern.is_same(new._pattern)
    new += B + 1
    assert_equals_dense(flipped, (A + B + 1).to_dense().T)


def test_a_shallow_copy_is_an_alias(format):
    A = sparse(4, 5, format=format)
    expected = A.to_dense() + 1
    copy.copy(A).add_(1)
    assert_equals_dense(A, expected)


def test_a_copy_of_a_view_can_be_written(copied):
    A = sparse(4, 5)
    assert_equals_dense(copied(A.T).mul_(2), 2 * A.to_dense().T)


def test_history_is_treated_as_for_dense_tensors():
    A = sparse(3, 4).requires_grad_()
    (A * A).sum().backward()
    assert_same(copy.deepcopy(A).grad, A.grad)
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(A * 2)
    loaded = torch.load(saved(A * 2))
    assert (loaded.is_leaf, loaded.requires_grad) == (True, True)


def test_only_the_arrays_are_saved(format):
    A = sparse(60, 70, format=format) + sparse(60, 70, format=format)
    A = A.with_values(dense(A.nnz + 1000)[500:-500])
    A.T @ dense(60, 2), A.sum(0)
    with zipfile.ZipFile(saved([A, A.detach()])) as archive:
        assert sum(item.file_size for item in archive.infolist() if "/data/" in item.filename) == A.nbytes
        names = {name for op, name, _ in pickletools.genops(archive.read("archive/data.pkl")) if op.name == "GLOBAL"}
    assert {name for name in names if "sparsum" in name} == {"sparsum._checkpoint rebuild"}


def test_map_location_and_mmap(format, tmp_path):
    P = nn.Parameter(sparse(4, 5, format=format))
    torch.save(P, path := tmp_path / "P.pt")
    for options in ({"map_location": "cpu"}, {"map_location": lambda storage, _: storage}, {"mmap": True}):
        assert_same(torch.load(path, **options), P)
    meta = torch.load(path, map_location="meta")
    assert (meta.device.type, meta.shape, meta.nnz, meta.format) == ("meta", P.shape, P.nnz, format)


def fixture():
    D = torch.tensor([[0, 1.5, 0], [-2, 0, 3]])
    A = ss.asarray(D)
    return {
        "csr": A,
        "its transpose": A.T,
        "csc with a fill": A.tocsc().double() + 0.25,
        "coo with NaN": A.tocoo().with_values(A.values().half(), fill_value=float("nan")),
        "complex fill": A.with_values(A.values() * 1j, fill_value=2 - 1j),
        "huge bool": ss.coo_tensor([[0, 1], [5, 2**40], [2, 0]], [False, True], (2, 2**41, 3), fill_value=True),
        "parameter": nn.Parameter(A * 2),
    }


def test_files_of_version_1_still_load():
    loaded, expected = torch.load(FIXTURE, weights_only=True), fixture()
    assert loaded.keys() == expected.keys()
    for name in expected:
        assert_same(loaded[name], expected[name])
    loaded["csr"].add_(1)
    assert loaded["its transpose"].fill_value == 1


def test_importing_sparsum_is_all_that_loading_needs():
    assert "format='csr'" in finish(start_python(f"print(torch.load({str(FIXTURE)!r}, weights_only=True)['csr'])"))


class Record:
    def __init__(self, *fields, version=VERSION):
        self.fields = version, *fields

    def __reduce__(self):
        return rebuild, self.fields


def matrix(ptr=(0, 1, 3), idx=(1, 0, 2), values=(1, 2, 3), shape=(2, 3), format="csr", fill=0, transposed=False):
    pattern = Record("pattern", format, shape, *(torch.tensor(array) for array in (ptr, idx) if array))
    return Record("tensor", Record("contents", pattern, torch.tensor(values), fill), transposed, False, False, {})


DAMAGED = [
    (matrix(idx=(1, 0, 3)), IndexError, "out of range"),
    (matrix(idx=(1, -1, 2)), IndexError, "negative"),
    (matrix(idx=(1, 2, 0)), ValueError, "unsorted"),
    (matrix(idx=(1, 2, 2)), ValueError, "repeated"),
    (matrix(idx=(1.0, 0.0, 2.0)), TypeError, "integers"),
    (matrix(ptr=(0, 4, 3)), ValueError, "never fall"),
    (matrix(ptr=(0, 1, HUGE)), ValueError, "must end"),
    (matrix(shape=(3, 3)), ValueError, "needs 4"),
    (matrix(shape=(2, 3, 1)), ValueError, "matrices"),
    (matrix(values=(1, 2)), ValueError, "3 entries"),
    (matrix(fill=0.5), ValueError, "cannot hold"),
    (matrix(format="bsr"), ValueError, "format"),
    (matrix(format="coo"), ValueError, "not those of COO"),
    (matrix((), ((0, 1, 2), (0, 0, 0)), format="coo"), IndexError, "out of range"),
    (matrix((), ((1, 0, 0), (0, 0, 1)), format="coo"), ValueError, "unsorted"),
    (matrix((), ((0, 0, 1), (0, 1, 0)), format="coo", transposed=True), ValueError, "transposed"),
    (Record("contents", None, torch.ones(1), 0), ValueError, "no pattern"),
    (Record("pyg", *matrix((), ((0, 0, 1), (0, 1, 0)), format="coo").fields[2:]), ValueError, "not in CSR"),
    (Record("block"), ValueError, "unknown kind"),
    (Record("block", version=VERSION + 1), RuntimeError, "upgrade sparsum"),
]


@pytest.mark.parametrize(("record", "error", "message"), DAMAGED)
def test_damaged_and_newer_files_are_refused(record, error, message):
    assert torch.load(saved(matrix())).tolist() == [[0, 1, 0], [2, 0, 3]]
    with pytest.raises(error, match=message):
        torch.load(saved(record))


def test_the_legacy_file_format_is_refused():
    with pytest.raises(RuntimeError, match="zip format"):
        saved(sparse(3, 3), _use_new_zipfile_serialization=False)
