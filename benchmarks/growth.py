"""How the time and the memory of each operation grow with the matrix. Memory is the peak beyond the operands."""

import math

import torch
from solvers import poisson
from suite import libraries, matrices, measure, report
from suite.cases import cases

import sparsum as ss
from sparsum._cli.timing import Prepared, best_seconds

FACTOR = 10
# The stencil that is factored has this share of the entries.
FACTORED_SHARE = 0.25


def costs(kind, entries):
    library, found = libraries.sparsum(), {}
    for title, case in cases(matrices.tidy(matrices.GENERATED[kind](entries))):
        seconds = case.seconds(library)
        found[title] = seconds, measure.peak_bytes(library.operations[case.operation], *case.converted(library))
    return found


def on_new_copies(S, calls):
    """No cache counts."""
    found = {}
    for title, call in calls.items():
        (seconds,) = best_seconds(Prepared(call, lambda: [ss.asarray(S.copy())]), turns=2)
        found[title] = seconds, measure.peak_bytes(call, ss.asarray(S.copy()))
    return found


def indexing(kind, entries):
    S = matrices.tidy(matrices.GENERATED[kind](entries))
    tenth = torch.randperm(min(S.shape))[::10]
    calls = {"A tenth of the rows": lambda A: A[tenth], "A tenth of the columns": lambda A: A[:, tenth]}
    return on_new_copies(S, calls | {"`diagonal`": lambda A: A.diagonal()})


def solving(_, entries):
    S = poisson([math.isqrt(int(FACTORED_SHARE * entries / 5))] * 2)[1].to_scipy()
    b = torch.ones(S.shape[0], dtype=torch.float64)
    calls = {"Cholesky": lambda A: ss.linalg.solve(A, b), "Multigrid": lambda A: ss.linalg.cg(A, b, rtol=1e-8, M="amg")}
    return on_new_copies(S, calls)


def growth():
    rows = []
    for job, kind in [(costs, "stencil"), (costs, "uniform"), (indexing, "uniform"), (solving, "Poisson")]:
        small, large = (measure.isolated(job, kind, matrices.ENTRIES * times) for times in (1, FACTOR))
        for title, (seconds, peak) in large.items():
            before, peak_before = small[title]
            rows.append([title, kind, 1e3 * before, 1e3 * seconds, peak_before / 1e6, peak / 1e6])
    return report.table(["Operation", "Matrix", "ms", f"ms at {FACTOR}x", "MB", f"MB at {FACTOR}x"], rows)


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    print(growth())
