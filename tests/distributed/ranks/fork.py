"""`fork.py RANKS SCRIPT ARGUMENTS [+ ARGUMENTS]...` runs a job for each list of arguments, and imports only once.

It sets ranks up as torchrun does, but ends none when another fails.
"""

import itertools
import os
import runpy
import signal
import socket
import sys

import torch.distributed as dist

import sparsum.distributed  # noqa: F401


def run_job(size, argv):
    """Whether a rank failed. The store has threads, so it gets a process of its own too."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    os.environ |= {"MASTER_ADDR": host, "MASTER_PORT": str(port), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"TORCHELASTIC_RUN_ID": "fork", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    if not (server := os.fork()):
        _store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        signal.pause()
    listener.close()
    ranks = []
    for rank in range(int(size)):
        if not (child := os.fork()):
            os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
            sys.argv = argv
            runpy.run_path(argv[0], run_name="__main__")
            sys.exit()
        ranks.append(child)
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    statuses = [os.waitpid(child, 0)[1] for child in ranks]
    os.kill(server, signal.SIGKILL)
    return any(statuses)


os.setpgid(0, 0)  # So that one signal reaches every child, and nothing else.
size, script, *words = sys.argv[1:]
jobs = [list(job) for is_mark, job in itertools.groupby(words, lambda word: word == "+") if not is_mark] or [[]]
failures = []
for arguments in jobs:
    failures.append(run_job(size, [script, *arguments]))
    print(f"job ended with {failures[-1]:d}", flush=True)
os._exit(any(failures))
