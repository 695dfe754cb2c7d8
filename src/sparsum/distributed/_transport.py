"""What a communicator needs of MPI or torch.distributed, and which of them a job runs on."""

import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from sparsum.distributed._shutdown import set_guards

# How MPICH, Open MPI and Slurm tell a process the size of its job.
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _is_one_of_several() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in _LAUNCHER_SIZES)


if _is_one_of_several():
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

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> Callable[[], None]:
        """Start moving vectors of bytes to and from other ranks, in order, and return a function that waits."""


class LoneEngine:
    handle, rank, size = None, 0, 1

    def wire(self, device: torch.device) -> torch.device:
        return device

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> Callable[[], None]:
        return lambda: None


def engine_for(handle: Any) -> Engine:
    if dist.is_available() and isinstance(handle, dist.ProcessGroup):
        from sparsum.distributed._process_group import ProcessGroupEngine

        return ProcessGroupEngine(handle)
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(handle, mpi.Comm) and handle and not handle.Is_inter():
        from sparsum.distributed._mpi import MpiEngine

        if handle.Get_size() > 1:
            set_guards()
        return MpiEngine(handle)
    raise TypeError(
        f"comm must be MPI_WORLD, or an mpi4py Comm or a ProcessGroup that includes this rank, not {handle!r}"
    )


def world_engine() -> Engine:
    if dist.is_available():
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            from sparsum.distributed._process_group import join_launched_job

            join_launched_job()
        if dist.is_initialized():
            return engine_for(dist.group.WORLD)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second where it finds no MPI library.
        if _is_one_of_several():
            raise ImportError(
                "this job was started with several MPI ranks, but mpi4py cannot be imported: "
                "install mpi4py (sparsum's `mpi` extra) and an MPI library, such as `pip install mpich`"
            ) from error
        return LoneEngine()
    return engine_for(MPI.COMM_WORLD)
