"""What a communicator needs of MPI or torch.distributed, and which of them a job runs on."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist

from sparsum.distributed._envelope import Message
from sparsum.distributed._shutdown import set_guards

# How MPICH, Open MPI, MVAPICH, Slurm and PyTorch's launchers tell a process the size of its job.
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")


def _launched_as_several() -> str | None:
    """The variable that says so, with its value."""
    sizes = ((name, os.environ.get(name, "")) for name in _LAUNCHER_SIZES)
    return next((f"{name}={size}" for name, size in sizes if size.isdigit() and int(size) > 1), None)


if _launched_as_several():
    set_guards()  # Already now: a rank may fail before its first distributed call, while the others wait in theirs.


class Engine(Protocol):
    @property
    def handle(self) -> Any: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

    def wire(self, device: torch.device) -> torch.device:
        """Where messages about tensors on `device` must lie. Every rank asks before every exchange."""

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        """Start moving vectors of bytes to and from other ranks, in order, and return a function that waits."""

    def abandon(self) -> None:
        """This rank will post no more. See to it that none waits for it after it has exited."""


class LoneEngine:
    handle, rank, size = None, 0, 1

    def wire(self, device: torch.device) -> torch.device:
        return device

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        return lambda: None

    def abandon(self) -> None:
        """No other rank waits for this one."""


def engine_for(handle: Any, is_on_every_rank: bool = False) -> Engine:
    if dist.is_available() and isinstance(handle, dist.ProcessGroup):
        from sparsum.distributed._process_group import ProcessGroupEngine

        return ProcessGroupEngine(handle)
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(handle, mpi.Comm) and handle and not handle.Is_inter():
        from sparsum.distributed._mpi import MpiEngine

        if handle.Get_size() > 1:
            set_guards()
        return MpiEngine(handle, is_on_every_rank)
    raise TypeError(
        f"comm must be MPI_WORLD, or an mpi4py Comm or a ProcessGroup that includes this rank, not {handle!r}"
    )


def world_engine() -> Engine:
    if dist.is_available():
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            from sparsum.distributed._process_group import join_launched_job

            return join_launched_job()
        if dist.is_initialized():
            return engine_for(dist.group.WORLD)
    # Starting MPI is collective, so if it starts here, it does so on every rank.
    starts_mpi = "mpi4py.MPI" not in sys.modules
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second where it finds no MPI library.
        if launched := _launched_as_several():
            raise ImportError(
                f"this job was started with several ranks ({launched}), but mpi4py cannot be imported: "
                "install mpi4py (sparsum's `mpi` extra) and an MPI library, such as `pip install mpich`, "
                "or call torch.distributed.init_process_group first"
            ) from error
        return LoneEngine()
    if MPI.COMM_WORLD.Get_size() == 1 and (launched := _launched_as_several()):
        raise RuntimeError(
            f"this job was started with several ranks ({launched}), but MPI sees one, so each would do all the work: "
            "use the mpiexec of the MPI library that mpi4py loads, or srun with the --mpi= that suits it, or call "
            "torch.distributed.init_process_group first. For tasks that are independent, pass comm=MPI.COMM_SELF"
        )
    return engine_for(MPI.COMM_WORLD, starts_mpi)


def may_be_world(handle: Any) -> bool:
    """Told without starting the world, which ranks outside `handle` may never use."""
    if dist.is_available() and isinstance(handle, dist.ProcessGroup):
        return handle is dist.group.WORLD
    return (mpi := sys.modules.get("mpi4py.MPI")) is not None and handle == mpi.COMM_WORLD
