"""Kernels: bare arrays in, bare arrays out, behind the one interface of `backend.Backend`.

Kernels trust their input: index arrays are contiguous, canonical and in range. `ptr` holds row pointers, and `idx`
the column of each entry.
"""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from sparsum._kernels.backend import Backend, PortableBackend
from sparsum._torch import dispatch_modes, transforms_active

BACKENDS = ("portable", "cpu", "cuda")
PLAIN = (Tensor, torch.nn.Parameter)
PORTABLE: Backend = PortableBackend()
# Importing Numba takes as long as plain torch does for about this many small structural steps.
FEW_ENTRIES, FEW_CALLS = 4096, 1000

forced = os.environ.get("SPARSUM_BACKEND") or None
_is_interpreting = os.environ.get("TRITON_INTERPRET") == "1"
_cpu: Backend | None = None
_small_calls = itertools.count()


def _numba() -> Backend:
    global _cpu
    if _cpu is None:
        from sparsum._kernels.cpu import CpuBackend

        _cpu = CpuBackend()
    return _cpu


@functools.cache
def _triton() -> Backend:
    """The Triton back end if it can run here, and otherwise the portable one."""
    if torch.version.hip:  # ROCm's tensors report `is_cuda`, but the kernels' warps and options are NVIDIA's.
        return PORTABLE
    try:
        from sparsum._kernels.cuda import CudaBackend, launch

        launch.require_tools()
    except Exception as error:  # Triton reports a missing tool in many ways, even by assertion.
        warnings.warn(
            f"sparsum's GPU kernels cannot run ({error}), so slower ones in plain torch are used. They need "
            "Triton 3.6 or later, from pip install 'sparsum[cuda]', and a C compiler with Python's headers",
            RuntimeWarning,
            stacklevel=2,
        )
        return PORTABLE
    return CudaBackend()


def backend_for(tensor: Tensor, entries: int = FEW_ENTRIES) -> Backend:
    """The back end for arrays on `tensor`'s device. Pass `entries` where every back end gives the same bits."""
    # Under a torch.func transform or a dispatch mode, new arrays may be wrappers with no memory to point at.
    if type(tensor) not in PLAIN or transforms_active() or dispatch_modes():
        return PORTABLE
    if not tensor.is_cpu:
        return _triton() if tensor.is_cuda and forced in (None, "cuda") else PORTABLE
    if forced is None:
        return _cpu or (PORTABLE if entries < FEW_ENTRIES and next(_small_calls) < FEW_CALLS else _numba())
    if forced not in BACKENDS:
        raise ValueError(f"SPARSUM_BACKEND is {forced!r}: set it to one of {', '.join(BACKENDS)}, or unset it")
    # Only Triton's interpreter can read the host's memory.
    return PORTABLE if forced == "portable" else _triton() if forced == "cuda" and _is_interpreting else _numba()


@contextlib.contextmanager
def forcing(strategy: str | None) -> Iterator[None]:
    """Use one of a back end's `strategies` meanwhile, whatever the rows are like."""
    if strategy is None:
        yield
        return
    from sparsum._kernels.cuda import schedule

    before, schedule.forced = schedule.forced, strategy
    try:
        yield
    finally:
        schedule.forced = before


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Compile each of the CPU's kernels at its first call meanwhile, however small that is."""
    from sparsum._kernels.cpu.runtime.variants import compiling_everything

    _numba()
    with compiling_everything():
        yield


def cache_folder() -> Path:
    """Where compiled kernels are kept. It raises if they cannot be."""
    from sparsum._kernels.cpu.runtime.cache import writable_folder

    return writable_folder()
