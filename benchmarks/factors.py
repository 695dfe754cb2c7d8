"""Cholesky against SuperLU and PARDISO, and multigrid against PyAMG, in float64.

The last two need `pip install pypardiso pyamg`. Each library runs in a process of its own.
"""

import importlib.util

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as spla
import torch
from solvers import poisson
from suite import measure, report

import sparsum as ss
from sparsum._cli.timing import Prepared, best_seconds

DIRECT_GRIDS = [(100, 100), (500, 500), (32, 32, 32)]
MULTIGRID_GRIDS = [(100, 100), (1000, 1000), (80, 80, 80)]
RTOL = 1e-8
STAGES = "New pattern", "New values", "One solve"


def on_new_and_known_patterns(solve, S):
    known = ss.asarray(S)
    return Prepared(solve, lambda: [ss.asarray(S.copy())]), lambda: solve(known)


def cholesky(S, b):
    factors, b = ss.linalg.cholesky(ss.asarray(S)), torch.from_numpy(b)
    return *on_new_and_known_patterns(lambda A: ss.linalg.factorize(A).solve(b), S), lambda: factors.solve(b)


def superlu(S, b):
    def factor(by_columns=sp.csc_array(S)):  # noqa: B008
        return spla.splu(by_columns, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    factors = factor()
    return *[lambda: factor().solve(b)] * 2, lambda: factors.solve(b)


def pardiso(S, b):
    """With nested dissection on threads, and no refinement."""
    from pypardiso import PyPardisoSolver

    upper, solver = sp.csr_matrix(sp.triu(S)), PyPardisoSolver(mtype=2)
    for number, value in {1: 1, 2: 3, 8: 0}.items():
        solver.set_iparm(number, value)

    def phases(number):
        solver.set_phase(number)
        return solver._call_pardiso(upper, b)

    return [lambda number=number: phases(number) for number in (13, 23, 33)]


def multigrid(S, b):
    return on_new_and_known_patterns(lambda A: ss.linalg.cg(A, torch.from_numpy(b), rtol=RTOL, M="amg"), S)


def pyamg(S, b):
    import pyamg

    methods = pyamg.ruge_stuben_solver, pyamg.smoothed_aggregation_solver
    return [lambda method=method: method(S).solve(b, tol=RTOL, accel="cg") for method in methods]


def seconds(library, sides):
    name, A = poisson(sides)
    S = sp.csr_array((A.values().numpy(), A.col_indices().int().numpy(), A.crow_indices().int().numpy()), A.shape)
    calls = library(S, b := S @ np.random.default_rng(0).standard_normal(len(A)))
    for call in calls:
        x = call.call(*call.prepare()) if isinstance(call, Prepared) else call()
        if not np.linalg.norm(S @ np.asarray(x) - b) <= 2 * RTOL * np.linalg.norm(b):
            raise ArithmeticError(f"{name}: {library.__name__} missed the solution")
    return name, np.array(best_seconds(*calls, turns=1 if library in (superlu, pyamg) else 2))


def tables(run=measure.isolated):
    direct, iterated = [], []
    peers = [superlu, pardiso] if importlib.util.find_spec("pypardiso") else [superlu]
    for sides in DIRECT_GRIDS:
        name, ours = run(seconds, cholesky, sides)
        theirs = np.min([run(seconds, peer, sides)[1] for peer in peers], 0)
        direct.append([name, *np.column_stack([1e3 * ours, theirs / ours]).ravel().tolist()])
    for sides in MULTIGRID_GRIDS:
        name, ours = run(seconds, multigrid, sides)
        theirs = run(seconds, pyamg, sides)[1].min() if importlib.util.find_spec("pyamg") else np.nan
        iterated.append([name, *np.column_stack([1e3 * ours, theirs / ours]).ravel().tolist()])
    header = [cell for stage in STAGES for cell in (f"{stage}, ms", "Ratio")]
    return report.table(["Cholesky", *header], direct), report.table(["`cg` with `amg`", *header[:4]], iterated)


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    print(*tables(), sep="\n")
