"""Each strategy of the Triton kernels against cuSPARSE (torch's CSR) and cuBLAS (dense torch), in float32.

A time is the median, over several rounds, of back-to-back calls between two CUDA events. Bandwidth counts each
operand and result once, so rows of the dense operand that are fetched again lower it.
"""

import argparse
import functools
import statistics
from pathlib import Path

import torch

import sparsum as ss
from sparsum._cli import peers

ROUNDS, CALLS = 5, 10
MOST_DENSE_BYTES = 8 << 30
# Relative to the result's largest element: room for float32 sums taken in another order.
TOLERANCE = 1e-3


def generated(rows, device):
    def scattered(row):
        column = torch.randint(rows, row.shape, device=device)
        return ss.coo_tensor((row, column), torch.rand(len(row), device=device), (rows, rows)).tocsr()

    every = torch.arange(rows, device=device)
    near = (every[:, None] + torch.arange(5, device=device)).flatten() % rows
    yield "banded, 5 a row", ss.coo_tensor((every.repeat_interleave(5), near), near.float() + 1, (rows, rows)).tocsr()
    yield "random, 64 a row", scattered(every.repeat(64))
    yield "skewed, 16 a row", scattered((torch.rand(16 * rows, device=device) ** 4 * (rows - 1)).long())


def loaded(folder, device):
    for path in sorted(folder.glob("*.mtx*")):
        yield path.name.split(".mtx")[0], ss.io.load(path, dtype=torch.float32, format="csr").to(device)


def native(A):
    """With 32-bit indices, as sparsum has."""
    arrays = A.crow_indices().int(), A.col_indices().int(), A.values()
    return torch.sparse_csr_tensor(*arrays, A.shape, check_invariants=True)


def training_step(A, X, weights, native_transpose):
    """The product and both gradients. The dense one is returned, for the check."""
    if A.layout == torch.sparse_csr:
        # Autograd would pass through a dense matrix, so cuSPARSE gets its three calls, and a transpose for free.
        A @ X
        torch.sparse.sampled_addmm(A, weights, X.T, beta=0)
        return native_transpose @ weights
    A, X = A.detach().requires_grad_(), X.detach().requires_grad_()
    return torch.autograd.grad(A @ X, (A, X), weights)[1]


def tasks(A, width):
    """Each task's name, its function of the matrix, and the bytes that it must move."""
    x, X, weights = (
        torch.rand(shape, device=A.device) for shape in (A.shape[1:], (A.shape[1], width), (A.shape[0], width))
    )
    by_columns, product_bytes = X.T.contiguous().T, A.nbytes + X.nbytes + weights.nbytes
    yield "SpMV", lambda M: M @ x, A.nbytes + x.nbytes + A.shape[0] * x.itemsize
    yield f"SpMM, {width} columns", lambda M: M @ X, product_bytes
    yield "SpMM, column-major", lambda M: M @ by_columns, product_bytes
    transpose = native(A.T.tocsr())
    yield "training step", lambda M: training_step(M, X, weights, transpose), 3 * product_bytes


def median_seconds(call):
    def calls():
        for _ in range(CALLS):
            call()

    return statistics.median(peers.event_seconds(calls) for _ in range(ROUNDS)) / CALLS


def race(A, width):
    sides = [("cuSPARSE", native(A), None), ("sparsum", A, None)]
    sides += [(f"sparsum, {name}", A, name) for name in peers.strategies(A.device)]
    if A.numel() * A.dtype.itemsize <= MOST_DENSE_BYTES:
        sides.append(("cuBLAS", A.to_dense(), None))
    for task, function, moved in tasks(A, width):
        expected, times = function(A), {}
        for side, matrix, strategy in sides:
            with ss._kernels.forcing(strategy):
                if not (function(matrix) - expected).abs().max() <= TOLERANCE * expected.abs().max():
                    raise ArithmeticError(f"{task}: {side} and sparsum disagree")
                times[side] = seconds = median_seconds(functools.partial(function, matrix))
            ratio = f"{times['cuSPARSE'] / seconds:8.2f} x cuSPARSE"
            print(f"  {task:20}{side:16}{1e6 * seconds:12,.1f} us{moved / seconds / 1e9:10,.1f} GB/s{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of Matrix Market files; default: generated matrices")
    parser.add_argument("--rows", type=int, default=1 << 20, help="of each generated matrix")
    parser.add_argument("--width", type=int, default=64, help="of the dense operand")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, A in loaded(options.folder, "cuda") if options.folder else generated(options.rows, "cuda"):
        print(f"\n{name}: {A.shape[0]:,} x {A.shape[1]:,}, {A.nnz:,} entries")
        race(A, options.width)


if __name__ == "__main__":
    main()
