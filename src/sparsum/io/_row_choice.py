"""The option `rows=`."""

from collections import Counter

import numpy as np
import torch

from sparsum._text.numbers import Array
from sparsum.io._entries import Entries, expand
from sparsum.io._format import Request

Rows = range | Array
Labels = tuple[list[str], ...]


def chosen_rows(request: Request, shape: tuple[int, ...], labels: Labels) -> Rows:
    given, count = request.rows, shape[0]
    if given is None or isinstance(given, slice):
        return range(count)[given or slice(None)]
    rows = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in ("biuUO" if labels else "biu")):
        raise TypeError(f"rows must be a slice, indices, a mask or, for load_labelled, names, not {given!r:.60}")
    if rows.dtype.kind in "UO":
        counts, places = Counter(labels[0]), {name: k for k, name in enumerate(labels[0])}
        for name in rows.tolist():
            if counts[name] != 1:
                raise ValueError(f"{request.path}: expected one row named {name!r}, found {counts[name]}")
        return np.array([places[name] for name in rows.tolist()], np.int64)
    if rows.dtype == bool:
        if len(rows) != count:
            raise IndexError(f"{request.path}: the mask in rows= has {len(rows):,} elements for {count:,} rows")
        return rows.nonzero()[0]
    if len(outside := rows[(rows < -count) | (rows >= count)]):
        raise IndexError(f"{request.path}: rows= holds {outside[0]}, but there are {count:,} rows")
    return rows.astype(np.int64) % max(count, 1)


def take_rows(entries: Entries, rows: Rows) -> Entries:
    """The entries of `rows`, which are numbered by their places in it. A row may come several times."""
    index = entries.indices[0].astype(np.int64)
    if isinstance(rows, range):
        places, skipped = np.divmod(index - rows.start, rows.step)
        which = np.flatnonzero((skipped == 0) & (places >= 0) & (places < len(rows)))
        places = places[which]
    else:
        order = rows.argsort(kind="stable")
        first, stop = (rows[order].searchsorted(index, side) for side in ("left", "right"))
        ptr = np.concatenate([[0], (stop - first).cumsum()])
        which = expand(ptr)
        places = order[np.arange(len(which)) + (first - ptr[:-1])[which]]
    indices, values, shape = entries.take(which)
    return Entries((places, *indices[1:]), values, (len(rows), *shape[1:]))


def labels_of_rows(labels: Labels, rows: Rows) -> Labels:
    return labels and ([labels[0][row] for row in rows], *labels[1:])
