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
# A smaller pattern is soon made again, and is not worth watching once it has been dropped.
LARGE_BYTES = 1 << 20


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
_identity = operator.attrgetter("format", "store.serial")
# A pattern that is too large to keep is still found again while the user holds a tensor on it.
_in_use: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()


def _key(name: Hashable, sources: Sequence[Pattern]) -> Hashable:
    return name, *map(_identity, sources)


def _sort_parts(value: Any, stores: list[Store]) -> int:
    """Add the stores of its patterns to `stores`, and return the bytes of its loose arrays."""
    if type(value) is Pattern:
        stores.append(value.store)
    elif isinstance(value, tuple | list):
        return sum([_sort_parts(part, stores) for part in value if part is not None])
    return value.nbytes if isinstance(value, Tensor) else 0


def _account(store: Store) -> _Account:
    if owner := _results.get(store.remembered_as):
        return owner.account
    if store.account is None:
        store.account = _Account(max(ALLOWANCE_BYTES, MOST_TIMES_OWN_SIZE * store.nbytes))
    return store.account  # type: ignore[no-any-return]


def _nbytes(result: _Result) -> int:
    total = result.nbytes
    for store in result.stores:
        total += store.nbytes + store.cached_bytes
    return total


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


def _recall(key: Hashable, store: Store) -> Any:
    found = _results.get(key)
    value = found.value if found else _in_use.get(key) if store.has_large_results else None
    if value is not None and store.is_cuda:
        keep_for_gpu(store, value)
    return value


def recall(name: Hashable, sources: Sequence[Pattern]) -> Any:
    return _recall(_key(name, sources), sources[0].store)


def _remember(key: Hashable, sources: Sequence[Pattern], value: Any) -> None:
    stores: list[Store] = []
    nbytes, results, watchers, account = _sort_parts(value, stores), _results, [], None
    for source in sources:
        if (store := source.store).traced or store in stores:
            return  # It would keep its own source alive.
        watchers.append(weakref.ref(store, lambda _: results.pop(key, None)))
        own = _account(store)
        account = own if account is None or own.limit > account.limit else account
    assert account is not None
    if store.is_cuda:
        synchronize(source.device)
    results[key] = result = _Result(value, account, nbytes, stores, watchers)
    for store in stores:
        store.remembered_as, store.on_growth = key, account.charge
    if len(results) > MOST_RESULTS:
        results.pop(next(iter(results.copy())), None)
    if (nbytes := _nbytes(result)) >= LARGE_BYTES and type(value) is Pattern:
        _in_use[key], sources[0].store.has_large_results = value, True
    account.charge(nbytes)


def remember(name: Hashable, sources: Sequence[Pattern], value: Any) -> None:
    """Keep `value`, made of patterns and arrays, until one of `sources` dies or newer results need the room."""
    _remember(_key(name, sources), sources, value)


def derived(name: Hashable, sources: Sequence[Pattern], build: Callable[[], Built]) -> Built:
    value: Built | None = _recall(key := _key(name, sources), sources[0].store)
    if value is None:
        _remember(key, sources, value := outside_transforms(build))
    return value
