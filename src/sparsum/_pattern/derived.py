"""Remembers patterns made from others, such as a sum's or a product's, for the next training step.

One bounded table serves the process. Each result is charged to the largest pattern that it descends from, so a loop
such as `P = P @ A` cannot keep every power alive through the first.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsum._kernels.arrays import synchronize
from sparsum._kernels.streams import keep_for_gpu
from sparsum._pattern.pattern import Built, Pattern, Store, outside_transforms

# Enough for the sparse operations of a deep model's step.
MOST_RESULTS = 64
# Memory that a user cannot see or free must stay small beside a machine's, and beside the pattern's own.
MOST_BYTES = 512 << 20
MOST_TIMES_OWN_SIZE = 6
# Any pattern may keep this much. Nobody misses it, and on small operands finding a pattern again costs most.
ALLOWANCE_BYTES = 8 << 20


class _Account:
    """What one pattern's descendants may take. `spent` is never too low, and is exact after a trim."""

    __slots__ = ("limit", "spent")

    def __init__(self, limit: int) -> None:
        self.limit, self.spent = limit, 0

    def charge(self, nbytes: int) -> None:
        self.spent += nbytes
        _process.spent += nbytes
        if self.spent > self.limit or _process.spent > _process.limit:
            _trim()
            self.spent = sum(_nbytes(result) for result in _results.copy().values() if result.account is self)


class _Result(NamedTuple):
    value: Any
    account: _Account
    # The bytes of its loose arrays, and its patterns, whose caches may yet grow.
    nbytes: int
    stores: list[Store]
    watchers: list[Any]


# Only single dict operations touch these, so they need no lock against threads, forks or the garbage collector.
_results: dict[Hashable, _Result] = {}
_process = _Account(MOST_BYTES)
_limit = operator.attrgetter("limit")
# A pattern that is too large to keep is still found again while the user holds a tensor on it.
_in_use: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()


def _key(name: Hashable, sources: Sequence[Pattern]) -> Hashable:
    return name, *[(source.format, source.store.serial) for source in sources]


def _parts(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _parts(part)] if isinstance(value, tuple | list) else [value]


def _account(store: Store) -> _Account:
    if owner := _results.get(store.remembered_as):
        return owner.account
    if store.account is None:
        store.account = _Account(max(ALLOWANCE_BYTES, MOST_TIMES_OWN_SIZE * store.nbytes))
    return store.account  # type: ignore[no-any-return]


def _nbytes(result: _Result) -> int:
    return result.nbytes + sum([store.nbytes + store.cached_bytes for store in result.stores])


def _trim() -> None:
    """Keep the newest results that fit."""
    total, spent = 0, dict[_Account, int]()
    for key, result in reversed(_results.copy().items()):
        charged = spent.get(result.account, 0) + (nbytes := _nbytes(result))
        if total + nbytes > _process.limit or charged > result.account.limit:
            _results.pop(key, None)
        else:
            total, spent[result.account] = total + nbytes, charged
    _process.spent = total


def recall(name: Hashable, sources: Sequence[Pattern]) -> Any:
    found = _results.get(key := _key(name, sources))
    value = _in_use.get(key) if found is None else found.value
    if value is not None and sources[0].store.is_cuda:
        keep_for_gpu(sources[0].store, value)
    return value


def remember(name: Hashable, sources: Sequence[Pattern], value: Any) -> None:
    """Keep `value`, made of patterns and arrays, until one of `sources` dies or newer results need the room."""
    parts, key, results = _parts(value), _key(name, sources), _results
    stores = [part.store for part in parts if isinstance(part, Pattern)]
    if any(source.store in stores or source.store.traced for source in sources):
        return  # It would keep its own source alive.
    synchronize(sources[0].device)
    if isinstance(value, Pattern):
        _in_use[key] = value
    account = max([_account(source.store) for source in sources], key=_limit)
    watchers = [weakref.ref(source.store, lambda _: results.pop(key, None)) for source in sources]
    nbytes = sum([part.nbytes for part in parts if isinstance(part, Tensor)])
    results[key] = result = _Result(value, account, nbytes, stores, watchers)
    for store in stores:
        store.remembered_as, store.on_growth = key, account.charge
    for oldest in list(results)[:-MOST_RESULTS]:
        results.pop(oldest, None)
    account.charge(_nbytes(result))


def derived(name: Hashable, sources: Sequence[Pattern], build: Callable[[], Built]) -> Built:
    value: Built | None = recall(name, sources)
    if value is None:
        value = outside_transforms(build)
        remember(name, sources, value)
    return value
