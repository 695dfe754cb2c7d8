"""Cutting the tree of panels into jobs, which threads take in turn within one launch.

A job waits only for jobs that were taken before it, so any number of threads finishes, even one. The cut does not
depend on that number, and each sum has one order, so the bits do not depend on who takes which job.
"""

import ctypes
import sys
from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, Typed, call_chunk, intrinsic
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel, Split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.cholesky.structure import offsets

# Enough jobs to keep a dozen threads level, and few enough that handing them over costs nothing.
JOBS = 96
# A thread that has looked this often for a result offers its core, which the one it waits for may need.
SPINS_BEFORE_YIELDING = 2048

_yield = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
YIELD = ctypes.cast(_yield, ctypes.c_void_p).value or 0


class Jobs(NamedTuple):
    """Connected pieces of the tree, those furthest from the end first. A root's parent is `total`."""

    total: int
    ptr: Pointer
    members: Pointer
    parent: Pointer


class Board(NamedTuple):
    """What the threads of a launch share: the next ticket, a word for each result, and the address of `YIELD`."""

    ticket: Pointer
    done: Pointer
    pause: int


@intrinsic
def _acquire(typing: Any, words: Any, at: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8)

    return types.int64(words, types.int64), generate


@intrinsic
def publish(typing: Any, words: Any, at: Any, word: Any) -> Typed:
    """Write a word that is not 0. Whoever sees it also sees all that this thread wrote before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[2], builder.gep(args[0], [args[1]]), "release", 8)

    return types.void(words, types.int64, types.int64), generate


@inline
def wait_for(board: Board, at: int) -> int:
    spins, word = 0, _acquire(board.done, at)
    while word == 0:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            call_chunk(board.pause, 0, 0, board.done)
        word = _acquire(board.done, at)
    return word  # type: ignore[no-any-return]


def crew(workers: int, chunks_each: int = 1) -> Split:
    return Split(workers * chunks_each, workers, workers * chunks_each)


@Kernel
def _measure_chains(task: Task, count: int, parent: Pointer, work: Pointer, chain: Pointer) -> int:
    for panel in range(count):
        chain[parent[panel]] = max(chain[parent[panel]], chain[panel] + work[panel])
    return 0


def longest_chains(parent: Tensor, work: Tensor) -> Tensor:
    """The most work on any path that leads up to each panel."""
    chain = empty(torch.int64, len(parent) + 1).zero_()
    _measure_chains(SERIAL, len(parent), parent, work, chain)
    return chain[:-1]


@Kernel
def _cut_tree(
    task: Task, count: int, parent: Pointer, load: Pointer, grain: int, job_of: Pointer, above: Pointer, path: Pointer
) -> int:
    """Cut off each subtree that has gathered a grain of work. `path` is the work from a job's start to the end."""
    for panel in range(count):
        if load[panel] < grain:
            load[parent[panel]] += load[panel]
    jobs, forest = 0, -1
    for panel in range(count - 1, -1, -1):
        is_root = parent[panel] == count
        if not is_root and load[panel] < grain:
            job_of[panel] = job_of[parent[panel]]
        elif is_root and load[panel] < grain and forest >= 0 and path[forest] < grain:
            job_of[panel] = forest
            path[forest] += load[panel]
        else:
            job_of[panel], above[jobs] = jobs, -1 if is_root else job_of[parent[panel]]
            # Small roots share a job, which may yet grow to two grains. Its children must still come first.
            path[jobs] = load[panel] + (0 if is_root else max(path[above[jobs]], 2 * grain))
            if is_root and load[panel] < grain:
                forest = jobs
            jobs += 1
    return jobs


def cut_into_jobs(
    parent: Tensor, work: Tensor, least: int, most: int, ends: Tensor | None = None, alone: Tensor | None = None
) -> tuple[Jobs, Tensor]:
    """Jobs of between about `least` and `most` work, and each panel's job.

    A job ends at each panel that `ends` marks. The panels listed in `alone` are each a job: they interrupt the
    others, so they come as late as they can.
    """
    count, grain = len(parent), min(max(int(work.sum()) // JOBS, least), most)
    load, job_of, above, path = (empty(torch.int64, count + 1) for _ in range(4))
    load[:count], load[count] = work, 0
    if ends is not None:
        load[:count].clamp_(min=ends * grain)
    if alone is not None:
        load[alone] = load[alone].clamp(min=grain)
        load[:count][torch.isin(parent, alone)] += grain
    jobs = _cut_tree(SERIAL, count, parent, load, grain, job_of, above, path)
    if alone is not None:
        late, parents = set[int](), above[:jobs].tolist()
        for job in job_of[alone].tolist():
            while job >= 0 and job not in late:
                late.add(job)
                job = parents[job]
        path[list(late)] -= path[:jobs].max()
    order = path[:jobs].argsort(descending=True, stable=True)
    rank = torch.cat([order.argsort(), order.new_tensor([jobs])])
    job_of = rank[job_of[:count]]
    ptr = offsets(job_of.bincount(minlength=jobs))
    return Jobs(jobs, ptr, job_of.argsort(stable=True), rank[above[order]]), job_of
