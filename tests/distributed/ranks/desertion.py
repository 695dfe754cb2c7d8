"""The last rank parts from the others, in the way that the argument names. None may go on."""

import os
import signal
import sys
import time
from contextlib import suppress

import torch

import sparsum.distributed as sd
from sparsum.distributed._halo import Halo

TIMEOUT = 4
IN_A_PRODUCT = {
    "raises": lambda *_: 1 / 0,
    "exits": lambda *_: sys.exit(3),
    "falls silent": lambda *_: (time.sleep(2 * TIMEOUT), sys.exit(3)),
    "is killed": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
}


def before_the_world_has_communicated(way):
    world, comm = sd.MPI_WORLD, None
    if way == "raises before MPI starts":
        print("parting", flush=True)
        1 / (os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0")
    if way in ("exits from its own MPI program", "exits from another comm"):
        from mpi4py import MPI

        world = MPI.COMM_WORLD
    if way == "exits from another comm":
        comm = world.Dup()
        sd.array([1, 2], split=0, comm=comm).sum()
    if world.rank == 1:
        print("parting", flush=True)
        sys.exit(0)
    sd.array([1, 2], split=0, comm=comm).sum()


def in_a_product(way):
    n = 2 * sd.MPI_WORLD.size
    A, x = sd.sparse_csr_matrix(torch.ones(n, n), split=0), sd.array(torch.ones(n), split=0)
    x = A @ x
    print("parting", flush=True)
    is_last = sd.MPI_WORLD.rank == sd.MPI_WORLD.size - 1
    if way == "catches an error":
        # The last rank takes another branch, whose message has the size that the others expect.
        with suppress(RuntimeError):
            A @ (x if is_last else 2 * x)
            print("went on")
    elif is_last:
        Halo.owned_product = IN_A_PRODUCT[way]
    (A @ (A @ x)).sum()


def run(way):
    if way == "falls silent":
        os.environ["SPARSUM_TIMEOUT"] = str(TIMEOUT)
    (in_a_product if way in (*IN_A_PRODUCT, "catches an error") else before_the_world_has_communicated)(way)
    print("went on")


if __name__ == "__main__":
    run(sys.argv[1])
