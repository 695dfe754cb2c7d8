"""Multigrid and MTTKRP on several ranks, one thread a rank. Each job starts its own MPI ranks, and needs Linux."""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from distributed import PROJECTED_RANKS, WORLD, meet, report
from scipy.optimize import nnls

import sparsum as ss
import sparsum.distributed as sd
from sparsum._cli.timing import Prepared, best_seconds

ROUNDS, RTOL = 5, 1e-8
# MTTKRP's factors have this many columns, and its tensor this many entries for each of the grid's unknowns.
FACTOR_COLUMNS, ENTRIES_EACH = 16, 8
# Enough for several levels, so that a solve on it loads every kernel.
WARMING_SIDE = 120


def poisson(side, comm=None):
    """The five-point Laplacian and a right-hand side. Each rank makes its own rows."""
    rank, size = (WORLD.rank, WORLD.size) if comm is None else (comm.Get_rank(), comm.Get_size())
    rows = torch.arange(side**2 * rank // size, side**2 * (rank + 1) // size, dtype=torch.int32)[:, None]
    columns = rows + torch.tensor([-side, -1, 0, 1, side], dtype=torch.int32)
    inside = (columns >= 0) & (columns < side**2) & ((columns % side - rows % side).abs() <= 1)
    pointers = torch.nn.functional.pad(inside.sum(1).cumsum(0), (1, 0))
    values = torch.tensor([-1, -1, 4, -1, -1], dtype=torch.float64).expand(columns.shape)[inside]
    block = ss.csr_tensor(pointers, columns[inside], values, (len(rows), side**2))
    b = torch.ones(len(rows), dtype=torch.float64)
    return sd.sparse_csr_matrix(block, is_split=0, comm=comm), sd.array(b, is_split=0, comm=comm)


def solve(A, b):
    return ss.linalg.cg(A, b, rtol=RTOL, M="amg")


def speed_on_ranks(side):
    from mpi4py import MPI

    def timed(name, operation, operands_on):
        def prepared(comm):
            def takes_part():
                return comm is None or WORLD.rank == 0

            def fresh_operands():
                operands = operands_on(comm) if takes_part() else ()
                meet()
                return operands

            def call(*operands):
                if takes_part():
                    operation(*operands)
                if comm is None:
                    MPI.COMM_WORLD.Barrier()

            return Prepared(call, fresh_operands)

        one, two = best_seconds(prepared(MPI.COMM_SELF), prepared(None), turns=ROUNDS, repeat=False)
        if WORLD.rank == 0:
            print(f"| {name} | {1e3 * one:.3g} | {1e3 * two:.3g} | {one / two:.2f} |")

    # A new matrix each time, so that no set-up finds the patterns of an earlier one.
    timed(f"`cg` with `amg`, {side**2:,} unknowns, set-up included", solve, lambda comm: poisson(side, comm))

    torch.manual_seed(0)
    shape, entries = (10 * side,) * 3, ENTRIES_EACH * side**2
    whole = ss.coo_tensor(torch.randint(shape[0], (3, entries)), torch.rand(entries), shape)
    B, C = torch.rand(2, shape[0], FACTOR_COLUMNS)
    tensors = [sd.sparse_coo_tensor(whole, split=0, comm=comm) for comm in (None, MPI.COMM_SELF)]
    timed(
        f"MTTKRP, {whole.nnz:,} entries, {FACTOR_COLUMNS} columns",
        lambda T: torch.einsum("ijk,jr,kr->ir", T, B, C),
        lambda comm: [tensors[comm is not None]],
    )


def memory_on_ranks(side):
    def status(field):
        return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(field)) * 1024

    best_seconds(lambda: solve(*poisson(WARMING_SIDE)), turns=1, repeat=False)  # This waits for the compiler.
    idle = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Forgets this process's peak so far, which may be the compiler's.
    solve(*poisson(side))
    report(sd.array([status("VmHWM") - idle], is_split=0).amax().item())


def traffic_on_ranks(side):
    def sent(work):
        before = torch.tensor([[WORLD._sent_bytes, WORLD._sent_messages]])
        result = work()
        counts = torch.tensor([[WORLD._sent_bytes, WORLD._sent_messages]]) - before
        return result, sd.array(counts, is_split=0).amax(0).tolist()

    (A, b), steps = poisson(side), []
    M, set_up = sent(lambda: ss.linalg.amg(A))
    ss.linalg.cg(A, b, rtol=RTOL, M=M, callback=lambda _: steps.append(None))
    report([len(steps), set_up, sent(lambda: M @ b)[1]])


def on_ranks(ranks, job, side):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable]
    command = [*launcher, __file__, f"--side={side}", f"--on-a-rank={job.__name__}"]
    return subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)


def speed(options):
    print("| Job | One rank, ms | Two ranks, ms | Ratio |", "|---" * 4 + "|", sep="\n")
    print(on_ranks(2, speed_on_ranks, options.side))


def memory(options):
    one, four = (json.loads(on_ranks(ranks, memory_on_ranks, options.side)) for ranks in (1, 4))
    print("| Job | Peak on one rank, MB | Highest of four ranks, MB | Share |", "|---" * 4 + "|", sep="\n")
    print(f"| `cg` with `amg` | {one / 1e6:.0f} | {four / 1e6:.0f} | {four / one:.0%} |\n")


def traffic(options):
    """The busiest rank's bytes and messages.

    The projection is for blocks as large as in the last count, so that a rank keeps two neighbours, and for as many
    levels. Each sum over the ranks then takes a message for each doubling, and each plan one for each rank.
    """

    def show(label, iterations, *counts):
        print(f"| {label} | {iterations} |", *(f"{size:,} in {messages:,} |" for size, messages in counts))

    print("| Ranks | Iterations | Set-up | One cycle |", "|---" * 4 + "|", sep="\n")
    counted = {}
    for ranks in (1 << power for power in range(options.most_ranks.bit_length())):
        iterations, *counted[ranks] = json.loads(on_ranks(ranks, traffic_on_ranks, options.side))
        show(ranks, iterations, *counted[ranks])
    if options.most_ranks >= 16:  # From four ranks up, some rank has two neighbours.
        sizes = list(counted)[-3:]
        terms = np.array([[1, math.log2(n), n] for n in (*sizes, PROJECTED_RANKS)])

        def projected(counts, count):
            """By the first `count` terms, of which none may be negative."""
            return [round(terms[-1, :count] @ nnls(terms[:-1, :count], column)[0]) for column in counts.T]

        set_up, cycle = np.array([counted[n] for n in sizes], float).swapaxes(0, 1)
        # A cycle makes no plans, so it has no term in the number of ranks.
        show(f"{PROJECTED_RANKS:,}, a projection", "", projected(set_up, 3), projected(cycle, 2))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (speed, memory, traffic)}
    on_a_rank = {job.__name__: job for job in (speed_on_ranks, memory_on_ranks, traffic_on_ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=jobs, action="append", help="by default, all")
    parser.add_argument("--side", type=int, default=1000, help="of the grid")
    parser.add_argument("--most-ranks", type=int, default=16, help="on which traffic is counted")
    parser.add_argument("--on-a-rank", choices=on_a_rank, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_a_rank:
        on_a_rank[options.on_a_rank](options.side)
    else:
        for name in options.job or jobs:
            jobs[name](options)
