"""AnnData's .h5ad: cells by genes."""

from functools import partial
from typing import Any, BinaryIO

import numpy as np

from sparsum.io import _hdf5
from sparsum.io._entries import HALF_DTYPES
from sparsum.io._format import Contents, Format, Pieces, Request, Saved


def _read(request: Request) -> Contents:
    def read() -> Contents:
        with _hdf5.opened(request) as file:
            return read_anndata(request, file)

    return request.readers.step(read)


def read_anndata(request: Request, file: Any) -> Contents:
    matrices = {"X": "X", "raw": "raw/X"} | {name: f"layers/{name}" for name in file.get("layers", ())}
    matrices = {name: path for name, path in matrices.items() if path in file}
    name = "X" if request.value is None else request.value
    if not isinstance(name, str) or name not in matrices:
        raise ValueError(f"there is no matrix {name!r}: pass value= as one of {list(matrices)}")
    matrix, genes = _hdf5.member(file, matrices[name]), "raw/var" if matrices[name] == "raw/X" else "var"
    labels = (_index(request, file, "obs"), _index(request, file, genes)) if request.named else ()
    if isinstance(matrix, _hdf5.h5py().Dataset):
        array = _hdf5.dataset(file, matrices[name], "biufc", 2)
        return _hdf5.read_matrix(request, array.shape, labels, partial(_hdf5.dense, request, array))
    # AnnData before 0.7 used the second spelling.
    format = str(_hdf5.attribute(matrix, "encoding-type", "h5sparse_format")).removesuffix("_matrix")
    if format not in ("csr", "csc"):
        raise ValueError(f"{name!r} is kept as {format!r}, and not as a CSR, CSC or dense matrix")
    if (sizes := _hdf5.attribute(matrix, "shape", "h5sparse_shape")) is None:
        raise OSError(f"{name!r} has no shape")
    shape = tuple(np.ravel(sizes).tolist())
    parts = partial(_hdf5.compressed, request, matrix, shape, format == "csr")
    contents = _hdf5.read_matrix(request, shape, labels, parts)
    contents.format, contents.dtype = format, HALF_DTYPES.get(str(_hdf5.attribute(matrix, "torch_dtype")))
    return contents


def _index(request: Request, file: Any, path: str) -> list[str]:
    frame, Group = _hdf5.member(file, path), _hdf5.h5py().Group
    if not isinstance(frame, Group):
        raise ValueError(f"{path!r} is kept as before AnnData 0.7: open the file with anndata, and write it again")
    name = str(_hdf5.attribute(frame, "_index") or "_index")
    if not isinstance(index := _hdf5.member(frame, name), Group):
        return _hdf5.names(request, frame, name)
    if "categories" not in index:
        return _hdf5.names(request, index, "values")
    categories, codes = _hdf5.names(request, index, "categories"), _hdf5.dataset(index, "codes", "iu")[()]
    if ((codes < 0) | (codes >= len(categories))).any():
        raise ValueError(f"a name in {path!r} is missing")
    return [categories[code] for code in codes.tolist()]


def _write(stream: BinaryIO, saved: Saved) -> None:
    """The cells and the genes are named by their numbers, as anndata names them by default."""
    library = _hdf5.h5py()
    if len(saved.shape) != 2:
        raise ValueError(f"an .h5ad file holds a matrix, but the shape is {saved.shape}: save as .npz")
    if max(saved.shape) >= 2**31:
        raise ValueError(f"an .h5ad file names every row and column, too many for {saved.shape}: save as .npz")
    arrays, format = dict(saved.arrays()), saved.format
    if format == "coo":
        ptr = np.asarray(arrays["row"]).searchsorted(np.arange(saved.shape[0] + 1))
        arrays, format = {"indptr": ptr, "indices": arrays["col"], "data": arrays["data"]}, "csr"

    def encoded(item: Any, kind: str, version: str, **facts: Any) -> Any:
        item.attrs.update({"encoding-type": kind, "encoding-version": version, **facts})
        return item

    with library.File(stream, "w") as file:
        encoded(file, "anndata", "0.1.0")
        matrix = encoded(file.create_group("X"), f"{format}_matrix", "0.1.0", shape=saved.shape)
        if str(saved.dtype) in HALF_DTYPES:
            matrix.attrs["torch_dtype"] = str(saved.dtype)
        for name, array in arrays.items():
            dtype, length, pieces = array[:3] if isinstance(array, Pieces) else (array.dtype, len(array), [array])
            vector, start = matrix.create_dataset(name, (length,), dtype), 0
            for piece in pieces:
                vector[start : start + len(piece)] = piece
                start += len(piece)
        for name, size in zip(("obs", "var"), saved.shape, strict=True):
            frame = encoded(file.create_group(name), "dataframe", "0.2.0", _index="_index", **{"column-order": []})
            numbers = np.array([*map(str, range(size))], object)
            encoded(frame.create_dataset("_index", data=numbers, dtype=library.string_dtype()), "string-array", "0.2.0")


H5AD = Format("an .h5ad file", _read, _write, ("value",), has_labels=True, reads_rows=True, writes_arrays=True)
