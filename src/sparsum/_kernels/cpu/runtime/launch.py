"""Cutting work into chunks, binding a kernel to its arguments, and running it."""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from struct import Struct
from typing import Any, NamedTuple

import torch

from sparsum._kernels import PLAIN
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
from sparsum._kernels.cpu.runtime.scratch import Span, Words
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

# A kernel takes three words: its chunk, its worker and its block. None is 0, and bytes are their address.
_Function, _Word = ctypes.CFUNCTYPE(ctypes.c_int64), ctypes.c_int64
# Its address, the place of the counters in its block, its function, and what packs its block.
_Variant = tuple[int, int, Callable[..., int], Callable[..., bytes]]
_WORD = Struct("q")
_COUNTER = bytes(_WORD.size * COUNTER_STRIDE)
_ARRAYS = frozenset({*PLAIN, Words})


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
def _server() -> ctypes.c_void_p:
    return ctypes.c_void_p(address_of(_serve, (BLOCK,)))


def _run_chunks(plan: Split, function: Callable[..., int], block: bytes) -> int:
    chunks, workers, per_launch = plan
    status = 0
    for first in range(0, chunks, per_launch):
        # Nothing else refers to these bytes, so the threads may count in them.
        shared = (_WORD.pack(first) + block[_WORD.size :] if first else block) + _COUNTER * (workers + 1)
        if workers > 1 and run_workers(workers, _server(), shared):
            status += _WORD.unpack_from(shared, STATUS * _WORD.size)[0]
        else:
            status += sum(function(_Word(chunk), None, block) for chunk in range(first, first + per_launch))
    return status


def _flatten(arguments: Iterable[Any], words: list[Any]) -> tuple[Any, ...]:
    """Append the arguments to `words`, and return their kinds."""
    kinds: list[Any] = []
    for argument in arguments:
        kind: Any = type(argument)
        if kind is int:
            words.append(argument)
        elif kind is Span:
            words.append(argument[0])
            kind = argument[1]
        elif kind in _ARRAYS:
            words.append(argument.data_ptr())
            kind = argument.dtype
        elif argument is None or kind is Width:
            words.append(0)
            kind = argument
        elif kind is Slot:
            words.append(argument)
            kind = argument.dtype
        elif isinstance(argument, tuple):
            kind = kind, *_flatten(argument, words)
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
        self._variants: dict[tuple[Any, ...], _Variant] = {}

    def _load(self, kinds: tuple[Any, ...], length: int) -> _Variant:
        function = _Function(address := address_of(self._body, kinds))
        function.argtypes = None  # type: ignore[assignment]  # Converting arguments would double the cost of a call.
        self._variants[kinds] = variant = address, length + COUNTER_STRIDE - 1, function, Struct(f"{length}q").pack
        return variant

    def __call__(self, plan: Split, *arguments: Any) -> int:
        words = [0, *plan, 0, 0, 0]
        kinds = _flatten(arguments, words)
        words[BODY], words[COUNTERS], function, pack = self._variants.get(kinds) or self._load(kinds, len(words))
        if plan[0] == 1:
            return function(None, None, pack(*words))
        return _run_chunks(plan, function, pack(*words))

    def bind(self, plan: Split, *arguments: Any) -> Callable[..., int]:
        """A launch with its split, variant and block ready. It takes an address for each of its `Slot`s."""
        words: list[Any] = [0, *plan, 0, 0, 0]
        kinds = _flatten(arguments, words)
        words[BODY], words[COUNTERS], function, _ = self._variants.get(kinds) or self._load(kinds, len(words))
        # The words between slots are packed now.
        cuts = [-1, *(at for at, word in enumerate(words) if type(word) is Slot), len(words)]
        fixed = tuple(array("q", words[low + 1 : high]).tobytes() for low, high in itertools.pairwise(cuts))
        pack = Struct("=" + "q".join(f"{len(piece)}s" for piece in fixed)).pack
        arrange = itemgetter(*[at // 2 + at % 2 * len(fixed) for at in range(2 * len(fixed) - 1)])
        first, second = (None, None) if plan[0] == 1 else (plan, function)
        start = function if plan[0] == 1 else _run_chunks

        def launch(*addresses: int, _keep_alive: Any = arguments) -> int:
            return start(first, second, pack(*arrange(fixed + addresses)))  # type: ignore[arg-type]

        return launch
