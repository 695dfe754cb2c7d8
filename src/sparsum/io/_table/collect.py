"""Batches of a table's columns to entries."""

import math
import operator
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sparsum._text.numbers import Array, Column
from sparsum.io._entries import Entries
from sparsum.io._format import Contents, Request

# torch's limit.
MAX_RANK = 64
# Names are hashed with those known already, so they wait until there are this many, and several times as many as those.
_FEWEST_WAITING = 1 << 18
_WAITING_PER_KNOWN = 4


class Batch(NamedTuple):
    ids: list[Any]  # for each axis, NumPy's integers or Arrow's large strings
    values: Array
    error: Callable[[int, str], ValueError]  # for a row and a cause


class Layout(NamedTuple):
    ids: tuple[int, ...]
    value: int | None
    shape: tuple[int, ...] | None = None
    base: int = 0  # the id of the first position
    is_square: bool = False  # unless there is a shape
    shares_ends: bool = False  # whether the first and the last axis have one list of names, by default


def collect(
    request: Request, layout: Layout, batches: Callable[[], Iterable[Batch]], where: Callable[[], str]
) -> Contents:
    readers, values = request.readers, Column(bool)

    def noting_values() -> Iterable[Batch]:
        for batch in batches():
            yield batch
            values.extend_widening(request.cast(batch.values))

    indices, sizes, labels = readers.step(
        lambda: (_named if request.named else _numbered)(request, layout, noting_values())
    )
    found = readers.gather((sizes, values.finish().dtype if values.finish().size else None))
    shape = tuple(map(max, zip(*(sizes for sizes, _ in found), strict=True)))
    if not request.named:
        shape = layout.shape if layout.shape is not None else (max(shape),) * 2 if layout.is_square else shape
    if len(shape) > MAX_RANK:
        raise ValueError(f"{where()}: {len(shape):,} dimensions are more than the limit of {MAX_RANK}")
    if math.prod(max(size, 1) for size in shape) >= 2**63:
        cause = f"the shape {shape} has more elements than fit in int64; load_labelled renumbers large ids"
        raise ValueError(f"{where()}: {cause}")
    dtype = np.result_type(*[dtype for _, dtype in found if dtype is not None] or [np.dtype(float)])
    return Contents(Entries(indices, values.finish().astype(dtype, copy=False), shape), labels)


_Collected = tuple[tuple[Array, ...], list[int], tuple[list[str], ...]]


def _numbered(request: Request, layout: Layout, batches: Iterable[Batch]) -> _Collected:
    indices, sizes, base = [Column(np.int32) for _ in layout.ids], [0] * len(layout.ids), layout.base
    for batch in batches:
        for axis, ids in enumerate(batch.ids):
            last, largest = 2**63 - 1 if layout.shape is None else layout.shape[axis] - 1 + base, int(ids.max())
            if ids.min() < base or largest > last:
                row = int(np.argmax((ids < base) | (ids > last)))
                limit = f"outside {base}..{last}, for the shape is {layout.shape}"
                raise batch.error(
                    row, f"index {ids[row]} is {limit if layout.shape else f'below {base}, the first index'}"
                )
            sizes[axis] = max(sizes[axis], largest - base + 1)
            if sizes[axis] >= 2**31:
                indices[axis].widen(np.int64)
            indices[axis].extend(ids - base if base else ids)
    return tuple(index.finish() for index in indices), sizes, ()


class _Names:
    """Numbers the names of one or more axes, in order of first appearance."""

    def __init__(self, axes: list[int]) -> None:
        import pyarrow as pa

        self.axes, self._known = axes, pa.array([], pa.large_string())
        self._waiting: list[Any] = []
        self._indices = [Column(np.int32) for _ in axes]

    def add(self, ids: list[Any]) -> None:
        import pyarrow as pa

        names = ids[self.axes[0]]
        if len(self.axes) > 1:
            by_rows = np.arange(len(names) * len(self.axes)).reshape(len(self.axes), -1).T.ravel()
            names = pa.concat_arrays([ids[axis] for axis in self.axes]).take(by_rows)
        self._waiting.append(names)
        if sum(map(len, self._waiting)) >= max(_FEWEST_WAITING, _WAITING_PER_KNOWN * len(self._known)):
            self._number()

    def _number(self) -> None:
        import pyarrow as pa

        if self._waiting:
            parts = pa.chunked_array([self._known, *self._waiting]).dictionary_encode().chunks
            codes = np.concatenate([part.indices.to_numpy() for part in parts])[len(self._known) :]
            for k, index in enumerate(self._indices):
                index.extend(codes[k :: len(self.axes)])
            self._known, self._waiting = parts[-1].dictionary, []

    def finish(self) -> tuple[list[Array], list[str]]:
        self._number()
        indices, names = [index.finish() for index in self._indices], self._known.to_pylist()
        if all(map(str.isascii, names)):
            return indices, names
        composed: dict[str, int] = {}
        codes = np.array([composed.setdefault(unicodedata.normalize("NFC", x), len(composed)) for x in names], np.int32)
        return [codes[index] for index in indices], list(composed)


def _named(request: Request, layout: Layout, batches: Iterable[Batch]) -> _Collected:
    rank, shared = len(layout.ids), request.shared
    if shared is None:
        shared = (0, -1) if layout.shares_ends or request.symmetric else ()
    if not all(-rank <= operator.index(axis) < rank for axis in shared):
        raise ValueError(f"shared={shared!r} names an axis outside 0..{rank - 1}")
    common = sorted({operator.index(axis) % rank for axis in shared})
    lists = [_Names(axes) for axes in [common, *([axis] for axis in range(rank) if axis not in common)] if axes]
    for batch in batches:
        for names in lists:
            names.add(batch.ids)
    found: dict[int, tuple[Array, list[str]]] = {}
    for names in lists:
        indices, labels = names.finish()
        found |= {axis: (index, labels) for axis, index in zip(names.axes, indices, strict=True)}
    index_of, labels_of = zip(*(found[axis] for axis in range(rank)), strict=True)
    return index_of, [*map(len, labels_of)], labels_of
