"""Everyday operations on CSR matrices against SciPy's fastest spelling, in float32, and what tiny calls cost."""

import numpy as np
import scipy.sparse as sp
import torch
from suite import matrices, measure, report
from torch.utils.data import DataLoader

import sparsum as ss

ROWS_TAKEN, PAIRS, TOP, BATCH = 1024, 100_000, 5, 64
# topk is timed against dense torch on the first rows, up to this many elements.
MOST_DENSE_ELEMENTS = 1 << 24


def indexing(A, S):
    """For each operation, sparsum's spelling and then the peer's, of which the fastest counts."""
    height, width = A.shape
    rows, order, start, stop = torch.randint(height, (ROWS_TAKEN,)), torch.randperm(width), width // 4, width // 2
    row_mask, column_mask = torch.arange(height) % 3 == 0, torch.arange(width) % 3 == 0
    i, j = A.indices()[:, torch.randint(A.nnz, (PAIRS,))]
    row, column = int(i[0]), int(j[0])
    subscripts = {
        "One element": (row, column),
        "One row": row,
        f"{ROWS_TAKEN:,} rows": rows,
        "A slice of rows": slice(height // 4, height // 2 + 1),
        "A slice of columns": (slice(None), slice(start, stop + 1)),
        "Shuffled columns": (slice(None), order),
        "A mask of rows": row_mask,
        "A mask of columns": (slice(None), column_mask),
        f"{PAIRS:,} pairs": (i, j),
    }
    for title, key in subscripts.items():
        theirs = tuple(
            x.numpy().copy() if torch.is_tensor(x) else x for x in (key if isinstance(key, tuple) else [key])
        )
        yield title, lambda key=key: A[key], lambda key=theirs: S[key if len(key) > 1 else key[0]]
    yield "The diagonal", A.diagonal, S.diagonal


def arithmetic(A, S):
    d, B = torch.rand(len(A)), A.roll(1, 0)
    scale, T = d.numpy(), B.to_scipy()
    yield "Row sums", lambda: A.sum(1), lambda: S.sum(1)
    yield "Column sums", lambda: A.sum(0), lambda: S.sum(0)
    yield "Row maxima", lambda: A.amax(1), lambda: S.max(1).toarray()
    yield "Row norms", lambda: A.norm(dim=1), lambda: sp.linalg.norm(S, axis=1)
    yield "`2 * A`", lambda: 2 * A, lambda: 2 * S
    yield "`log1p`", A.log1p, S.log1p
    yield "`A > 1`", lambda: (A > 1).eliminate_zeros(), lambda: S > 1
    yield "`A * B`", lambda: A * B, lambda: S * T
    yield (
        "Row scaling",
        lambda: A * d[:, None],
        lambda: sp.diags_array(scale) @ S,
        lambda: sp.csr_array((S.data * np.repeat(scale, np.diff(S.indptr)), S.indices, S.indptr), S.shape),
    )


def structure(A, S):
    block = ss.asarray([[1.0, 2], [0, 3]])
    small = block.to_scipy()
    indices = A.indices().repeat(1, 3)[:, torch.randperm(3 * A.nnz)]
    values = torch.rand(3 * A.nnz)
    triplets = values.numpy(), tuple(indices.numpy())
    yield "`tril`", A.tril, lambda: sp.tril(S, format="csr")
    yield "`cat` of rows", lambda: torch.cat([A, A]), lambda: sp.vstack([S, S], "csr")
    yield "`cat` of columns", lambda: torch.cat([A, A], 1), lambda: sp.hstack([S, S], "csr")
    yield "`kron` with 2 x 2", lambda: torch.kron(A, block), lambda: sp.kron(S, small, "csr")
    yield (
        "Assembly, three triplets an entry",
        lambda: ss.coo_tensor(indices, values, A.shape).tocsr(),
        lambda: sp.csr_array(triplets, S.shape),
    )


def learning(A, S):
    first = A[: max(1, MOST_DENSE_ELEMENTS // A.shape[1])].clone()
    D, top = first.to_dense(), min(TOP, A.shape[1])
    yield "`topk`, against dense torch", lambda: first.topk(top).values, lambda: D.topk(top).values

    def last_batch(dataset, **options):
        loader = DataLoader(dataset, BATCH, sampler=range(min(ROWS_TAKEN, len(A))), **options)
        return list(loader)[-1]

    yield (
        f"`DataLoader`, batches of {BATCH} rows",
        lambda: last_batch(A),
        lambda: last_batch(range(len(A)), collate_fn=S.__getitem__),
    )


def tiny():
    D = torch.rand(20, 10) * (torch.rand(20, 10) < 0.3)
    A, x = ss.asarray(D), torch.rand(10)
    S, native, array = A.to_scipy(), D.to_sparse_csr(), x.numpy()
    coordinates, compressed = (A.indices(), A.values()), (A.crow_indices(), A.col_indices(), A.values())
    triplets, arrays = (S.data, S.tocoo().coords), (S.data, S.indices, S.indptr)
    yield "`coo_tensor`", lambda: ss.coo_tensor(*coordinates, A.shape), lambda: sp.coo_array(triplets, S.shape)
    yield "`csr_tensor`", lambda: ss.csr_tensor(*compressed, A.shape), lambda: sp.csr_array(arrays, S.shape)
    yield "`asarray`", lambda: ss.asarray(D), lambda: sp.csr_array(D.numpy())
    yield "`eye`", lambda: ss.eye(20), lambda: sp.eye_array(20, format="csr")
    yield "`A + A`", lambda: A + A, lambda: S + S
    yield "`A @ x`", lambda: A @ x, lambda: S @ array
    yield "`A @ x`, against torch's CSR", lambda: A @ x, lambda: native @ x


def on_matrices(sources):
    ratios = {}
    for name, make in sources.items():
        S = matrices.tidy(make())
        for family in (indexing, arithmetic, structure, learning):
            for title, *calls in family(ss.asarray(S), S):
                ours, theirs = measure.compared(title, *calls)
                ratios.setdefault(title, {})[name] = theirs / ours
    return report.summary(ratios)


def on_a_tiny_matrix():
    times = {title: measure.compared(title, *calls) for title, *calls in tiny()}
    rows = [[title, 1e6 * ours, theirs / ours] for title, (ours, theirs) in times.items()]
    return report.table(["On 20 x 10", "µs", "Ratio"], rows)


if __name__ == "__main__":
    options = report.start(report.parser(__doc__, takes_folder=True))
    print(on_matrices(matrices.sources(options.folder)), on_a_tiny_matrix(), sep="\n")
