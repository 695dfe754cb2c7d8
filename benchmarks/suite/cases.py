"""The operations that are timed: their operands, and their answers in float64."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from sparsum._cli.timing import Prepared, best_seconds
from suite import measure

# A sparse product that needs more multiplications than this is left out, to spare a laptop's memory.
MOST_MULTIPLICATIONS = 2e8


class Case(NamedTuple):
    operation: str
    operands: tuple
    answer: Callable  # of the operands
    is_fresh: bool = False  # The operands are converted again for each call, so that no cache counts.

    def converted(self, library):
        dense = (self.operation == "build" and library.indices) or library.dense
        return [
            library.sparse(x) if sp.issparse(x) else dense(x) if isinstance(x, np.ndarray) else x for x in self.operands
        ]

    def seconds(self, library):
        operands = self.converted(library)
        call = library.operations[self.operation]
        side = Prepared(call, lambda: self.converted(library) if self.is_fresh else operands)
        return best_seconds(side, turns=2)[0]  # The slowest calls take seconds.

    def check(self, found):
        """Raise unless `found` is right. Returns the bytes of the operands and the result."""
        answer = self.answer(*(x.astype(np.float64) if sp.issparse(x) else x for x in self.operands))
        measure.check(self.operation, found, answer)
        arrays = [x for x in (*self.operands, answer) if sp.issparse(x) or isinstance(x, np.ndarray)]
        return sum(4 * (2 * x.nnz + x.shape[0] if sp.issparse(x) else x.size) for x in arrays)


def _sampled(A, left, right):
    rows, columns = A.tocoo().coords
    dots = sum(left[rows, k].astype(np.float64) * right[columns, k] for k in range(left.shape[1]))
    return sp.csr_array((dots, A.indices, A.indptr), A.shape)


def cases(A):
    rng, (rows, columns) = np.random.default_rng(0), A.shape

    def dense(*shape):
        return rng.random(shape, A.dtype)

    yield "`A @ x`", Case("product", (A, dense(columns)), operator.matmul)
    for width in (16, 64):
        yield f"`A @ X`, {width} columns", Case("product", (A, dense(columns, width)), operator.matmul)
    step = A, A.T.tocsr(), dense(columns, 64), dense(rows, 64)
    yield "The same with both gradients", Case("step", step, lambda A, transpose, X, weights: transpose @ weights)
    ones = sp.csr_array((np.ones_like(A.data), A.indices, A.indptr), A.shape)
    yield "`ij,ik,jk->ij`, 64 columns", Case("sampled", (ones, dense(rows, 64), dense(columns, 64)), _sampled)
    yield "`A + A`", Case("double", (A,), lambda A: A + A)
    yield "`A + B`", Case("add", (A, A[np.roll(np.arange(rows), 1)]), operator.add, is_fresh=True)
    yield "Transposing", Case("transpose", (A,), lambda A: A.T, is_fresh=True)
    order = rng.permutation(A.nnz)
    triplets = np.stack(A.tocoo().coords).astype(np.int64)[:, order].copy(), A.data[order], A.shape
    yield "Building", Case("build", triplets, lambda *_: A)
    if (np.bincount(A.indices).astype(float) ** 2).sum() <= MOST_MULTIPLICATIONS:
        yield "`A @ A.T`", Case("sparse product", (A, A.T.tocsr()), operator.matmul, is_fresh=True)
        if rows == columns:
            yield "Triangles", Case("triangles", (A,), lambda A: (A @ A * A).sum(), is_fresh=True)
