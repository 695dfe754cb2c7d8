"""What every reader returns."""

from typing import NamedTuple

from sparsum.io._table import Array


class Entries(NamedTuple):
    """Zero-based entries inside `shape`, in any order. Duplicates stand for their sum."""

    indices: tuple[Array, ...]
    values: Array
    shape: tuple[int, ...]
