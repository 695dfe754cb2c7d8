"""`sparsum compile`: run a sample of every kind of work once, so that its kernels are on disk."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

import sparsum as ss
from _sparsum_command.output import plain
from sparsum import _kernels
from sparsum._tensor import SparseTensor

Job = Callable[[], object]

# Enough rows and entries for the kernels that only large matrices get.
ROWS, LARGE_ROWS, PER_ROW = 1 << 9, 1 << 17, 5
CUBE = 20
# A product has a variant for each power of two up to the widest strip, and one for the widths between two.
WIDTHS = (1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 63, 64)

# Each takes a square CSR matrix and a vector of indices.
STRUCTURAL: list[Callable[[SparseTensor, Tensor], object]] = [
    lambda A, i: (A[i], A[:, 1:9], A[:, i], A[:, i.unique()], A[i, i], A.diagonal(), A[1:9], A[:9].to_dense()),
    lambda A, i: (A.tocsc(), A.tocoo().tocsr(), A.tocoo().T, A.tril(), A.eliminate_zeros(), A.count_nonzero(1)),
    lambda A, i: (A + A.T, A * A.T, A - A.T, torch.kron(A, ss.eye(2, dtype=A.dtype)), torch.cat([A, A], 1)),
    lambda A, i: ss.coo_tensor(A.indices().flip(0).repeat(1, 2), A.values().repeat(2), A.shape).tocsr(),
    lambda A, i: ss.csr_tensor(A.crow_indices(), A.col_indices().flip(0), A.values(), A.shape),
    lambda A, i: (A.sum(0), A.sum(1), A.amax(0), A.amax(1), A.var(0), A.topk(2), torch.sparse.softmax(A, 1)),
    lambda A, i: (torch.dropout(A, 0.5, train=True), A.keep_topk(2, 0), A.keep_random(2)),
    lambda A, i: ss.Assembler(A.indices().repeat(1, 2), A.shape)(A.values().repeat(2)),
    lambda A, i: (A * A.sum(0), A * A.sum(1, keepdim=True), A[:9] @ A, ss.einsum("ij,jk,ik->", A, A, A)),
]


def _matrices(dtype: torch.dtype) -> list[SparseTensor]:
    """Small and large scattered ones, one with long rows, and the stencils of one to three dimensions."""
    generator = torch.Generator().manual_seed(0)
    sizes = [(ROWS, PER_ROW), (LARGE_ROWS // 4, PER_ROW), (LARGE_ROWS, PER_ROW), (ROWS, ROWS // 4)]
    scattered = [ss.random((n, n), density=k / n, dtype=dtype, generator=generator) for n, k in sizes]
    shape = (LARGE_ROWS // 8,) * 2
    return scattered + [ss.diags([1] * k, offsets=range(k), shape=shape, dtype=dtype) for k in (3, 5, 7, 9, 27)]


def _train(A: SparseTensor, width: int) -> None:
    A, X = A.detach().requires_grad_(), torch.ones(A.shape[1], width, dtype=A.dtype, requires_grad=True)
    torch.autograd.grad(A @ X, (A, X), X)
    ss.einsum("ij,ik,jk->ij", A.detach(), X.detach(), X.detach())


def _rearrange(work: Callable[[SparseTensor, Tensor], object], A: SparseTensor) -> None:
    index = torch.tensor([3, 1, 3, 0])
    work(A, index)
    results = work(A.detach().requires_grad_(), index)
    parts = [x[0] if isinstance(x, tuple) else x for x in (results if isinstance(results, tuple) else [results])]
    sum(part.sum() for part in parts if isinstance(part, Tensor) and part.requires_grad).backward()  # type: ignore[union-attr]


def _precondition(dtype: torch.dtype) -> None:
    size = LARGE_ROWS // 8
    A = ss.diags([-1, 2, -1], offsets=[-1, 0, 1], shape=(size, size), dtype=dtype)
    for make in (ss.linalg.amg, ss.linalg.ilu):
        make(A)(torch.ones(size, dtype=dtype))
    ss.linalg.amg(A, near_null=torch.eye(2).repeat(size // 2, 1))


def _factor(dtype: torch.dtype) -> None:
    """A cube is large enough to be dissected, and a matrix that is not symmetric goes to LU."""
    line = ss.diags([-1, 2, -1], offsets=[-1, 0, 1], shape=(CUBE, CUBE), dtype=dtype)
    square = torch.kron(line, ss.eye(CUBE, dtype=dtype)) + torch.kron(ss.eye(CUBE, dtype=dtype), line)
    cube = torch.kron(square, ss.eye(CUBE, dtype=dtype)) + torch.kron(ss.eye(CUBE**2, dtype=dtype), line)
    for A in (cube, square + square.tril()):
        factors = ss.linalg.factorize(A)
        for b in (torch.ones(len(A), dtype=dtype), torch.ones(len(A), 2, dtype=dtype)):
            factors.solve(b)
    ss.linalg.cholesky(square).selected_inverse()


def _jobs(dtype: torch.dtype) -> Iterator[Job]:
    small, medium, *others = _matrices(dtype)
    yield from (functools.partial(_train, small, width) for width in WIDTHS)
    yield from (functools.partial(_train, A, 1) for A in (medium, *others))
    yield from (functools.partial(_rearrange, work, A) for work in STRUCTURAL for A in (small, medium))
    if dtype in (torch.float32, torch.float64):
        yield from (functools.partial(job, dtype) for job in (_precondition, _factor))


def run(dtypes: list[str]) -> None:
    folder = _kernels.cache_folder()
    with _kernels.compiling():
        jobs = [job for name in dict.fromkeys(dtypes) for job in _jobs(getattr(torch, name))]
        for job in tqdm(jobs, desc="compiling", unit="step", disable=None, leave=False):
            job()
    print(f"The kernels for {' and '.join(dict.fromkeys(dtypes))} are in {plain(folder)}")
