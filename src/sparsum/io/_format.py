"""What a file format provides, and what its reader and its writer are given, on one process or on several."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from sparsum._text.numbers import Array
from sparsum.io._build import cast
from sparsum.io._entries import WHOLE, Entries

Result = TypeVar("Result")


class Readers:
    """The processes that read a file together: here, one alone. On several, every method is collective."""

    share = WHOLE

    def step(self, work: Callable[[], Result]) -> Result:
        """Do local work. If it fails for one, it raises for all."""
        return work()

    def gather(self, item: Result) -> list[Result]:
        return [item]

    def owned(self, entries: Entries, *further: Array) -> tuple[Entries, list[Array]]:
        """The entries of all that belong to this process, and their parts of the `further` arrays."""
        return entries, list(further)

    def block(self, entries: Entries) -> Entries:
        """As `owned`, numbered within this process's block."""
        return entries


@dataclass(frozen=True)
class Request:
    """The options of `load` and `load_labelled`."""

    path: Path
    dtype: torch.dtype | None = None
    size: Sequence[int] | None = None
    format: str | None = None
    ids: Sequence[int | str] | None = None
    value: int | str | bool | None = None
    header: bool | None = None
    symmetric: bool | None = None
    reduce: str = "sum"
    rows: Any = None
    shared: Sequence[int] | None = None
    named: bool = False  # whether labels are wanted
    readers: Readers = field(default_factory=Readers)
    any_rank: bool = False  # whether `format` is for a matrix only, and another tensor is COO

    def __post_init__(self) -> None:
        if self.format not in (None, "coo", "csr", "csc"):
            raise ValueError(f"format must be 'coo', 'csr' or 'csc', not {self.format!r}")
        if self.reduce not in ("sum", "mean", "amax", "amin"):
            raise ValueError(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {self.reduce!r}")
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {self.dtype!r}")
        if self.ids is not None and (isinstance(self.ids, str | int) or not len(self.ids)):
            raise TypeError(f"ids must be a sequence of columns, such as (0, 1), not {self.ids!r}")
        if self.value is True:
            raise TypeError("value must be a column's position or name, or False for ones, not True")
        if isinstance(self.shared, str | int):
            raise TypeError(f"shared must be a sequence of axes, such as (0, 1), or () for none, not {self.shared!r}")
        for name in ("header", "symmetric"):
            if not isinstance(flag := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, not {flag!r}")

    def cast(self, values: Array) -> Array:
        """Readers cast a part at a time, so that the values are never all held in double precision."""
        return cast(self.path, values, self.dtype)


@dataclass
class Contents:
    """A process's share of a file's entries, within the whole shape, and what else the file says."""

    entries: Entries
    labels: tuple[list[str], ...] = ()
    format: str | None = None
    dtype: torch.dtype | None = None
    is_undirected: bool = False
    has_parallel_edges: bool = False  # so that both directions of a pair are two edges, and not one listed twice


class Pieces(NamedTuple):
    """A vector that arrives a piece at a time."""

    dtype: np.dtype[np.generic]
    length: int
    pieces: Iterable[Array]
    lead: tuple[int, ...] = ()  # the dimensions before `length`, if several such vectors follow each other


class Saved(NamedTuple):
    """A tensor to write, whole or arriving from other processes. A writer takes either its entries or its arrays."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    format: str
    entries: Callable[[], Entries]
    arrays: Callable[[], Mapping[str, Array | Pieces]]  # under SciPy's names, and to be read in order


class Format(NamedTuple):
    name: str
    read: Callable[[Request], Contents]
    write: Callable[..., None] | None = None  # takes a stream, a `Saved`, and the options of `save`
    options: tuple[str, ...] = ()  # those of "ids", "value", "header" and "shared" that mean something for it
    is_text: bool = False
    has_labels: bool = False
    reads_rows: bool = False  # whether it serves `rows=` itself
    writes_arrays: bool = False


@contextmanager
def naming_faults(path: Path, kind: str, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn what a library raises on a damaged file into a ValueError, and put the file's name in every such error."""
    damage += (OSError,)
    try:
        yield
    except damage as error:
        if getattr(error, "errno", None):  # the disk's fault, not the content's
            raise
        raise ValueError(f"{path}: the file is damaged, cut short or not {kind}: {error}") from None
    except (ValueError, TypeError, OverflowError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from None
