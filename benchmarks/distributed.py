"""Speed, memory and traffic of distributed matrices, one thread a rank: `python benchmarks/distributed.py [JOB...]`.

The jobs are speed, memory and traffic. Each starts its own MPI ranks, and needs Linux.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import sparsum as ss
import sparsum.distributed as sd
from sparsum._cli.timing import Prepared, best_seconds

SIDE, COLUMNS, ROUNDS = 2000, 16, 15
SUM_SIZE, SPARSITIES = 25_000, (0.99, 0.999, 0.9999, 0.99999)
RANDOM_ROWS, RANDOM_ROW_LENGTH = 1 << 20, 8
PROJECTED_RANKS = 1024
WORLD = sd.MPI_WORLD


def grid_rows(start=0, stop=SIDE**2):
    """Rows of the five-point stencil."""
    rows = torch.arange(start, stop)[:, None]
    columns = rows + torch.tensor([-SIDE, -1, 0, 1, SIDE])
    inside = (columns >= 0) & (columns < SIDE**2) & ((columns % SIDE - rows % SIDE).abs() <= 1)
    pointers = torch.nn.functional.pad(inside.sum(1).cumsum(0), (1, 0))
    return ss.csr_tensor(pointers, columns[inside], torch.rand(int(pointers[-1])), (stop - start, SIDE**2))


def random_rows(start, stop):
    return ss.random((stop - start, RANDOM_ROWS), density=RANDOM_ROW_LENGTH / RANDOM_ROWS)


def meet():
    """A barrier at which a rank sleeps, so that the one being timed has the machine."""
    from mpi4py import MPI

    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def timed(name, operation, whole):
    """The best time of the serial call on one and two threads, of one rank, and of two ranks, taking turns."""
    from mpi4py import MPI

    def distributed(comm):
        build = [sd.sparse_csr_matrix if isinstance(x, ss.SparseTensor) else sd.array for x in whole]
        return [make(x, split=0, comm=comm) for make, x in zip(build, whole, strict=True)]

    alone = distributed(MPI.COMM_SELF) if WORLD.rank == 0 else None
    sides = {"serial": (1, whole), "2 threads": (2, whole), "1 rank": (1, alone), "2 ranks": (1, distributed(None))}

    def prepared(side, threads, operands):
        def call():
            if side == "2 ranks" or WORLD.rank == 0:
                operation(*operands)
            if side == "2 ranks":
                MPI.COMM_WORLD.Barrier()

        def wake_the_cores():
            torch.set_num_threads(threads)
            meet()
            call()
            return ()

        return Prepared(call, wake_the_cores)

    calls = (prepared(side, *setting) for side, setting in sides.items())
    serial, threads, one, two = best_seconds(*calls, turns=ROUNDS, repeat=False)
    if WORLD.rank == 0:
        print(f"| {name} | {1e3 * serial:.3g} | {serial / one:.2f} | {serial / two:.2f} | {threads / two:.2f} |")


def speed_on_ranks():
    torch.manual_seed(0)
    A, X = grid_rows(), torch.rand(SIDE**2, COLUMNS)
    timed(f"Grid `A @ X`, {COLUMNS} columns", lambda A, X: A @ X, [A, X])
    timed("Grid `A.T @ X`", lambda A, X: A.T @ X, [A, X])
    timed("Grid `A @ x`", lambda A, x: A @ x, [A, torch.rand(SIDE**2)])
    timed("Grid `A @ A`", lambda A: A @ A, [A])
    timed("Random `A @ X`", lambda A, X: A @ X, [random_rows(0, RANDOM_ROWS), X[:RANDOM_ROWS]])
    del A, X
    timed("`A + A`, dense", lambda A: A + A, [torch.ones(1, 1).expand(SUM_SIZE, SUM_SIZE).contiguous()])
    for sparsity in SPARSITIES:
        timed(f"`A + A`, sparsity {sparsity}", lambda A: A + A, [ss.random((SUM_SIZE,) * 2, density=1 - sparsity)])


def memory_on_ranks(small, large):
    def status(field):
        return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(field)) * 1024

    def load_and_multiply(path):
        A = sd.load(path, dtype=torch.float32)
        return A @ sd.array(torch.rand(A.lshape[0], COLUMNS), is_split=0)

    load_and_multiply(small)  # An idle process has its libraries and kernels loaded.
    idle = status("VmRSS")
    load_and_multiply(large)
    report(sd.array([status("VmHWM") - idle], is_split=0).amax().item())


def traffic_on_ranks():
    def sent(work):
        before = torch.tensor([[WORLD._sent_bytes, WORLD._sent_messages]])
        work()
        return sd.array(torch.tensor([[WORLD._sent_bytes, WORLD._sent_messages]]) - before, is_split=0).amax(0).tolist()

    def product(rows_of, n):
        start, stop = (n * rank // WORLD.size for rank in (WORLD.rank, WORLD.rank + 1))
        A = sd.sparse_csr_matrix(rows_of(start, stop), is_split=0)
        X = sd.array(torch.rand(stop - start, COLUMNS), is_split=0)
        first, later = sent(lambda: A @ X), sent(lambda: A @ X)
        return later, [both - once for both, once in zip(first, later, strict=True)], sent(X.sum)

    torch.manual_seed(WORLD.rank)
    grid, plan, total = product(grid_rows, SIDE**2)
    report([grid, product(random_rows, RANDOM_ROWS)[0], plan, total])


def report(result):
    if WORLD.rank == 0:
        print(json.dumps(result))


def on_ranks(ranks, job, *arguments):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, __file__, job.__name__]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output([*command, *arguments], env=environment, text=True)


def speed():
    print("| Product or sum | Serial, ms | Ratio, one rank | Two ranks | Two ranks, against two threads |")
    print("|---" * 5 + "|", on_ranks(2, speed_on_ranks), sep="\n")


def memory():
    print("| File | Peak on one rank, MB | Highest of four ranks, MB | Share |", "|---" * 4 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".mtx", ".npz"):
            small, large = Path(folder, "small" + suffix), Path(folder, "large" + suffix)
            ss.io.save(small, grid_rows(0, 20 * SIDE)[:, : 20 * SIDE])
            ss.io.save(large, grid_rows())
            one, four = (json.loads(on_ranks(ranks, memory_on_ranks, small, large)) for ranks in (1, 4))
            print(f"| `{suffix}` | {one / 1e6:.0f} | {four / 1e6:.0f} | {four / one:.0%} |")
    print()


def expected_traffic(ranks):
    """The busiest rank's bytes and messages, by the formulas that the counts are checked against."""
    neighbours, row, block = min(ranks - 1, 2), 4 * COLUMNS, RANDOM_ROWS / ranks
    wanted = (RANDOM_ROWS - block) * (1 - math.exp(-RANDOM_ROW_LENGTH / ranks))
    levels = (ranks - 1).bit_length()
    plan = [8 * (ranks - 1) + 8 * SIDE * neighbours, ranks - 1 + neighbours]
    return [[SIDE * row * neighbours, neighbours], [round(wanted * row), ranks - 1], plan, [4 * levels, levels]]


def traffic():
    def show(label, counts):
        print(f"| {label} |", *(f"{size:,} in {messages:,} |" for size, messages in counts))

    print("| Ranks | Grid `A @ X` | Random `A @ X` | The grid's plan, once | `X.sum()` |", "|---" * 5 + "|", sep="\n")
    for ranks in (2, 4, 8, 16):
        counts = json.loads(on_ranks(ranks, traffic_on_ranks))
        show(ranks, counts)
        torch.testing.assert_close(torch.tensor(counts), torch.tensor(expected_traffic(ranks)), rtol=0.01, atol=0)
    show(f"{PROJECTED_RANKS:,}, a projection", expected_traffic(PROJECTED_RANKS))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (speed, memory, traffic)}
    on_a_rank = {job.__name__: job for job in (speed_on_ranks, memory_on_ranks, traffic_on_ranks)}
    names = sys.argv[1:] or list(jobs)
    if names[0] in on_a_rank:
        on_a_rank[names[0]](*names[1:])
    elif set(names) <= set(jobs):
        for name in names:
            jobs[name]()
    else:
        sys.exit(__doc__)
