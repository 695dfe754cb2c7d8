"""`python -m sparsum._demo [FILE]`: hold a mesh or matrix sparsely, multiply it, and fit its values."""

import argparse
import math
import operator
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsum import io, mesh
from sparsum._ops.construct import asarray, coo_tensor
from sparsum._tensor import SparseTensor
from sparsum.io._load import READERS as MATRIX_READERS
from sparsum.io._text import reader_for
from sparsum.mesh._load import READERS as MESH_READERS

_COLUMNS = 64  # of X: a common width for node features
_STEPS = 30
# These keep the demo within a laptop's memory, and a product to about a second.
_MAX_DENSE_BYTES = 1 << 30
_MAX_DENSE_WORK = 3 * 10**10
_MAX_SPARSE_WORK = 3 * 10**7
# A short product is repeated for this long, and its best time counts.
_TIMING_SECONDS = 0.1
# Relative to the sum of the terms' sizes: room for float32 sums taken in another order.
_TOLERANCE = 1e-3


class _Side(NamedTuple):
    name: str
    convert: Callable[[Any], Any]  # from a SciPy matrix to this side's own type
    threaded: bool = True
    fresh: bool = False  # convert again before each call, so that nothing is cached
    skipped: str = ""


def _torus(around: int = 64, across: int = 32) -> mesh.Mesh:
    i, j = (axis.ravel() for axis in np.mgrid[:around, :across])
    u, v = 2 * np.pi * i / around, 2 * np.pi * j / across
    vertices = np.column_stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)])
    a, b, c, d = ((i + di) % around * across + (j + dj) % across for di, dj in ((0, 0), (1, 0), (1, 1), (0, 1)))
    return mesh.Mesh(vertices, np.concatenate([np.column_stack([a, b, c]), np.column_stack([a, c, d])]))


def _open(path: Path | None) -> SparseTensor:
    loaders: dict[str, Callable[[Path], mesh.Mesh | SparseTensor]] = {
        **dict.fromkeys(MESH_READERS, mesh.load),
        **dict.fromkeys(MATRIX_READERS, io.load),
    }
    loaded = _torus() if path is None else reader_for(path, loaders)(path)
    print("A generated torus" if path is None else path)
    if isinstance(loaded, mesh.Mesh):
        adjacency = loaded.adjacency()
        print(f"  mesh     {adjacency.shape[0]:,} nodes, {adjacency.nnz // 2:,} edges; A is its adjacency matrix")
        return adjacency
    if loaded.ndim == 1:
        print("  vector   A holds it as one row")
        (columns,) = loaded.indices()
        return coo_tensor((torch.zeros_like(columns), columns), loaded.values(), (1, loaded.shape[0]))
    return loaded


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(A: SparseTensor) -> None:
    rows, cols = A.shape
    print(f"  shape    {rows:,} x {cols:,}\n  entries  {A.nnz:,}\n  density  {100 * A.density:.3g}%")
    csr = f"{A.tocsr().nbytes:,}" if 8 * rows <= _MAX_DENSE_BYTES else "not built"
    table = (
        ("dense", f"{A.dtype.itemsize * rows * cols:,}", 8 * rows * cols),
        ("COO", f"{A.tocoo().nbytes:,}", 8 * 3 * A.nnz),
        ("CSR", csr, 8 * (2 * A.nnz + rows + 1)),
    )
    print(f"\n{'Bytes':<8}{f'as stored ({_name(A.dtype)})':>28}{'int64 values and indices':>28}")
    for name, stored, wide in table:
        print(f"  {name:<6}{stored:>28}{wide:>28,}")


def _comparable(A: SparseTensor) -> SparseTensor:
    """Return A in single precision, with values whose products every side can hold."""
    values = A.values().to(torch.complex128 if A.dtype.is_complex else torch.float64)
    dtype = torch.complex64 if A.dtype.is_complex else torch.float32
    print(f"\nFrom here on, every side uses {_name(dtype)}.")
    if not values.isfinite().all():
        print("NaN and infinite values are replaced by 1, so that results can be compared.")
        values = torch.where(values.isfinite(), values, 1)
    if (largest := float(values.abs().max())) not in (0, 1):
        print(f"Values are divided by the largest magnitude, {largest:g}.")
        values = values / largest
    return A.with_values(values.to(dtype)).tocsr()


def _best_time(prepare: Callable[[], tuple[Any, Any]]) -> float:
    operator.matmul(*prepare())  # A kernel's first use compiles it.
    best = math.inf
    deadline = time.perf_counter() + _TIMING_SECONDS
    while best == math.inf or time.perf_counter() < deadline:
        operands = prepare()
        start = time.perf_counter()
        operator.matmul(*operands)
        best = min(best, time.perf_counter() - start)
    return best


def _times_probe(result: Any, probe: Any) -> Any:
    """Reduce any side's result to one vector, which is cheap to keep and to compare."""
    if isinstance(result, SparseTensor):
        return result.to_scipy() @ probe
    if isinstance(result, torch.Tensor):
        return (result @ torch.from_numpy(probe)).numpy()
    return result @ probe


def _sides(left: Any, right: Any) -> list[_Side]:
    (rows, inner), cols = left.shape, right.shape[1]
    dense_bytes = left.dtype.itemsize * (rows * inner + inner * cols + rows * cols)
    skipped = ""
    if dense_bytes > _MAX_DENSE_BYTES:
        skipped = f"it would need {dense_bytes / 1e9:,.1f} GB"
    elif rows * inner * cols > _MAX_DENSE_WORK:
        skipped = f"it would take {rows * inner * cols:.1e} multiplications"
    return [
        _Side("sparsum", asarray),
        _Side("sparsum, new pattern", asarray, fresh=True),
        _Side("dense torch", lambda matrix: torch.from_numpy(matrix.toarray()), skipped=skipped),
        _Side("torch.sparse", _native_csr),
        _Side("SciPy", lambda matrix: matrix, threaded=False),
    ]


def _native_csr(matrix: Any) -> torch.Tensor:
    pointers, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(pointers, columns, values, matrix.shape, check_invariants=True)


def _time_side(side: _Side, left: Any, right: Any, threads: list[int], probe: Any) -> tuple[list[str], Any]:
    def convert() -> tuple[Any, Any]:
        if isinstance(right, np.ndarray):
            return side.convert(left), torch.from_numpy(right) if side.threaded else right
        first = side.convert(left)
        return first, first if right is left else side.convert(right)

    operands = convert()
    summary = _times_probe(operator.matmul(*operands), probe)  # also compiles kernels, outside the timing
    cells = []
    for count in threads if side.threaded else [1]:
        torch.set_num_threads(count)
        cells.append(f"{1e3 * _best_time(convert if side.fresh else lambda: operands):,.3f} ms")
    torch.set_num_threads(threads[-1])
    return cells + ["-"] * (len(threads) - len(cells)), summary


def _race(title: str, left: Any, right: Any) -> None:
    """Time `left @ right` on each side. `left` is a SciPy matrix, and `right` one too or a NumPy array."""
    threads = sorted({1, torch.get_num_threads()})
    probe = np.random.default_rng(0).uniform(1, 2, right.shape[1]).astype(left.dtype)
    expected = left @ (right @ probe.astype(np.result_type(probe, np.float64)))
    allowed = _TOLERANCE * (abs(left) @ (abs(right) @ abs(probe))) + np.finfo(np.float32).smallest_normal ** 0.5
    print(f"\n{title:<26}" + "".join(f"{f'{n} thread' + 's' * (n > 1):>16}" for n in threads))
    for side in _sides(left, right):
        if side.skipped:
            print(f"  {side.name:<24}skipped: {side.skipped}")
            continue
        try:
            cells, summary = _time_side(side, left, right, threads, probe)
        except RuntimeError as error:
            if side.convert is not _native_csr:  # builds of PyTorch without MKL lack some CSR products
                raise
            print(f"  {side.name:<24}skipped: {str(error).splitlines()[0]}")
            continue
        if not (abs(summary - expected) <= allowed).all():
            raise ArithmeticError(f"the result of {title} from {side.name} differs from the float64 reference")
        print(f"  {side.name:<24}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
    print("  The results agree.")


def _race_square(matrix: Any) -> None:
    right, name = (matrix, "A") if matrix.shape[0] == matrix.shape[1] else (matrix.T.tocsr(), "A.T")
    # The multiplications up to the end of each row. They also bound the result's entries.
    work = np.append(0, np.diff(right.indptr)[matrix.indices].cumsum())[matrix.indptr[1:]]
    rows = max(1, int(np.searchsorted(work, _MAX_SPARSE_WORK, side="right")))
    if rows == len(work):
        _race(f"A @ {name}", matrix, right)
    else:
        print(f"\nAll of A @ {name} would take {work[-1]:.1e} multiplications, so only its first rows are timed.")
        _race(f"A[:{rows}] @ {name}", matrix[:rows], right)


def _fit(A: SparseTensor, X: torch.Tensor) -> None:
    print("\nFitting values on A's pattern to the target A @ X, by gradient descent from zero")
    target = A @ X
    # The loss curves more in longer rows, by the top eigenvalue of a random Gram matrix. Step to match.
    lengths = A.crow_indices().diff()
    rate = (0.5 / (lengths.sqrt() + math.sqrt(_COLUMNS)) ** 2).repeat_interleave(lengths)
    values = torch.zeros_like(A.values(), requires_grad=True)
    for step in range(_STEPS + 1):
        loss = (A.with_values(values) @ X - target).abs().square().sum()
        if step % (_STEPS // 5) == 0:
            print(f"  step {step:>3}   loss {loss.item():.3e}", flush=True)
        (gradient,) = torch.autograd.grad(loss, values)
        with torch.no_grad():
            values -= rate * gradient
    print(f"  The gradient has {gradient.numel():,} entries, one for each of A's.")


def _run(path: Path | None) -> None:
    A = _open(path)
    _describe(A)
    if not A.nnz:
        print("\nA has no entries, so there is nothing to multiply or fit.")
        return
    if (needed := 4 * _COLUMNS * max(A.shape)) > _MAX_DENSE_BYTES:
        print(f"\nProducts and fitting are skipped: X or A @ X alone would need {needed / 1e9:,.1f} GB.")
        return
    A = _comparable(A)
    print("sparsum keeps what it learns about a pattern; 'new pattern' times a first call. SciPy has one thread.")
    X = torch.randn(A.shape[1], _COLUMNS, dtype=A.dtype, generator=torch.Generator().manual_seed(0))
    matrix = A.to_scipy()
    _race_square(matrix)
    _race(f"A @ X ({_COLUMNS} columns)", matrix, X.numpy())
    _fit(A, X)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparsum._demo", description="Store, multiply and fit a matrix.")
    parser.add_argument("file", nargs="?", type=Path, help="an OFF mesh or a Matrix Market file (default: a torus)")
    path = parser.parse_args(argv).file
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            _run(path)
    except (ArithmeticError, MemoryError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
