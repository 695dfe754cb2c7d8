"""The one timing loop, for `sparsum bench` and for the scripts in benchmarks/."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sparsum._kernels import compiling

# The sides take turns, so that a busy moment costs each alike. The first turn compiles kernels and fills caches.
TURNS = 3
# In each turn a side's call is repeated for this long.
TURN_SECONDS = 0.05

Clock = Callable[[Callable[[], object]], float]  # what one call takes, until its result is ready


class Prepared(NamedTuple):
    """A call whose arguments are made before each repeat, off the clock."""

    call: Callable[..., object]
    prepare: Callable[[], Iterable[Any]]


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@compiling()  # Otherwise a short run would time the slower route that stands in until a kernel is compiled.
def best_seconds(
    *sides: Callable[[], object] | Prepared, turns: int = TURNS, repeat: bool = True, clock: Clock = wall_seconds
) -> list[float]:
    """The shortest time of each side's call. Without `repeat` a turn is one call, so that ranks stay in step."""
    best = [math.inf] * len(sides)
    for place, side in list(enumerate(sides)) * turns:
        deadline = time.perf_counter() + TURN_SECONDS
        while True:
            call = functools.partial(side.call, *side.prepare()) if isinstance(side, Prepared) else side
            best[place] = min(best[place], clock(call))
            if not repeat or time.perf_counter() >= deadline:
                break
    return best
