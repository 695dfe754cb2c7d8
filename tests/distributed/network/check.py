"""Run the distributed examples on three hosts made from network namespaces, then kill a host and cut a link."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hosts
from hosts import HOSTS

HERE = Path(__file__).resolve().parent
CASES = ["examples", "kill-product", "kill-save", "cut-product", "cut-save"]
# As docs/distributed.md states, a job has this long to end, after a kill or after its time limit.
ENDING_SECONDS = 30
START_SECONDS = 300
OLD_FILE = "%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2.5\n"


def torchrun(job):
    """A launcher on each host."""
    options = [f"--nnodes={len(HOSTS)}", f"--master-addr={HOSTS[0]}", "--master-port=29500"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *options]
    return [[*hosts.on(host), *launcher, f"--node-rank={rank}", *job] for rank, host in enumerate(HOSTS)]


def mpiexec(job):
    """MPICH's launcher, on the first host."""
    options = ["-launcher", "rsh", "-launcher-exec", HERE / "remote_shell", "-localhost", HOSTS[0]]
    launcher = [Path(sys.executable).with_name("mpiexec"), *options, "-hosts", ",".join(HOSTS), "-n", str(len(HOSTS))]
    return [[*hosts.on(HOSTS[0]), *launcher, sys.executable, *job]]


ENGINES = {"torch": torchrun, "mpi": mpiexec}


def environment(timeout):
    path = [HERE.parent / "ranks", HERE.parent, HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "OMP_NUM_THREADS": "1",
        "SPARSUM_BACKEND": "portable",
        "SPARSUM_TIMEOUT": str(timeout),
        "GLOO_SOCKET_IFNAME": "eth0",
        # MPI would otherwise find that the hosts can share memory.
        "UCX_TLS": "tcp,self",
        "FI_PROVIDER": "tcp",
    }


def wait_until(is_so, seconds, failure):
    start = time.monotonic()
    while not is_so():
        assert time.monotonic() - start < seconds, f"{failure} after {seconds} s"
        time.sleep(0.2)
    return time.monotonic() - start


def judge(fault, work, launchers, folder, timeout):
    def statuses():
        return [launcher.poll() for launcher in launchers]

    def has_ended():
        return None not in statuses() and not any(map(hosts.processes, HOSTS))

    if not fault:
        wait_until(has_ended, START_SECONDS, "still running")
        assert not any(statuses()), f"the launchers ended with {statuses()}"
        return "they print what the serial programs do"
    wait_until(lambda: (folder / "ready").exists() or any(statuses()), START_SECONDS, "not started")
    assert not any(statuses()), "the job failed before the fault"
    assert work != "save" or len(list((folder / "saved").iterdir())) == 2, "no draft lies beside the old file"
    {"kill": hosts.kill, "cut": hosts.cut}[fault](HOSTS[-1])
    (folder / "struck").touch()
    limit = ENDING_SECONDS + timeout * (fault == "cut")
    seconds = wait_until(has_ended, limit, "still running")
    assert all(statuses()), f"the launchers ended with {statuses()}"
    assert (folder / "saved" / "matrix.mtx").read_text() == OLD_FILE, "the old file has changed"
    return f"ended with an error in {seconds:.0f} s of the {limit} allowed"


def passes(engine, case, timeout):
    fault, _, work = case.rpartition("-")
    with tempfile.TemporaryDirectory() as name, open(Path(name, "output"), "a") as output:
        folder = Path(name)
        (folder / "saved").mkdir()
        (folder / "saved" / "matrix.mtx").write_text(OLD_FILE)
        launchers = [
            subprocess.Popen(
                command,
                env=environment(timeout) | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            for command in ENGINES[engine]([HERE / "job.py", work, folder])
        ]
        try:
            print(f"{engine} {case}: {judge(fault, work, launchers, folder, timeout)}", flush=True)
            return True
        except AssertionError as failure:
            left = [Path(f"/proc/{pid}/comm").read_text().strip() for host in HOSTS for pid in hosts.processes(host)]
            print(f"{(folder / 'output').read_text()}\n{engine} {case}: FAILED: {failure}. Left: {left}", flush=True)
            return False
        finally:
            for host in HOSTS:
                hosts.kill(host)
            for launcher in launchers:
                launcher.wait()
            hosts.reconnect(HOSTS[-1])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--delay-ms", type=int, default=2, help="from one host to another")
parser.add_argument("--timeout", type=int, default=20, help="the jobs' SPARSUM_TIMEOUT")
parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
options = parser.parse_args()

hosts.enter_own_namespaces()
hosts.build(options.delay_ms)
print(f"{len(HOSTS)} hosts, with {options.delay_ms} ms of delay", flush=True)
results = [passes(engine, case, options.timeout) for engine in options.engines for case in options.cases]
sys.exit(not all(results))
