"""A GCN's training step on two ranks, against another version: `python benchmarks/distributed_step.py OTHER_SRC`.

OTHER_SRC is the folder that holds the other version's `sparsum` package. The versions take turns, under both launchers.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

# Nodes, features, hidden width and steps. The first is Cora's size, where a step is mostly latency.
SIZES = {"small": (2708, 1433, 16, 200), "wide": (5000, 512, 512, 20), "large": (100_000, 64, 64, 10)}
DEGREE, CLASSES, ROUNDS = 8, 7, 3
LAUNCHERS = {
    "MPI": [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable],
    "gloo": [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ],
}


def step_seconds(nodes, features, hidden, steps):
    import torch
    import torch.nn.functional as F

    import sparsum as ss
    import sparsum.distributed as sd

    torch.manual_seed(0)
    A = sd.sparse_csr_matrix(ss.random((nodes, nodes), density=DEGREE / nodes), split=0)
    X, labels = sd.array(torch.randn(nodes, features), split=0), sd.array(torch.randint(CLASSES, (nodes,)), split=0)
    first, second = torch.nn.Linear(features, hidden), torch.nn.Linear(hidden, CLASSES)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(A @ second(F.relu(A @ first(X))), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return sd.array([statistics.median(times)], is_split=0).amax().item(), sd.MPI_WORLD.rank


def measured(launcher, source):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(source)}
    return json.loads(subprocess.check_output([*launcher, __file__, "--rank"], env=environment, text=True))


def compare(other):
    print("| Median step, ms | Other | This | Other over this |", "|---" * 4 + "|", sep="\n")
    for engine, launcher in LAUNCHERS.items():
        rounds = [
            [measured(launcher, src) for src in (other, Path(__file__).parent.parent / "src")] for _ in range(ROUNDS)
        ]
        for size in SIZES:
            theirs, ours = (min(turn[size] for turn in side) for side in zip(*rounds, strict=True))
            print(f"| {engine}, {size} | {1e3 * theirs:.3g} | {1e3 * ours:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--rank"]:
        found = {name: step_seconds(*size) for name, size in SIZES.items()}
        if found["small"][1] == 0:
            print(json.dumps({name: seconds for name, (seconds, _) in found.items()}))
    elif len(sys.argv) == 2 and Path(sys.argv[1], "sparsum").is_dir():
        compare(Path(sys.argv[1]).resolve())
    else:
        sys.exit(__doc__)
