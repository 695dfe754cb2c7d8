"""Under mpiexec, the second rank leaves before it has communicated on the world, as the argument says."""

import os
import sys

import sparsum.distributed as sd

comm = None
if sys.argv[1] == "exits from another communicator":
    from mpi4py import MPI

    comm = MPI.COMM_WORLD.Dup()
    sd.array([1, 2], split=0, comm=comm).sum()
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    print("leaving", flush=True)
    raise SystemExit(3) if comm else ZeroDivisionError
sd.array([1, 2], split=0, comm=comm).sum()
print("went on")
