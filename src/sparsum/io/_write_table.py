"""Writing FROSTT tensors and edge lists: a comment with the shape, then a row for each entry."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsum.io._entries import Entries, widened


class Table(NamedTuple):
    separator: str
    first_index: int
    matrices_only: bool


TABLES = {
    ".tns": Table(" ", 1, False),
    ".txt": Table(" ", 0, True),
    ".csv": Table(",", 0, True),
    ".tsv": Table("\t", 0, True),
}


def table_text(table: Table, entries: Entries) -> Iterator[bytes]:
    if table.matrices_only and len(entries.shape) != 2:
        raise ValueError(f"an edge list holds a matrix, but the shape is {entries.shape}: save as .tns or .npz")
    if np.iscomplexobj(entries.values):
        raise ValueError("this format holds no complex values: save as .mtx or .npz")
    yield table_header(entries.shape)
    for chunk in entries.chunks():
        yield table_body(table, chunk)


def table_header(shape: tuple[int, ...]) -> bytes:
    return f"# shape: {' '.join(map(str, shape))}\n".encode()


def table_body(table: Table, entries: Entries) -> bytes:
    """Python's repr is exact, and unlike SciPy's writer it tells the real 1.0 from the integer 1."""
    columns = [*(index.astype(np.int64) + table.first_index for index in entries.indices), widened(entries.values)]
    row = table.separator.join(["%r"] * len(columns)) + "\n"
    return "".join(map(row.__mod__, zip(*(column.tolist() for column in columns), strict=True))).encode()
