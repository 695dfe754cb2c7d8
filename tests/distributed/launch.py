"""Real ranks on loopback, under either engine, with a time limit."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
# "torch" is torch.distributed on forked ranks, which start several times as fast as those of "torchrun".
ENGINES = ["mpi", "torch"]
SECONDS = 400


def launcher(engine, ranks):
    if engine == "mpi":
        return [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable]
    if engine == "torch":
        return [sys.executable, TESTS / "ranks" / "fork.py", str(ranks)]
    if engine == "torchrun":
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
    return [sys.executable]


def launch(engine, ranks, script, *arguments, backend="portable"):
    """The job's exit status and output. The portable back end spares each rank the compiler."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "SPARSUM_BACKEND": backend,
    }
    command = [*launcher(engine, ranks), script, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        if sys.platform == "linux":
            # gloo's thread spins for a lock whose holder it has just pre-empted. With few cores that is most of a job.
            os.sched_setscheduler(job.pid, os.SCHED_BATCH, os.sched_param(0))
        try:
            output = job.communicate(timeout=SECONDS)[0]
        finally:
            job.terminate()  # Each launcher then ends its ranks.
    return job.returncode, output
