"""minres, lsmr and expm_multiply against SciPy's, and many right-hand sides against one at a time, in float64.

SciPy's minres and lsmr stop by other tests than ours, so they are given the tolerance that just matches our error.
"""

import functools

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as spla
import torch
from suite import measure, report

import sparsum as ss
from sparsum._cli.timing import best_seconds

RTOL = 1e-8
# A grid of this side has a million entries.
SIDE = 448
COLUMNS = 16
# SciPy's tolerance falls from loose to tight in these steps.
TOLERANCES = np.geomspace(1e-6, 1e-16, 21)


def bar():
    return sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(SIDE, SIDE))


def poisson():
    return sp.kronsum(bar(), bar(), format="csr")


def operands(S, *columns):
    return ss.asarray(S.tocsr()), torch.randn(S.shape[0], *columns, dtype=torch.float64)


def matched(ours, theirs, error):
    """Both calls and their errors, with SciPy at its loosest tolerance that comes within twice our error."""
    own = error(ours().numpy())
    for tolerance in TOLERANCES:
        if (other := error(theirs(tolerance))) <= 2 * own:
            break
    return ours, lambda: theirs(tolerance), own, other


def minres():
    L = poisson()
    S = (L + sp.diags_array(np.where(np.arange(SIDE**2) < SIDE**2 // 2, 0.2, -8.2))).tocsr()
    A, b = operands(S)
    return matched(
        lambda: ss.linalg.minres(A, b, rtol=RTOL),
        lambda rtol: spla.minres(S, b.numpy(), rtol=rtol)[0],
        lambda x: np.linalg.norm(b.numpy() - S @ x) / np.linalg.norm(b),
    )


def lsmr():
    S = sp.vstack([poisson(), 0.5 * sp.eye_array(SIDE**2)], format="csr")
    A, b = operands(S)
    return matched(
        lambda: ss.linalg.lsmr(A, b, rtol=RTOL),
        lambda rtol: spla.lsmr(S, b.numpy(), atol=rtol, btol=rtol, maxiter=10 * SIDE**2)[0],
        lambda x: np.linalg.norm(S.T @ (b.numpy() - S @ x)) / np.linalg.norm(S.T @ b.numpy()),
    )


def expm_multiply():
    """The grid's exponential is that of a line, on both axes."""
    S = -10 * poisson()
    A, b = operands(S)
    line = torch.linalg.matrix_exp(torch.from_numpy(-10 * bar().toarray()))
    exact = (line @ b.view(SIDE, SIDE) @ line).flatten().numpy()
    sides = lambda: ss.linalg.expm_multiply(A, b).numpy(), lambda: spla.expm_multiply(S, b.numpy())
    return *sides, *(np.linalg.norm(side() - exact) / np.linalg.norm(exact) for side in sides)


def against_scipy():
    rows = []
    for case in (minres, lsmr, expm_multiply):
        *sides, own, other = case()
        ours, theirs = best_seconds(*measure.after_a_pause(*sides), turns=2)
        rows.append([f"`{case.__name__}`", 1e3 * ours, theirs / ours, f"{own:.0e}", f"{other:.0e}"])
    return report.table(["Against SciPy", "ms", "Ratio", "Error", "SciPy's error"], rows)


def many_columns():
    rng, rows = np.random.default_rng(0), []
    links = sp.random_array((SIDE**2 // 10,) * 2, density=min(1, 250 / SIDE**2), rng=rng)
    small = sp.kronsum(*[sp.csr_array(bar())[: SIDE // 8 + 1, : SIDE // 8 + 1]] * 2)
    systems = {"A small grid": small, "A large grid": poisson(), "A graph": sp.csgraph.laplacian(links + links.T)}
    for name, S in systems.items():
        A, B = operands(S + 0.5 * sp.eye_array(S.shape[0]), COLUMNS)
        solve, columns = functools.partial(ss.linalg.cg, A, rtol=RTOL), B.T.contiguous()
        together, in_turn = best_seconds(functools.partial(solve, B), lambda: [*map(solve, columns)])  # noqa: B023
        rows.append([f"{name}, {len(A):,} rows and {A.nnz:,} entries", 1e3 * together, in_turn / together])
    return report.table([f"`cg` on {COLUMNS} columns together, against one at a time", "ms", "Ratio"], rows)


def tables():
    return against_scipy(), many_columns()


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    print(*tables(), sep="\n")
