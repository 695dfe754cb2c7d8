"""Runs kernels on PyTorch's own thread pool, so that they obey its thread count and never compete with it."""

import ctypes
import os
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import ARGUMENTS, COUNTER_STRIDE, STATUS, Task, compile_variant, inline
from sparsum._kernels.cpu.runtime.intrinsics import quotient
from sparsum._kernels.cpu.runtime.scratch import Span

# Work is counted in steps of about a nanosecond: one entry of an SpMV.
# Waking the pool costs a few microseconds, so no thread is woken for less than this.
GRAIN = 1 << 13
# Several chunks a thread let the idle ones take over from a slow one.
CHUNKS_PER_WORKER = 8
# Ctrl-C is heard only between launches, so none is given more work than this for each thread.
LONGEST_LAUNCH = 1 << 28


def _find_parallel_for() -> Callable[..., int] | None:
    for library in Path(torch.__file__).parent.glob("lib/*torch_cpu.*"):
        if library.suffix in (".so", ".dylib", ".dll"):
            function = getattr(ctypes.CDLL(str(library)), "torch_parallel_for", None)
            if function is not None:
                function.argtypes = (ctypes.c_int64,) * 3 + (ctypes.c_void_p,) * 2
            return function
    return None


_parallel_for = _find_parallel_for()
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_COUNTER = array("q", [0] * COUNTER_STRIDE)


def _go_serial() -> None:
    """OpenMP's threads do not survive a fork, and a child that waits for them hangs."""
    global _parallel_for
    _parallel_for = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_serial)


class Split(NamedTuple):
    """How work is cut. It depends on the work and the thread count alone, which keeps results deterministic."""

    chunks: int
    workers: int
    chunks_per_launch: int


SERIAL = Split(1, 1, 1)


def split(work: int) -> Split:
    if work < 2 * GRAIN:
        return SERIAL
    workers = min(torch.get_num_threads(), work // GRAIN)
    per_launch = workers * min(CHUNKS_PER_WORKER, max(1, work // (4 * GRAIN * workers)))
    return Split(per_launch * (1 + work // (LONGEST_LAUNCH * workers)), workers, per_launch)


def split_with_tables(work: int, table: int) -> Split:
    """One chunk a thread, for kernels whose every chunk fills a table of its own: only as many as repay that."""
    workers = max(1, min(torch.get_num_threads(), work // GRAIN, 1 + work // max(1, table)))
    return Split(workers, workers, workers)


@inline
def share(task: Task, total: int) -> tuple[int, int]:
    """This task's even share of range(total)."""
    return quotient(total * task.chunk, task.chunks), quotient(total * (task.chunk + 1), task.chunks)


class Width(int):
    """An argument that fixes the width of a kernel's vectors when it is compiled."""


class Kernel:
    """Decorates `body(task, *arguments) -> int`. Calling it runs every chunk and sums what they return.

    A tensor or a span arrives as a pointer, an int as an int64, and None as None, whose branches are compiled away.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        self._body = inline(body)
        self._variants: dict[tuple[Any, ...], tuple[int, Callable[..., None], object]] = {}

    def __call__(self, plan: Split, *arguments: Tensor | Span | int | None) -> int:
        chunks, workers, per_launch = plan
        words = [chunks, workers, 0, per_launch, 0, ARGUMENTS + len(arguments) + COUNTER_STRIDE - 1]
        kinds: list[Any] = []
        for argument in arguments:
            if type(argument) is int:
                words.append(argument)
                kinds.append(int)
            elif argument is None or type(argument) is Width:
                words.append(0)
                kinds.append(argument)
            else:
                words.append(argument.data_ptr())  # type: ignore[union-attr]
                kinds.append(argument.dtype)  # type: ignore[union-attr]
        key = tuple(kinds)
        address, call, _ = self._variants.get(key) or self._compile(key)
        status = 0
        for words[2] in range(0, chunks, per_launch):
            block = array("q", words) + _COUNTER * (workers + 1)
            if workers == 1 or _parallel_for is None:
                call(0, 1, block.buffer_info()[0])
            elif _parallel_for(0, workers, 1, address, block.buffer_info()[0]):
                raise RuntimeError("PyTorch's thread pool failed to run a kernel: try torch.set_num_threads(1)")
            status += block[STATUS]
        return status

    def _compile(self, kinds: tuple[Any, ...]) -> tuple[int, Callable[..., None], object]:
        callback = compile_variant(self._body, kinds)
        # The last item keeps the machine code alive, and setdefault keeps one copy if two threads got here.
        return self._variants.setdefault(kinds, (callback.address, _Callback(callback.address), callback))
