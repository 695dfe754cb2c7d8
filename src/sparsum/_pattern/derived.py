"""Remembers patterns made from others, such as a sum's or a product's, for the next training step.

One bounded table serves the process. Were each pattern to hold its own results, a loop such as `P = P @ A`
would keep every power alive through the first.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsum._kernels.arrays import settle
from sparsum._pattern.pattern import Built, Pattern, built_to_last

# Enough for the sparse operations of a deep model's step.
MOST_RESULTS = 64
# Memory that a user cannot see or free must stay small beside a machine's.
MOST_BYTES = 512 << 20


class _Result(NamedTuple):
    value: Any
    nbytes: int
    watchers: list[Any]


# Only single dict operations touch this, so it needs no lock against threads, forks or the garbage collector.
_results: dict[Hashable, _Result] = {}


def _key(name: Hashable, sources: Sequence[Pattern]) -> Hashable:
    return name, *((source.format, source.store.serial) for source in sources)


def _parts(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _parts(part)] if isinstance(value, tuple | list) else [value]


def recall(name: Hashable, sources: Sequence[Pattern]) -> Any:
    found = _results.get(_key(name, sources))
    return None if found is None else found.value


def remember(name: Hashable, sources: Sequence[Pattern], value: Any) -> None:
    """Keep `value`, made of patterns and arrays, until one of `sources` dies or newer results need the room."""
    parts, key, results = _parts(value), _key(name, sources), _results
    stores = [part.store for part in parts if isinstance(part, Pattern)]
    if any(source.store in stores or source.store.traced for source in sources):
        return  # It would keep its own source alive.
    held = [array for store in stores for array in store.arrays] + [part for part in parts if isinstance(part, Tensor)]
    nbytes = sum(array.nbytes for array in held)
    if nbytes > MOST_BYTES:
        return
    settle(sources[0].device)
    watchers = [weakref.ref(source.store, lambda _: results.pop(key, None)) for source in sources]
    results[key] = _Result(value, nbytes, watchers)
    total = 0
    for count, (older, result) in enumerate(reversed(results.copy().items())):
        total += result.nbytes
        if count >= MOST_RESULTS or total > MOST_BYTES:
            results.pop(older, None)


def derived(name: Hashable, sources: Sequence[Pattern], build: Callable[[], Built]) -> Built:
    value: Built | None = recall(name, sources)
    if value is None:
        value = built_to_last(build)
        remember(name, sources, value)
    return value
