"""einsum on dense operands against torch and opt_einsum, and on sparse ones against the same written by hand."""

import functools

import opt_einsum
import opt_einsum.testing
import torch
from suite import matrices, measure, report

import sparsum as ss

# Each equation, and the size of its labels.
DENSE = {
    "One large GEMM": ("ij,jk->ik", 1024),
    "Five tiny operands": ("ab,bc,cd,de,ef->af", 4),
    "A batch of products": ("bij,bjk->bik", 96),
    "Interleaved labels": ("aebf,dfce->abcd", 32),
    "A change of basis": ("pi,qj,ijkl,rk,sl->pqrs", 32),
    "MTTKRP": ("ijk,jr,kr->ir", 128),
}
NETWORK_TENSORS, RANK = 60, 32


def dense_cases():
    found = {
        title: (equation, [[size] * len(term) for term in equation.partition("->")[0].split(",")])
        for title, (equation, size) in DENSE.items()
    }
    found[f"A network of {NETWORK_TENSORS}"] = opt_einsum.testing.rand_equation(NETWORK_TENSORS, 3, 1, d_max=2, seed=0)
    for title, (equation, shapes) in found.items():
        operands = [torch.rand(tuple(shape)) for shape in shapes]
        sides = [functools.partial(ss.einsum, equation), opt_einsum.contract_expression(equation, *shapes)]
        if equation.isascii():  # torch has only 52 labels.
            sides.append(functools.partial(torch.einsum, equation))
        yield title, *(functools.partial(side, *operands) for side in sides)


def sparse_cases():
    S = matrices.tidy(matrices.uniform(matrices.ENTRIES // 4))
    A, n = ss.asarray(S), S.shape[0]
    native, (X, Y, Z), W = A.to_native(), torch.rand(3, n, RANK), torch.rand(RANK, 4)
    yield "`ij,jk,kl->il`", lambda: ss.einsum("ij,jk,kl->il", A, X, W), lambda: native @ (X @ W)
    yield (
        "`ij,ik,jk->`",
        lambda: ss.einsum("ij,ik,jk->", A, X, Y),
        lambda: torch.sparse.sampled_addmm(native, X, Y.T, beta=0).values() @ native.values(),
        lambda: (X * (native @ Y)).sum(),
    )
    yield "`ij,jk,ik->`", lambda: ss.einsum("ij,jk,ik->", A, A, A), lambda: (S @ S * S).sum()

    T = ss.coo_tensor(torch.randint(n, (3, A.nnz)), torch.rand(A.nnz), (n, n, n))
    (i, j, k), values = T.indices(), T.values()
    yield (
        "`ijk,jr,kr->ir`",
        lambda: ss.einsum("ijk,jr,kr->ir", T, Y, Z),
        lambda: torch.zeros(n, RANK).index_add_(0, i, values[:, None] * Y.index_select(0, j) * Z.index_select(0, k)),
    )
    yield (
        "`ijk,ir,jr,kr->ijk`",
        lambda: ss.einsum("ijk,ir,jr,kr->ijk", T, X, Y, Z).values(),
        lambda: values * (X.index_select(0, i) * Y.index_select(0, j) * Z.index_select(0, k)).sum(1),
    )


def timed(heading, cases):
    times = {title: measure.compared(title, *calls) for title, *calls in cases}
    rows = [[title, 1e3 * ours, theirs / ours] for title, (ours, theirs) in times.items()]
    return report.table([heading, "ms", "Ratio"], rows)


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    print(timed("Dense", dense_cases()), timed("Sparse", sparse_cases()), sep="\n")
