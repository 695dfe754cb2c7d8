"""Finding a variant's machine code: on disk, by compiling it, or not yet, where plain torch gives the same bits."""

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from sparsum._kernels.cpu.runtime import cache, host
from sparsum._kernels.cpu.runtime.compiler import compile_variant

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A slower route is used until it has cost this much. Compiling takes several times as long, but serves later runs too.
PATIENCE_SECONDS = 0.05
# What plain torch is expected to take for an element, so that a huge first call compiles at once.
SECONDS_PER_ELEMENT = 1e-8
# About what looking for a kernel on disk takes.
FAILED_ATTEMPT_SECONDS = 1e-4
# A user at a terminal is told why, once, when compiling has taken this long.
NOTICE_SECONDS = 2.0
NOTICE = "sparsum: compiling kernels for this CPU. They are kept on disk; `sparsum compile` makes them ahead of time."

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody will release.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class NotCompiledError(Exception):
    """A variant is not on disk, and its caller has another route."""


class _Thread(threading.local):
    has_other_route = False


_thread = _Thread()
_addresses: dict[str, int] = {}
_seconds_compiling = 0.0
_may_defer = _may_notify = True


@contextlib.contextmanager
def compiling_everything() -> Iterator[None]:
    """Compile each kernel at its first call, with no notice."""
    global _may_defer, _may_notify
    before, _may_defer, _may_notify = (_may_defer, _may_notify), False, False
    try:
        yield
    finally:
        _may_defer, _may_notify = before


def _compile(body: Callable[..., int], kinds: tuple[Any, ...], name: str) -> bytes:
    global _seconds_compiling, _may_notify
    start, was_collecting = time.perf_counter(), gc.isenabled()
    gc.disable()  # Numba makes so many objects that the collector would go through all of torch's several times.
    try:
        object_file = compile_variant(body, kinds, name)
    finally:
        if was_collecting:
            gc.enable()
    _seconds_compiling += time.perf_counter() - start
    if _may_notify and _seconds_compiling > NOTICE_SECONDS and sys.stderr and sys.stderr.isatty():
        _may_notify = False
        print(NOTICE, file=sys.stderr)
    return object_file


def address_of(body: Callable[..., int], kinds: tuple[Any, ...]) -> int:
    name = cache.name_for(body.__name__.lstrip("_"), repr((body.__module__, kinds)))
    with global_compiler_lock:
        if name not in _addresses:
            if (object_file := cache.read(name)) is None:
                if _thread.has_other_route and _may_defer:
                    raise NotCompiledError
                cache.write(name, object_file := _compile(body, kinds, name))
            _addresses[name] = host.load(object_file, name)
        return _addresses[name]


def once_worthwhile(
    fast: Callable[Arguments, Result], slow: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    """`fast` if its kernels are on disk or `slow` has used up our patience. Both must give the same bits."""
    spent = 0.0

    @functools.wraps(slow)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal spent
        outer = _thread.has_other_route
        _thread.has_other_route = True
        try:
            return fast(*args, **kwargs)
        except NotCompiledError:
            pass
        finally:
            _thread.has_other_route = outer
        elements = max((x.numel() for x in args if isinstance(x, Tensor)), default=0)
        if spent + elements * SECONDS_PER_ELEMENT >= PATIENCE_SECONDS:
            return fast(*args, **kwargs)
        start = time.perf_counter() - _seconds_compiling - FAILED_ATTEMPT_SECONDS
        result = slow(*args, **kwargs)
        spent += time.perf_counter() - _seconds_compiling - start
        return result

    return run
