"""Ends an MPI job whose ranks have parted ways, where mpiexec would wait for ever. torchrun sees to that itself."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def _mpi_is_running() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1


def _report_and_abort(report: Callable[..., Any], *exception: Any) -> None:
    try:
        report(*exception)
    finally:
        # MPICH's launcher overlooks a rank that ends before it has joined the job.
        if os.environ.get("PMI_SIZE", "1") != "1" and not (dist.is_available() and dist.is_initialized()):
            with contextlib.suppress(ImportError, RuntimeError):
                from mpi4py import MPI  # noqa: F401
        if _mpi_is_running():
            from sparsum.distributed._mpi import abort

            abort()


def _leave() -> None:
    if _mpi_is_running():
        from sparsum.distributed._mpi import leave

        leave()


def set_guards() -> None:
    """Calling this again takes in an exception hook that the program has set since."""
    if getattr(sys.excepthook, "func", None) is not _report_and_abort:
        sys.excepthook = functools.partial(_report_and_abort, sys.excepthook)
    atexit.unregister(_leave)
    atexit.register(_leave)
