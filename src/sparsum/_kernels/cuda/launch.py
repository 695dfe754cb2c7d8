"""Starting a Triton kernel on its operands' device, and whether that can be done at all."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

OLDEST_TRITON = (3, 6)
WARP = 32
# Sixteen such programs fill a multiprocessor, and the rows of one wait only for each other.
WARPS = 4
THREADS = WARP * WARPS
# Given no limit on registers, ptxas sometimes spills one to reach a round number. No kernel needs this many.
OPTIONS = {"num_warps": WARPS, "maxnreg": 128, "enable_fp_fusion": True}

is_interpreted: bool = triton.knobs.runtime.interpret


def require_tools() -> None:
    """Raise whatever would stop the first launch."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        raise RuntimeError(f"Triton {triton.__version__} is too old")
    if is_interpreted:
        return
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
        raise RuntimeError(f"there is no C compiler named {' or '.join(compilers)}")
    # This builds Triton's binding to the driver, which also needs Python's headers and libcuda.
    triton.runtime.driver.active.get_current_target()


class Launch:
    """A kernel with all but its first arguments, which on every call are arrays of the same types and alignment.

    Triton takes longer to find the variant that a call needs than most kernels take to run, so it is asked once.
    """

    def __init__(self, kernel: Any, programs: int, *fixed: Any) -> None:
        # One axis, because a grid's others end at 65,535.
        self.kernel, self.grid, self.fixed = kernel, (programs, 1, 1), fixed
        self._start: Callable[..., None] | None = None

    def __call__(self, out: Tensor, *arrays: Any) -> None:
        """Triton uses the current stream of the current device, wherever its arguments lie."""
        if out.is_cuda and out.get_device() != torch.cuda.current_device():
            with torch.cuda.device(out.device):
                return self(out, *arrays)
        if self._start is not None:
            return self._start(out, *arrays, *self.fixed)
        compiled = self.kernel[self.grid](out, *arrays, *self.fixed, **OPTIONS)
        self._start = None if is_interpreted else compiled[self.grid]
