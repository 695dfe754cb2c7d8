"""PyTorch's own thread pool, so that kernels obey its thread count and never compete with it."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

_is_forked = False
# Arguments that are C's already are passed several times as fast. None is 0, and bytes are their address.
_word = functools.cache(ctypes.c_int64)
_ONE = _word(1)


def _note_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that waits for them hangs."""
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def find_parallel_for() -> Callable[..., int] | None:
    """`torch_parallel_for(begin, end, grain, callback, context)`, of torch's stable C interface."""
    for library in Path(torch.__file__).parent.glob("lib/*torch_cpu.*"):
        if library.suffix in (".so", ".dylib", ".dll"):
            function = getattr(ctypes.CDLL(str(library)), "torch_parallel_for", None)
            if function is not None:
                return function  # type: ignore[no-any-return]
    warnings.warn(
        f"sparsum cannot find the thread pool of torch {torch.__version__}, so its CPU kernels use one thread: "
        "install torch from its official wheels",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def run_workers(workers: int, callback: ctypes.c_void_p, block: bytes) -> bool:
    """Run `callback(worker, _, block)` for each worker. False, with nothing done, if there is no pool."""
    if _is_forked or (parallel_for := find_parallel_for()) is None:
        return False
    if parallel_for(None, _word(workers), _ONE, callback, block):
        raise RuntimeError("PyTorch's thread pool failed to run a kernel: try torch.set_num_threads(1)")
    return True
