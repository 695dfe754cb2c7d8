"""cg, and the direct solve with its backward pass, against SciPy's in float64.

A folder's square matrices A are solved as the positive definite `D - |A| - |A.T|`, for a dominant diagonal D.
"""

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as spla
import torch
from suite import matrices, measure, report

import sparsum as ss
from sparsum._cli.timing import best_seconds

RTOL = 1e-6
CG_GRIDS = [(100, 100), (100, 100, 100), (500, 500)]
DIRECT_GRIDS = [(30, 30), (300, 300), (25, 25, 25), (200_000,)]
CONVECTION_SIDE = 300
# The factors of a larger graph can fill the memory.
MOST_FACTORED_ROWS = 20_000


def poisson(sides):
    A, *others = (sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side)) for side in sides)
    for other in others:
        A = sp.kronsum(A, other)
    return f"Poisson, {' x '.join(f'{side:,}' for side in sides)}", ss.asarray(A.tocsr()).eliminate_zeros()


def convection():
    _, A = poisson([CONVECTION_SIDE] * 2)
    return "Convection and diffusion", A + ss.diags([5.0, -5], offsets=[0, -1], shape=A.shape, dtype=A.dtype)


def loaded(folder):
    for name, make in matrices.sources(folder).items():
        if (S := matrices.tidy(make(), np.float64)).shape[0] == S.shape[1]:
            yield report.plain(name), ss.asarray((sp.diags_array((S + S.T).sum(1) + 0.01) - S - S.T).tocsr())


def cg(A, S, b):
    return lambda: ss.linalg.cg(A, b, rtol=RTOL), lambda: spla.cg(S, b.numpy(), rtol=RTOL)[0]


def direct(A, S, b):
    def solve_and_backward():
        # A new pattern each time, since spsolve keeps no ordering either.
        leaves = ss.asarray(S).requires_grad_(), b.clone().requires_grad_()
        x = ss.linalg.solve(*leaves)
        torch.autograd.grad(x.square().sum(), leaves)
        return x.detach()

    return solve_and_backward, *(lambda S=S: spla.spsolve(S, b.numpy()) for S in (S.tocsr(), S.tocsc()))


def timed(heading, method, systems):
    rows = []
    for name, A in systems:
        S, b = A.to_scipy(), torch.rand(len(A), dtype=A.dtype)
        sides = method(A, S, b)
        residuals = [np.linalg.norm(b.numpy() - S @ np.asarray(side())) / np.linalg.norm(b) for side in sides[:2]]
        ours, *theirs = best_seconds(*measure.after_a_pause(*sides), turns=1)  # The residuals were the warm-up.
        rows.append([name, 1e3 * ours, min(theirs) / ours, *(f"{residual:.0e}" for residual in residuals)])
    return report.table([heading, "ms", "Ratio", "Residual", "SciPy's residual"], rows)


def tables(folder):
    if folder:
        iterated = list(loaded(folder))
        factored = [(name, A) for name, A in iterated if len(A) <= MOST_FACTORED_ROWS]
    else:
        iterated, factored = map(poisson, CG_GRIDS), [*map(poisson, DIRECT_GRIDS), convection()]
    return timed("`cg`", cg, iterated), timed("`solve` and both gradients, against `spsolve` alone", direct, factored)


if __name__ == "__main__":
    print(*tables(report.start(report.parser(__doc__, takes_folder=True)).folder), sep="\n")
