"""`sparsum info`: what is in a file. Nothing here allocates by the shape, which may be huge."""

import math
from pathlib import Path

import numpy as np

from _sparsum_command.output import Report, dtype_name, plain, print_json, print_table, shape_text
from sparsum._cli import files
from sparsum._tensor import SparseTensor
from sparsum.mesh import Mesh

_INT64_BYTES = 8


def _mirrored(A: SparseTensor) -> np.ndarray | None:
    """For each entry of a square COO matrix the value across the diagonal, or None if one of those is not stored."""
    rows, columns = A.indices().numpy()
    order = np.argsort(columns, kind="stable")
    is_symmetric = np.array_equal(columns[order], rows) and np.array_equal(rows[order], columns)
    return A.values().numpy()[order] if is_symmetric else None


def _symmetry(A: SparseTensor) -> str | None:
    if A.ndim != 2:
        return None
    if A.shape[0] != A.shape[1]:
        return "general"
    nonzero = A.eliminate_zeros()
    if (mirrored := _mirrored(nonzero)) is not None:
        values = nonzero.values().numpy()
        if np.array_equal(values, mirrored, equal_nan=True):
            return "symmetric"
        if A.dtype.is_complex and np.array_equal(values, mirrored.conj(), equal_nan=True):
            return "hermitian"
        if A.dtype.is_signed and np.array_equal(values, -mirrored, equal_nan=True):
            return "skew-symmetric"
    elif nonzero.nnz == A.nnz or _mirrored(A) is None:
        return "general"
    return "structurally symmetric"


def _row_lengths(A: SparseTensor) -> Report | None:
    if A.ndim < 2 or not A.shape[0]:
        return None
    lengths = A.indices()[0].unique_consecutive(return_counts=True)[1].numpy()
    empty = A.shape[0] - len(lengths)
    shortest = 0 if empty else int(lengths.min())
    return {"min": shortest, "mean": A.nnz / A.shape[0], "max": int(lengths.max(initial=0)), "empty": empty}


def _bytes(A: SparseTensor, value_size: int, index_size: int) -> dict[str, int]:
    indices = {"coo": A.ndim * A.nnz}
    if A.ndim == 2:
        indices |= {"csr": A.nnz + A.shape[0] + 1, "csc": A.nnz + A.shape[1] + 1}
    sparse = {format: value_size * A.nnz + index_size * count for format, count in indices.items()}
    return {"dense": value_size * math.prod(A.shape), **sparse}


def _describe(file: Path, reading: files.Reading) -> Report:
    loaded = files.load(file, reading)
    A = files.as_tensor(loaded).tocoo()
    index_dtype = A._pattern.index_dtype
    is_mesh = isinstance(loaded, Mesh)
    return {
        "file": str(file),
        "mesh": {"vertices": A.shape[0], "edges": A.nnz // 2} if is_mesh else None,
        "shape": list(A.shape),
        "dtype": dtype_name(A.dtype),
        "index_dtype": dtype_name(index_dtype),
        "entries": A.nnz,
        "density": A.density,
        "symmetry": _symmetry(A),
        "row_lengths": _row_lengths(A),
        "bytes": _bytes(A, A.dtype.itemsize, index_dtype.itemsize),
        "bytes_int64": _bytes(A, _INT64_BYTES, _INT64_BYTES),
    }


def _print(report: Report) -> None:
    mesh, rows = report["mesh"], report["row_lengths"]
    facts = {
        "mesh": mesh and "{vertices:,} nodes, {edges:,} edges; what follows is its adjacency matrix".format(**mesh),
        "shape": shape_text(report["shape"]),
        "dtype": f"{report['dtype']}, with {report['index_dtype']} indices",
        "entries": f"{report['entries']:,}",
        "density": f"{100 * report['density']:.3g}%",
        "symmetry": report["symmetry"],
        "row lengths": rows and "{min:,} to {max:,}, mean {mean:,.2f}; {empty:,} empty".format(**rows),
    }
    print(plain(report["file"]))
    print_table([(name, fact) for name, fact in facts.items() if fact])
    print()
    sizes = [
        (format if format == "dense" else format.upper(), f"{size:,}", f"{report['bytes_int64'][format]:,}")
        for format, size in report["bytes"].items()
    ]
    print_table([("bytes", "as stored", "int64 values and indices"), *sizes], right=(1, 2))


def run(file: Path, json: bool, reading: files.Reading) -> None:
    (print_json if json else _print)(_describe(file, reading))
