"""`sparsum bench`: a file's products, timed like for like."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch

from _sparsum_command.output import Report, plain, print_json, print_table, shape_text
from sparsum import __version__
from sparsum._cli import files, peers
from sparsum._cli.comparison import MAX_DENSE_BYTES, compare
from sparsum._ops.create.construct import coo_tensor
from sparsum._tensor import SparseTensor

_COLUMNS = 64  # of X: a common width for node features
# This keeps a sparse product to about a second.
_MAX_SPARSE_WORK = 3 * 10**7


def _as_matrix(A: SparseTensor, notes: list[str]) -> SparseTensor:
    if A.ndim == 2:
        return A
    keys = A._pattern.keys(range(A.ndim > 1, A.ndim))
    if A.ndim < 2:
        notes.append("A holds the vector as one row.")
        return coo_tensor((torch.zeros_like(keys), keys), A.values(), (1, A.numel()))
    notes.append("A is the tensor unfolded along its first dimension, without the empty columns.")
    kept, columns = keys.unique(return_inverse=True)
    return coo_tensor((A.indices()[0], columns), A.values(), (A.shape[0], len(kept)))


def _comparable(A: SparseTensor, notes: list[str]) -> SparseTensor:
    """Return A in single precision, with values whose products every side can hold."""
    values = A.values().to(torch.complex128 if A.dtype.is_complex else torch.float64)
    if not values.isfinite().all():
        notes.append("NaN and infinite values are replaced by 1, so that results can be compared.")
        values = torch.where(values.isfinite(), values, 1)
    if (largest := float(values.abs().max())) not in (0, 1):
        notes.append(f"Values are divided by the largest magnitude, {largest:g}.")
        values = values / largest
    return A.with_values(values.to(torch.complex64 if A.dtype.is_complex else torch.float32)).tocsr()


def _square(matrix: Any, notes: list[str]) -> tuple[str, Any, Any]:
    right, name = (matrix, "A") if matrix.shape[0] == matrix.shape[1] else (matrix.T.tocsr(), "A.T")
    # The multiplications up to the end of each row. They also bound the result's entries.
    work = np.append(0, np.diff(right.indptr)[matrix.indices].cumsum())[matrix.indptr[1:]]
    rows = max(1, int(np.searchsorted(work, _MAX_SPARSE_WORK, side="right")))
    if rows == len(work):
        return f"A @ {name}", matrix, right
    notes.append(f"All of A @ {name} would take {work[-1]:.1e} multiplications, so only its first rows are timed.")
    return f"A[:{rows}] @ {name}", matrix[:rows], right


def _products(A: SparseTensor, with_vector: bool, notes: list[str]) -> list[tuple[str, Any, Any]]:
    if not A.nnz:
        notes.append("A has no entries, so there is nothing to multiply.")
        return []
    if (needed := (8 if A.dtype.is_complex else 4) * _COLUMNS * max(A.shape)) > MAX_DENSE_BYTES:
        notes.append(f"Products are skipped: X or A @ X alone would need {needed / 1e9:,.1f} GB.")
        return []
    A = _comparable(A, notes)
    X = torch.randn(A.shape[1], _COLUMNS, dtype=A.dtype, generator=torch.Generator().manual_seed(0))
    matrix = A.to_scipy()
    products = [_square(matrix, notes), (f"A @ X ({_COLUMNS} columns)", matrix, X.numpy())]
    return [*products, ("A @ X (1 column)", matrix, X[:, :1].contiguous().numpy())] if with_vector else products


def _measure(file: Path, reading: files.Reading, device: peers.Device) -> Report:
    notes: list[str] = []
    A = _as_matrix(files.as_tensor(files.load(file, reading)), notes)
    products = [compare(device, *product) for product in _products(A, device.times_vector, notes)]
    return {
        "file": str(file),
        "shape": list(A.shape),
        "entries": A.nnz,
        "versions": {"sparsum": __version__, "torch": torch.__version__, "scipy": scipy.__version__},
        "notes": notes,
        "products": products,
    }


def _speed(run: Report) -> tuple[str, str]:
    return f"{1e3 * run['seconds']:,.3f} ms", f"{run['bytes_per_second'] / 1e9:,.1f} GB/s"


def _print(report: Report) -> None:
    print(f"{plain(report['file'])}: A is {shape_text(report['shape'])}, with {report['entries']:,} entries")
    for note in report["notes"]:
        print(note)
    for product in report["products"]:
        print(f"\n{product['product']}")
        rows = [
            (run["side"], run["dtype"], run["device"], str(run["threads"]), *_speed(run))
            for run in sorted(product["times"], key=lambda run: run["threads"])
        ]
        print_table([("side", "dtype", "device", "threads", "best time", "bandwidth"), *rows], right=(3, 4, 5))
        for side, reason in product["skipped"].items():
            print(f"  {side} is skipped: {reason}")
        print("  The results agree.")
    if report["products"]:
        print("\nsparsum keeps what it learns about a pattern; 'new pattern' times a first call.")


def run(file: Path, json: bool, device: str, reading: files.Reading) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device: install a CUDA build of torch, or leave out --device")
    (print_json if json else _print)(_measure(file, reading, peers.CPU if device == "cpu" else peers.gpu(device)))
