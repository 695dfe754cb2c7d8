"""Cutting work into chunks, binding a kernel to its arguments, and running it."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sparsum._kernels.cpu.runtime.compiler import (
    BLOCK,
    BODY,
    CHUNK_COUNT,
    COUNTERS,
    FIRST_CHUNK,
    STATUS,
    WORKERS,
    Task,
    inline,
)
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, call_chunk, fetch_add, quotient
from sparsum._kernels.cpu.runtime.pool import run_workers
from sparsum._kernels.cpu.runtime.variants import address_of

# Work is counted in steps of about a nanosecond: one entry of an SpMV.
# Waking the pool costs a few microseconds, so no thread is woken for less than this.
GRAIN = 1 << 13
# Several chunks a thread let the idle ones take over from a slow one.
CHUNKS_PER_WORKER = 8
# Ctrl-C is heard only between launches, so none is given more work than this for each thread.
LONGEST_LAUNCH = 1 << 28
# Counters stand two cache lines apart, so that claiming a chunk disturbs no other thread.
COUNTER_STRIDE = 16

_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_COUNTER = array("q", [0] * COUNTER_STRIDE)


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


@dataclass(frozen=True)
class Slot:
    """Stands for an array of this dtype whose address is given anew to each launch."""

    dtype: torch.dtype


def _serve(task: Task, block: Pointer) -> int:
    """Run this worker's own chunks, which stay in its cache from call to call, and then the others' leftovers.

    The pool calls it as it would a kernel, with the worker's number for a chunk's.
    """
    worker, workers, count = task.chunk, block[WORKERS], block[CHUNK_COUNT]
    status, turn = 0, 0
    while turn < workers:
        owner = worker + turn - (worker + turn >= workers) * workers
        chunk = quotient(count * owner, workers) + fetch_add(block, block[COUNTERS] + owner * COUNTER_STRIDE, 1)
        if chunk < quotient(count * (owner + 1), workers):
            status += call_chunk(block[BODY], block[FIRST_CHUNK] + chunk, worker, block)
        else:
            turn += 1
    fetch_add(block, STATUS, status)
    return 0


@functools.cache
def _server() -> int:
    return address_of(_serve, (BLOCK,))


def _run(plan: Split, function: Callable[..., int], block: "array[int]") -> int:
    chunks, workers, per_launch = plan
    address = block.buffer_info()[0]
    if chunks == 1:
        return function(0, 0, address)
    status = 0
    for first in range(0, chunks, per_launch):
        shared = block + _COUNTER * (workers + 1)
        shared[FIRST_CHUNK] = first
        if workers > 1 and run_workers(workers, _server(), shared.buffer_info()[0]):
            status += shared[STATUS]
        else:
            status += sum(function(chunk, 0, address) for chunk in range(first, first + per_launch))
    return status


def _flatten(arguments: Iterable[Any], words: list[int], slots: list[int]) -> tuple[Any, ...]:
    """Append the arguments to `words`, and the places of the slots among them to `slots`. Returns their kinds."""
    kinds: list[Any] = []
    for argument in arguments:
        kind: Any = type(argument)
        if kind is int:
            words.append(argument)
        elif argument is None or kind is Width:
            words.append(0)
            kind = argument
        elif kind is Slot:
            slots.append(len(words))
            words.append(0)
            kind = argument.dtype
        elif tuple in kind.__bases__:
            kind = kind, *_flatten(argument, words, slots)
        else:
            words.append(argument.data_ptr())
            kind = argument.dtype
        kinds.append(kind)
    return tuple(kinds)


class Kernel:
    """Decorates `body(task, *arguments) -> int`. Calling it runs every chunk and sums what they return.

    A tensor or a span arrives as a pointer, an int as an int64, None as None, and a NamedTuple of those as itself.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        self._body = body
        self._variants: dict[tuple[Any, ...], tuple[int, Callable[..., int]]] = {}

    def _block(self, plan: Split, arguments: tuple[Any, ...], slots: list[int]) -> tuple[Any, "array[int]"]:
        words = [plan[0], plan[1], 0, plan[2], 0, 0, 0]
        kinds = _flatten(arguments, words, slots)
        if (variant := self._variants.get(kinds)) is None:
            address = address_of(self._body, kinds)
            variant = self._variants[kinds] = address, _Function(address)
        words[BODY], function = variant
        words[COUNTERS] = len(words) + COUNTER_STRIDE - 1
        return function, array("q", words)

    def __call__(self, plan: Split, *arguments: Any) -> int:
        return _run(plan, *self._block(plan, arguments, []))

    def bind(self, plan: Split, *arguments: Any) -> Callable[..., int]:
        """A launch with its split, variant and block ready. It takes an address for each `Slot`, in order."""
        slots: list[int] = []
        function, template = self._block(plan, arguments, slots)

        def launch(*addresses: int, _keep_alive: Any = arguments) -> int:
            block = template[:]  # Threads may launch at once.
            for slot, address in zip(slots, addresses):  # noqa: B905  `strict` doubles the cost.
                block[slot] = address
            return _run(plan, function, block)

        return launch
