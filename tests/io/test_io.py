"""Matrix Market files: every form, untidy spellings, and bad input."""

import bz2
import gzip
import io
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from places import PUBLIC_DATA

import sparsum as ss
from sparsum._text import lines as _text
from sparsum._text import progress as _progress

DATA = PUBLIC_DATA
REAL = "matrix coordinate real general\n"
INTEGER = "matrix coordinate integer general\n"
CLEAN = f"%%MatrixMarket {REAL}% note\n2 3 3\n1 1 150.0\n2 1 -0.25\n2 3 4\n"
EXPECTED = [[150, 0, 0], [-0.25, 0, 4]]


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="a.mtx", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ss.io.load(path, **options)

    return write_and_load


@pytest.fixture(params=[1, 9, _text.BLOCK], ids="block={}".format)
def any_block(request, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK", request.param)


@pytest.mark.usefixtures("any_block")
@pytest.mark.parametrize(
    ("body", "dense", "nnz"),
    [
        (REAL + "2 3 1\n1 2 .5", [[0, 0.5, 0], [0, 0, 0]], 1),
        (REAL + "1 2 3\n1 2 1\n1 1 0\n1 2 2", [[0, 3.0]], 2),
        (REAL + "1 3 3\n1 1 1e999\n1 2 -1e999\n1 3 1e-999", [[np.inf, -np.inf, 0]], 3),
        (REAL + "1 2 2\n1 1 NaN\n1 2 -Inf", [[np.nan, -np.inf]], 2),
        (REAL + "0 4 0", np.zeros((0, 4)), 0),
        (INTEGER + f"1 2 2\n1 1 {2**63 - 1}\n1 2 {-(2**63)}", [[2**63 - 1, -(2**63)]], 2),
        (INTEGER + f"1 1 1\n1 1 +{2**53 + 1}", [[2**53 + 1]], 1),
        (INTEGER + "1 2 2\n1 1 1e+05\n1.0 2.0e0 9007199254740993.0", [[10**5, 2**53 + 1]], 2),
        ("matrix coordinate pattern symmetric\n2 2 2\n2 1\n2 2", [[0, 1.0], [1, 1]], 3),
        ("matrix coordinate integer symmetric\n3 3 2\n1 2 5\n3 1 6", [[0, 5, 6], [5, 0, 0], [6, 0, 0]], 4),
        ("matrix coordinate integer skew-symmetric\n2 2 1\n2 1 3", [[0, -3], [3, 0]], 2),
        ("matrix coordinate complex hermitian\n2 2 2\n1 1 1 0\n2 1 2 3", [[1, 2 - 3j], [2 + 3j, 0]], 3),
        ("matrix coordinate complex general\n1 1 1\n1 1 1 inf", [[complex(1, np.inf)]], 1),
        ("matrix array integer general\n2 3\n1\n2\n0\n4\n5\n6", [[1, 0, 5], [2, 4, 6]], 5),
        ("matrix array real general\n0 3", np.zeros((0, 3)), 0),
        ("matrix array real symmetric\n2 2\n1\n2\n3", [[1.0, 2], [2, 3]], 4),
        ("matrix array integer skew-symmetric\n3 3\n1\n2\n3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]], 6),
        ("matrix array complex hermitian\n2 2\n1 0\n2 1\n3 0", [[1, 2 - 1j], [2 + 1j, 3]], 4),
        ("vector coordinate real general\n3 1\n2 7", [0, 7.0, 0], 1),
        ("vector coordinate integer general\n3 1\n2 7", [0, 7, 0], 1),
        ("vector array real general\n2\n0\n1.5", [0, 1.5], 1),
    ],
)
def test_forms(load, body, dense, nnz):
    A = load("%%MatrixMarket " + body)
    np.testing.assert_array_equal(A.to_dense().numpy(), np.array(dense), strict=True)
    assert (A.nnz, A.format) == (nnz, "csr" if A.ndim == 2 else "coo")


UNTIDY = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "latin-1 comment": CLEAN.replace("note", "é").encode("latin-1"),
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": CLEAN.replace(" ", ","),
    "commas and spaces": CLEAN.replace(" ", ", "),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "spreadsheet": CLEAN.replace(" ", ";").replace(".", ",").replace("\n", ";;\n;;;;\n"),
    "upper case": CLEAN.upper(),
    "blank rows": CLEAN.replace("\n", "\n\n \t\n"),
    "title": "Stiffness, run 3\n\n" + CLEAN,
    "comments in the body": CLEAN.replace("-0.25\n", "-0.25 % small\n# next\n"),
    "fortran": CLEAN.replace("150.0", "1.5D+02"),
    "plus": CLEAN.replace("150.0", "+150."),
    "final space": CLEAN[:-1] + " ",
}


@pytest.mark.usefixtures("any_block")
@pytest.mark.parametrize("content", UNTIDY.values(), ids=UNTIDY)
def test_untidy_files_equal_the_clean_one(load, content):
    assert load(content).to_dense().tolist() == EXPECTED


def test_one_decimal_comma_settles_the_others(load):
    assert load(f"%%MatrixMarket {REAL}1 2 2\n1 1 1,250\n1 2 0,5").values().tolist() == [1.25, 0.5]


@pytest.mark.parametrize(("name", "pack"), [("a.MM", bytes), ("a.mtx.gz", gzip.compress), ("a.mtx.BZ2", bz2.compress)])
def test_names_and_compression(load, name, pack):
    assert load(pack(CLEAN.encode()), name).to_dense().tolist() == EXPECTED


@pytest.mark.usefixtures("any_block")
@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        (REAL, 1, "ends before"),
        (REAL + "2 2", 2, "rows, columns, entries"),
        (REAL + "2 -2 0", 2, "-2 is negative"),
        (REAL + f"{2**32} {2**32} 0", 2, "int64"),
        (REAL + "2 2 2\n1 1 1", 3, "ends after 1 of the 2 entries"),
        (REAL + "2 2 1\n1 1 1\n\n2 2 1", 5, "extra data"),
        (REAL + "2 2 2\n1 1 1\n% c\n3 1 1", 5, r"row 3 is outside 1\.\.2"),
        (REAL + "2 2 1\n1 0 1", 3, "column 0 is outside"),
        (REAL + f"2 2 1\n{2**32 + 1} 1 1", 3, "row 4294967297 is outside"),
        (REAL + "2 2 1\n1.5 1 1", 3, "'1.5' is not an integer"),
        (REAL + "2 2 2\n1 1 1\n2 2", 4, "expected 3 numbers, found 2"),
        (REAL + "2 2 1\n1 1 1 1", 3, "expected 3 numbers, found 4"),
        *[(REAL + f"2 2 1\n1 1 {bad}", 3, "not a number") for bad in ("1.5e", "1e+", "-", ".", "1.2.3", "1_0", "0x1")],
        (REAL + "2 2 1\n1 1 1,250", 3, "decimals or thousands"),
        (REAL + "2 2 1\n1 1 \0 1", 3, "binary"),
        (INTEGER + "2 2 1\n1 1 2.5", 3, "not an integer"),
        (INTEGER + f"2 2 1\n1 1 {2**63}", 3, "does not fit in int64"),
        (INTEGER + "2 2 1\n1 1 1e999999999", 3, "does not fit in int64"),
        (INTEGER + f"2 2 1\n1 1 1e{10**20}", 3, "exponent"),
        ("tensor coordinate real general\n1 1 0", 1, "no banner"),
        ("matrix coordinate real\n1 1 0", 1, "must name"),
        ("matrix coordinate rael general\n1 1 0", 1, "'rael'"),
        ("matrix array pattern general\n1 1", 1, "no values"),
        ("vector array real symmetric\n1\n1", 1, "vector cannot"),
        ("matrix coordinate real symmetric\n2 3 0", 2, "square"),
        ("matrix coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1", 4, r"both \(2, 1\) and \(1, 2\)"),
        ("matrix coordinate real skew-symmetric\n2 2 1\n2 2 1", 3, "zero diagonal"),
        (f"matrix coordinate integer skew-symmetric\n2 2 1\n2 1 {-(2**63)}", 3, "mirror image"),
    ],
)
def test_errors_give_file_line_and_cause(load, body, line, cause):
    with pytest.raises(ValueError, match=rf"a\.mtx, line {line}: .*{cause}"):
        load("%%MatrixMarket " + body)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.mtx", b"", "no banner"),
        ("a.mtx", gzip.compress(CLEAN.encode()), "binary"),
        ("a.mtx", CLEAN.encode("utf-16"), "UTF-16"),
        ("a.mtx.gz", CLEAN.encode(), "cannot unpack"),
        ("a.mtx.gz", gzip.compress(CLEAN.encode())[:-6], "cannot unpack"),
        ("a.mtx.bz2", CLEAN.encode(), "cannot unpack"),
        ("a.xlsx", CLEAN.encode(), "expected .mtx or .mm"),
    ],
    ids=range(7),
)
def test_wrong_kind_of_file(load, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load(content, name)


@pytest.mark.parametrize(
    ("limit", "value", "content", "line"),
    [
        ("MAX_LINE", 50, CLEAN.replace("note", "x" * 49), 2),
        ("MAX_LINE", 50, CLEAN.replace("-0.25", " " * 50 + "1"), 5),
        ("MAX_UNPACKED", len(CLEAN) - 1, CLEAN, 6),
        ("MAX_HEADER_LINES", 2, CLEAN, 3),
    ],
)
def test_limits(load, monkeypatch, limit, value, content, line):
    monkeypatch.setattr(_text, limit, value)
    with pytest.raises(ValueError, match=f"line {line}: .*limit of {value} "):
        load(content)


@pytest.mark.parametrize(
    "header", [REAL + f"{10**9} {10**9} {10**11}", f"matrix array real symmetric\n{10**9} {10**9}"]
)
def test_a_header_allocates_nothing(load, header):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="ends after 0 of"):
            load("%%MatrixMarket " + header)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_an_array_header_allocates_nothing_once_values_follow(load):
    with pytest.raises(ValueError, match="ends after 2 of"):
        load(f"%%MatrixMarket matrix array real symmetric\n{3 * 10**9} {3 * 10**9}\n1\n2")


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_the_peak_is_within_four_times_the_result(load, monkeypatch, symmetry, format):
    monkeypatch.setattr(_text, "BLOCK", 1 << 14)
    rows = "".join(f"{i} {j} 1\n" for j in range(300, 0, -1) for i in range(j, 301))
    content = f"%%MatrixMarket matrix coordinate real {symmetry}\n300 300 {150 * 301}\n{rows}".encode()
    load(CLEAN)  # for the imports
    tracemalloc.start()
    try:
        A = load(content, dtype=torch.float32, format=format)
        assert tracemalloc.get_traced_memory()[1] < 4 * A.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bool])
@pytest.mark.parametrize("name", ["a.txt", "a.tns", "a.npz"])
def test_other_formats_peak_within_four_times_the_result(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(_text, "BLOCK", 1 << 14)
    monkeypatch.setattr("sparsum.io._npz._READ_BYTES", 1 << 14)
    shape, path = (50, 50, 60) if name == "a.tns" else (500, 300), tmp_path / name
    coords = np.array(np.unravel_index(np.random.default_rng(0).permutation(150_000), shape))
    if name == "a.npz":  # with int64 indices, which SciPy keeps
        np.savez(path, format="coo", shape=shape, row=coords[0], col=coords[1], data=np.full(150_000, 0.5))
    else:
        np.savetxt(path, coords.T + 1, "%d " * len(shape) + "0.5")
    ss.io.load(path)  # for the imports
    tracemalloc.start()
    try:
        A = ss.io.load(path, dtype=dtype)
        assert tracemalloc.get_traced_memory()[1] < 4 * A.nbytes
    finally:
        tracemalloc.stop()
    assert A.nnz == 150_000


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(7,), (900, 2), (3, 4, 5)])
def test_shuffled_duplicates_are_summed(tmp_path, shape, dtype):
    rng = np.random.default_rng(0)
    coords, values = rng.integers(0, shape, (300, len(shape))), rng.integers(0, 3, 300)
    np.savetxt(tmp_path / "a.tns", np.column_stack([coords + 1, values]), "%d")
    A = ss.io.load(tmp_path / "a.tns", dtype=dtype, size=shape, format="coo")
    expected = ss.coo_tensor(coords.T, values, shape, dtype=dtype)
    assert (A.dtype, A.nbytes) == (dtype, expected.nbytes)
    assert A.indices().equal(expected.indices())
    assert A.values().equal(expected.values())


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (True, 60, False), (False, 0, False)])
def test_only_a_long_load_on_a_terminal_shows_progress(load, monkeypatch, terminal, delay, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "DELAY", delay)
    load(gzip.compress(CLEAN.encode()), "{n}\u202e.mtx.gz")
    assert r"{n}\u202e.mtx.gz" in screen.getvalue() if shown else not screen.getvalue()


def test_a_huge_empty_shape_loads_as_coo(load):
    A = load(f"%%MatrixMarket {REAL}{3 * 10**9} {10**9} 1\n{3 * 10**9} 5 2")
    assert (A.format, A.indices().tolist()) == ("coo", [[3 * 10**9 - 1], [4]])


def test_an_error_deep_in_a_block_has_its_line(load):
    with pytest.raises(ValueError, match="line 30003: 'x'"):
        load(f"%%MatrixMarket {REAL}1 1 30001\n" + "1 1 0.125\n" * 30000 + "1 1 x")


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_options(load, format):
    A = load(CLEAN, dtype=torch.float32, size=(3, 3), format=format)
    assert (A.format, A.dtype, A.to_dense().tolist()) == (format, torch.float32, [*EXPECTED, [0, 0, 0]])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (CLEAN, {"size": (2, 2)}, r"at least \(2, 3\)"),
        (CLEAN, {"size": (9,)}, "cannot hold"),
        (CLEAN, {"format": "mtx"}, "'coo', 'csr' or 'csc'"),
        (CLEAN, {"dtype": torch.int64}, "-0.25"),
        (f"%%MatrixMarket {INTEGER}1 1 1\n1 1 128", {"dtype": torch.int8}, "128"),
        (f"%%MatrixMarket {INTEGER}1 1 2\n1 1 99\n1 1 99", {"dtype": torch.int8}, "198, a sum of duplicates"),
        (f"%%MatrixMarket {INTEGER}1 1 2\n1 1 {2**62}\n1 1 {2**62}", {}, "a sum of duplicates"),
        ("%%MatrixMarket vector array real general\n1\n1", {"format": "csr"}, "holds matrices"),
        ("%%MatrixMarket matrix array complex general\n1 1\n1 1", {"dtype": torch.float64}, "complex"),
    ],
)
def test_bad_options(load, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        load(content, **options)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize("path", sorted([*DATA.glob("mtx_forms/*"), *DATA.glob("matrices/*")]), ids=lambda p: p.name)
def test_real_files_agree_with_scipy(path):
    A = ss.io.load(path)
    if A.ndim == 1:  # which SciPy cannot read
        assert A.to_dense().tolist() == [101, 202, 0, 404]
        return
    expected = scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False))
    assert A.shape == expected.shape
    np.testing.assert_array_equal(A.crow_indices(), expected.indptr)
    np.testing.assert_array_equal(A.col_indices(), expected.indices)
    np.testing.assert_array_equal(A.values().numpy(), expected.data, strict=True)
