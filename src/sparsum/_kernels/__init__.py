"""Kernels: bare arrays in, bare arrays out, with one signature on every back end.

The portable back end states each kernel's contract. Kernels trust their input: index arrays are contiguous,
canonical and in range. `ptr` holds row pointers, and `idx` the column of each entry.
"""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch
from torch import Tensor

from sparsum._kernels import portable

BACKENDS = ("portable", "cpu", "cuda")
PLAIN = (Tensor, torch.nn.Parameter)
# On fewer entries than this, a structural kernel is no faster than the few torch calls that do its job,
# and those need no compiler.
FEW_ENTRIES = 4096

forced = os.environ.get("SPARSUM_BACKEND") or None
_is_interpreting = os.environ.get("TRITON_INTERPRET") == "1"
_loaded: dict[str, ModuleType] = {"portable": portable}
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack


def _load(name: str) -> ModuleType:
    if name not in BACKENDS:
        raise ValueError(f"SPARSUM_BACKEND is {name!r}: set it to one of {', '.join(BACKENDS)}, or unset it")
    _loaded[name] = importlib.import_module(f"{__name__}.{name}")
    return _loaded[name]


@functools.cache
def _triton() -> ModuleType:
    """The Triton back end if it can run here, and otherwise the portable one."""
    if torch.version.hip:  # ROCm's tensors report `is_cuda`, but the kernels' warps and options are NVIDIA's.
        return portable
    try:
        backend = _load("cuda")
        backend.launch.require_tools()
    except Exception as error:  # Triton reports a missing tool in many ways, even by assertion.
        warnings.warn(
            f"sparsum's GPU kernels cannot run ({error}), so slower ones in plain torch are used. They need "
            "Triton 3.6 or later, from pip install 'sparsum[cuda]', and a C compiler with Python's headers",
            RuntimeWarning,
            stacklevel=2,
        )
        return portable
    return backend


def backend_for(tensor: Tensor, entries: int = FEW_ENTRIES) -> ModuleType:
    """The back end for arrays on `tensor`'s device. Pass `entries` where every back end gives the same bits."""
    # Under a torch.func transform or a dispatch mode, new arrays may be wrappers with no memory to point at.
    if type(tensor) not in PLAIN or _transforms_active() or _dispatch_modes():
        return portable
    if not tensor.is_cpu:
        return _triton() if tensor.is_cuda and forced in (None, "cuda") else portable
    if forced == "cuda":
        # Only Triton's interpreter can read the host's memory.
        return _triton() if _is_interpreting else _load("cpu")
    name = forced or ("cpu" if entries >= FEW_ENTRIES else "portable")
    return _loaded.get(name) or _load(name)
