"""An undirected graph's edges, in both directions."""

import numpy as np

from sparsum.io._build import build
from sparsum.io._entries import Entries, entries_of
from sparsum.io._format import Contents, Request


def with_both_directions(request: Request, contents: Contents) -> Entries:
    """Files list each pair once, or each pair twice. Summing a mixture would double some edges and not others."""
    entries, labels, readers = contents.entries, contents.labels, request.readers
    if len(entries.shape) != 2 or entries.shape[0] != entries.shape[1] or (labels and labels[0] != labels[1]):
        raise ValueError(
            f"{request.path}: a symmetric matrix has the same rows and columns, but those of this {entries.shape} "
            f"differ: pass {'shared=(0, 1)' if request.named else 'size='}, or symmetric=False"
        )
    images = entries.take(entries.indices[0] != entries.indices[1])
    images = images._replace(indices=images.indices[::-1])
    if request.reduce == "sum" and not contents.has_parallel_edges:
        entries, images = readers.owned(entries)[0], readers.owned(images)[0]
        pairs, matches = zip(*readers.gather(readers.step(lambda: _compare(entries, images))), strict=True)
        if all(matches):
            return entries
        if pair := next(filter(None, pairs), None):
            i, j = (labels[0][k] for k in pair) if labels else pair
            raise ValueError(
                f"{request.path}: both {i, j} and {j, i} are listed, but not every edge is listed both ways with one "
                "value: pass reduce='amax', 'amin' or 'mean' to make one edge of each pair, or symmetric=False"
            )
    indices = tuple(map(np.concatenate, zip(entries.indices, images.indices, strict=True)))
    return Entries(indices, np.concatenate([entries.values, images.values]), entries.shape)


def _compare(entries: Entries, images: Entries) -> tuple[tuple[int, int] | None, bool]:
    """A position that both hold, and whether they are equal off the diagonal."""

    def summed(part: Entries) -> tuple[np.ndarray, np.ndarray]:
        (rows, cols), values, shape = entries_of(build(part, "coo", None))
        return rows.astype(np.int64) * shape[1] + cols, values

    keys, values = summed(entries.take(entries.indices[0] != entries.indices[1]))
    image_keys, image_values = summed(images)
    both = np.intersect1d(keys, image_keys, assume_unique=True)
    is_equal = np.array_equal(keys, image_keys) and np.array_equal(values, image_values, equal_nan=True)
    return divmod(int(both[0]), entries.shape[1]) if len(both) else None, is_equal
