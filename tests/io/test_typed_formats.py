"""Parquet, tables in memory, AnnData, 10x and MATLAB."""

import gzip
import random
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import torch
from oracle import sparse
from torch.testing import assert_close

import sparsum as ss
from sparsum.io import _hdf5

COUNTS = scipy.sparse.random_array((9, 5), density=0.5, rng=0, dtype=np.float32, format="csr")
DENSE = torch.from_numpy(COUNTS.toarray())
CELLS, GENES = [f"cell{k}" for k in range(9)], ["A1", "Bé", "C", "D", "E"]
RATINGS = {"item": ["Up", "Alien", "Up"], "user": [7, 8, 8], "note": ["x", None, ""], "rating": [4.0, 3.5, 1.0]}
ROWS = [None, slice(2, 8, 3), [8, 0, 0, -2], [], np.arange(9) % 2 == 0]


def parquet(folder, table=RATINGS):
    pd.DataFrame(table).to_parquet(folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


TABLES = {
    "pandas": lambda _: pd.DataFrame(RATINGS, index=[5, 2, 9]).astype({"item": "category"}),
    "pandas with an index": lambda _: pd.DataFrame(RATINGS).set_index(["user", "item"]),
    "Polars": lambda _: pl.DataFrame(RATINGS),
    "Polars categories": lambda _: pl.DataFrame(RATINGS).cast({"item": pl.Categorical}),
    "Arrow": lambda _: pa.concat_tables([pa.table(RATINGS)[:1], pa.table(RATINGS)[1:]]),
    "Parquet": parquet,
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_tables_of_names(tmp_path, make):
    R, labels = ss.io.load_labelled(make(tmp_path))
    assert labels == (["7", "8"], ["Up", "Alien"])
    assert R.to_dense().tolist() == [[4, 0], [1, 3.5]]


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (pd.DataFrame({"a": ["x", None], "b": ["y", "z"]}), ValueError, "row 1 .*'a' is missing"),
        (pd.DataFrame({"a": ["x", ""], "b": ["y", "z"]}), ValueError, "row 1 .*empty"),
        (pd.DataFrame({"a": ["x"], "b": ["y"], "weight": [np.nan]}), ValueError, "'weight' is missing"),
        (pd.DataFrame({"a": ["x"], "b": ["y"], "weight": ["heavy"]}), ValueError, "numbers"),
        (pd.DataFrame({"a": ["x", 1], "b": ["y", "z"]}), ValueError, "one type"),
        (pd.DataFrame({"a": [1.5], "b": [2.0]}), ValueError, "holds no ids"),
        (pd.DataFrame({"a": [1], "b": [2], "p": [3], "z": [4]}), ValueError, "value='z'"),
        ([("a", "b")], TypeError, "needs a path"),
    ],
)
def test_bad_tables(table, error, message):
    with pytest.raises(error, match=message):
        ss.io.load_labelled(table)


def test_a_pandas_index_comes_first():
    trips = pd.DataFrame({"home": ["Oslo", "Rome", "Oslo"], "away": ["Rome", "Bern", "Rome"], "seats": [2, 3, 4]})
    A, (cities, _) = ss.io.load_labelled(trips.groupby(["home", "away"]).sum())
    assert (cities, A.to_dense().tolist()) == (["Oslo", "Rome", "Bern"], [[0, 6, 0], [0, 0, 3], [0, 0, 0]])
    assert ss.io.load_labelled(trips.set_index(["home", "away"]).rename_axis([None, None]))[1][0] == cities
    with pytest.raises(ValueError, match=r"is the index.*ids=\('home', 'away'\), value='seats'"):
        ss.io.load_labelled(trips.set_index("home"))


def test_parquet_of_integers(tmp_path):
    A = ss.io.load(parquet(tmp_path, {"dst": [1, 0, 1], "src": [2, 2, 2], "w": np.float32([1, 2, 4])}))
    assert_close(A.to_dense(), torch.tensor([[0.0, 0, 0], [0, 0, 0], [2, 5, 0]]))
    with pytest.raises(ValueError, match="load_labelled"):
        ss.io.load(parquet(tmp_path))


@pytest.mark.parametrize("name", ["a.parquet", "a.h5ad"])
@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.bool])
@pytest.mark.parametrize("density", [0, 0.4])
def test_round_trips(tmp_path, name, format, dtype, density):
    A = (sparse(7, 9, format=format, density=density) * 9).to(dtype)
    ss.io.save(tmp_path / name, A)
    assert_close(ss.io.load(tmp_path / name).to_dense(), A.to_dense(), rtol=0, atol=0)
    if name == "a.h5ad":
        assert_close(torch.tensor(anndata.read_h5ad(tmp_path / name).X.toarray()).to(dtype), A.to_dense())


def h5ad(folder, kind=COUNTS, **options):
    data = anndata.AnnData(kind, pd.DataFrame(index=CELLS), pd.DataFrame(index=pd.Index(GENES, name="gene")))
    data.layers["doubled"], data.raw = 2 * kind, data[:, :2].copy()
    data.write_h5ad(folder / "a.h5ad", **options)
    return folder / "a.h5ad"


def tenx_file(folder, group="matrix", genes="features/name"):
    arrays = {"data": COUNTS.data, "indices": COUNTS.indices, "indptr": COUNTS.indptr, "shape": [5, 9]}
    arrays |= {"barcodes": np.char.encode(CELLS), genes: np.char.encode(GENES, "utf-8")}
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_group(group).update(arrays)
    return folder / "a.h5"


def tenx_folder(folder):
    scipy.io.mmwrite(folder / "GSM1_matrix.mtx", COUNTS.T.astype(np.float64))
    (folder / "GSM1_barcodes.tsv").write_text("\r\n".join(CELLS))
    features = "".join(f"ENSG{k}\t{name}\tGene Expression\n" for k, name in enumerate(GENES))
    (folder / "GSM1_features.tsv.gz").write_bytes(gzip.compress(features.encode()))
    return folder


CELL_FILES = {
    "CSR": h5ad,
    "packed CSC": lambda folder: h5ad(folder, COUNTS.tocsc(), compression="gzip"),
    "dense": lambda folder: h5ad(folder, COUNTS.toarray()),
    "10x": tenx_file,
    "10x version 2": lambda folder: tenx_file(folder, "GRCh38", "gene_names"),
    "10x folder": tenx_folder,
}


@pytest.mark.parametrize("make", CELL_FILES.values(), ids=CELL_FILES)
def test_cells_and_genes(tmp_path, monkeypatch, make):
    monkeypatch.setattr(_hdf5, "_READ", 7)
    monkeypatch.setattr(_hdf5, "_WIDEST_GAP", 1)
    path = make(tmp_path)
    for rows in ROWS:
        kept = np.arange(9)[slice(None) if rows is None else rows]
        X, labels = ss.io.load_labelled(path, rows=rows, dtype=torch.float32)
        assert_close(X.to_dense(), DENSE[kept])
        assert labels == ([CELLS[k] for k in kept], GENES)
    assert_close(ss.io.load_labelled(path, rows=["cell3"])[0].to_dense().float(), DENSE[[3]])


def test_layers(tmp_path):
    path = h5ad(tmp_path)
    assert_close(ss.io.load(path, value="doubled").to_dense(), 2 * DENSE)
    assert ss.io.load_labelled(path, value="raw")[1][1] == GENES[:2]
    with pytest.raises(ValueError, match="'X', 'raw', 'doubled'"):
        ss.io.load(path, value="counts")


def test_other_rows_are_not_read(tmp_path):
    with h5py.File(path := h5ad(tmp_path), "r+") as file:
        file["X/indices"][-1] = 99
    assert_close(ss.io.load(path, rows=slice(3)).to_dense(), DENSE[:3])
    with pytest.raises(ValueError, match=r"outside 0\.\.4"):
        ss.io.load(path)


@pytest.mark.parametrize("chunks", [None, (64,)])
def test_a_claimed_size_allocates_nothing(tmp_path, chunks):
    with h5py.File(path := h5ad(tmp_path), "r+") as file:
        del file["X/indptr"]
        file["X"].create_dataset("indptr", (2**40,), np.int64, chunks=chunks)
    with pytest.raises(ValueError, match="does not hold it all"):
        ss.io.load(path)


def test_a_missing_extra_names_its_command(tmp_path, monkeypatch):
    path = h5ad(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"pip install 'sparsum\[hdf5\]'"):
        ss.io.load(path)


@pytest.mark.parametrize("make", [parquet, h5ad, tenx_file])
def test_cut_files_are_refused(tmp_path, make):
    whole = (path := make(tmp_path)).read_bytes()
    for length in random.Random(0).sample(range(len(whole)), 20):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{path.name}: the file is damaged"):
            ss.io.load_labelled(path)


def test_a_damaged_heap_of_strings_is_refused(tmp_path):
    whole = (path := h5ad(tmp_path)).read_bytes()
    first_item = whole.index(b"GCOL") + 16
    path.write_bytes(whole[:first_item] + bytes(16) + whole[first_item + 16 :])
    with pytest.raises(ValueError, match=r"damaged.*heap"):
        ss.io.load_labelled(path)


def test_a_damaged_length_or_type_of_a_string_is_refused(tmp_path):
    ss.io.save(path := tmp_path / "a.h5ad", ss.asarray(DENSE))
    with h5py.File(path) as file:
        length = file["obs/_index"].id.get_offset() + 3
    whole = path.read_bytes()
    kind = whole.index(b"_index\0\0\x19") + 9
    for at, cause in [(length, "longer than the file"), (kind, "neither text nor integers")]:
        path.write_bytes(whole[:at] + b"\xfe" + whole[at + 1 :])
        with pytest.raises(ValueError, match=cause):
            ss.io.load_labelled(path)


def test_matlab(tmp_path):
    path, counts = tmp_path / "a.mat", COUNTS.astype(np.float64)
    scipy.io.savemat(path, {"Problem": {"title": "x", "A": counts, "Zeros": counts.T, "b": np.eye(2)}})
    assert_close(ss.io.load(path).to_dense(), DENSE.double())
    assert ss.io.load(path, value="Problem.b").nnz == 2
    scipy.io.savemat(path, {"K": counts, "M": counts})
    with pytest.raises(ValueError, match=r"value= as one of \['K', 'M'\]"):
        ss.io.load(path)
    # A tag of no known type, at the row indices.
    whole = path.read_bytes()
    path.write_bytes(whole[:176] + b"\xf0" + whole[177:])
    with pytest.raises(ValueError, match="damaged"):
        ss.io.load(path, value="K")
    ss.io.save(path, ss.asarray(DENSE != 0))
    assert_close(ss.io.load(path).to_dense(), DENSE != 0)
    ss.io.save(path, ss.asarray(DENSE) * 1j)
    assert_close(torch.tensor(scipy.io.loadmat(path)["A"].toarray()), DENSE.double() * 1j)
