"""Each strategy of the Triton kernels against cuSPARSE (torch's CSR) and cuBLAS (dense torch), in float32.

A time is the best, over several rounds, of back-to-back calls between two CUDA events. Bandwidth counts each
operand and result once, so rows of the dense operand that are fetched again lower it.
"""

import functools

import torch
from suite import matrices, report

import sparsum as ss
from sparsum._cli import peers
from sparsum._cli.timing import best_seconds

CALLS = 10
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
    for path in matrices.files(folder):
        yield report.plain(path.name), ss.io.load(path, dtype=torch.float32, format="csr").to(device)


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


def seconds_a_call(call):
    def calls():
        for _ in range(CALLS):
            call()

    return best_seconds(calls, clock=peers.event_seconds)[0] / CALLS


def timings(A, width):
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
                times[side] = seconds = seconds_a_call(functools.partial(function, matrix))
            yield task, side, 1e6 * seconds, moved / seconds / 1e9, times["cuSPARSE"] / seconds


def main():
    parser = report.parser(__doc__, takes_folder=True)
    parser.add_argument("--rows", type=int, default=1 << 20, help="of each generated matrix")
    parser.add_argument("--width", type=int, default=64, help="of the dense operand")
    options = report.start(parser)
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(f"The GPU is {torch.cuda.get_device_name()}.\n")
    found = loaded(options.folder, "cuda") if options.folder else generated(options.rows, "cuda")
    rows = [[name, *row] for name, A in found for row in timings(A, options.width)]
    print(report.table(["Matrix", "Task", "Side", "µs", "GB/s", "Ratio to cuSPARSE"], rows))


if __name__ == "__main__":
    main()
