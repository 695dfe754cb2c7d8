"""Turns a kernel's body into a C callback, one for each combination of argument types, and caches it on disk."""

import functools
import hashlib
import os
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparsum._kernels.cpu.runtime.intrinsics import I64, LanesType, Pointer, Typed, fetch_add, intrinsic, quotient

Function = TypeVar("Function", bound=Callable[..., Any])

# A launch hands its threads one block of int64 words: this header, the arguments, and a counter for each worker.
CHUNKS, WORKERS, FIRST_CHUNK, CHUNK_COUNT, STATUS, COUNTERS, ARGUMENTS = range(7)
# Counters stand two cache lines apart, so that claiming a chunk disturbs no other thread.
COUNTER_STRIDE = 16

# Kernels neither allocate nor raise: an exception in a callback would be printed and swallowed.
OPTIONS = {"_nrt": False, "error_model": "numpy"}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody will release.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Task(NamedTuple):
    """One share of a launch. Results may depend on `chunk`; `worker` only picks scratch memory."""

    chunk: int
    chunks: int
    worker: int


def inline(function: Function) -> Function:
    """Compile a function for use inside kernels."""
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
    return cast(Function, jit(function))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        return types.CPointer(getattr(types, str(kind).removeprefix("torch.")))
    if isinstance(kind, int):
        return LanesType(kind)
    return types.none if kind is None else types.int64


def _unpacker(kinds: tuple[Any, ...]) -> Callable[..., Any]:
    arguments = types.Tuple([_numba_type(kind) for kind in kinds])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [builder.load(builder.gep(args[0], [I64(ARGUMENTS + i)])) for i in range(len(kinds))]
        items = [
            word if item == types.int64 else builder.inttoptr(word, context.get_value_type(item))
            for word, item in zip(words, arguments, strict=True)
        ]
        return (
            cgutils.make_anonymous_struct(builder, items)
            if len(set(arguments)) > 1
            else cgutils.pack_array(builder, items)
        )

    def unpack(typing: Any, block: Any) -> Typed:
        return arguments(block), generate

    return intrinsic(unpack)


# Each variant gets a copy of `_callback` in whose globals these two are bound. Numba cannot cache a closure.
_body: Any = None
_unpack: Any = None


def _callback(worker: int, _: int, block: Pointer) -> None:
    """Run this worker's own chunks, which stay in its cache from call to call, and then the others' leftovers."""
    arguments = _unpack(block)
    workers, count = block[WORKERS], block[CHUNK_COUNT]
    status, turn = 0, 0
    while turn < workers:
        owner = worker + turn - (worker + turn >= workers) * workers
        chunk = quotient(count * owner, workers) + fetch_add(block, block[COUNTERS] + owner * COUNTER_STRIDE, 1)
        if chunk < quotient(count * (owner + 1), workers):
            status += _body(Task(block[FIRST_CHUNK] + chunk, block[CHUNKS], worker), *arguments)
        else:
            turn += 1
    fetch_add(block, STATUS, status)


@functools.cache
def _fingerprint() -> bytes:
    """All that decides the machine code. Numba alone would miss a change in another file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    target = (numba.__version__, cpu_target.target_context.codegen().magic_tuple())
    return hashlib.sha256(sources + repr(target).encode()).digest()


def compile_variant(body: Any, kinds: tuple[Any, ...]) -> Any:
    """The callback `void(int64 worker, int64, int64 *block)` that runs `body` on arguments of these kinds."""
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    scope = {**globals(), "_body": body, "_unpack": _unpacker(kinds)}
    callback = python_types.FunctionType(_callback.__code__, scope)
    with global_compiler_lock:
        # A name of its own gives each variant its own cache index, so processes that compile at once cannot
        # mix up each other's files.
        variant = hashlib.sha256(_fingerprint() + repr((body.__module__, kinds)).encode()).hexdigest()[:20]
        callback.__qualname__ = f"{body.__name__.lstrip('_')}_{variant}"
        try:
            return numba.cfunc(signature, cache=True, **OPTIONS)(callback)
        except Exception:  # A read-only or damaged cache fails in many ways. A real fault will fail again.
            return numba.cfunc(signature, **OPTIONS)(callback)
