"""How rows are shared out among a GPU's threads, from statistics that are gathered once for each pattern.

lane  One thread walks a row, or one for each vector of a dense row. Nothing is reduced across threads.
warp  A warp walks a row and reduces its threads' sums. Short rows get a part of a warp each.
even  The entries are split into pieces of one length, and the rows' remainders. Pieces of like length share a
      program. Further launches add up the pieces of each row that was cut, in a fixed order.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.portable.structure import expand_rows
from sparsum._kernels.streams import keep_for_gpu

STRATEGIES = ("lane", "warp", "even")
# Tests and benchmarks set this to one of the strategies.
forced: str | None = None

# Up to this mean length, a warp's 32 rows lie in a few cache lines, and most of a wider team would idle.
SHORT_MEAN = 8
# A lane takes its row alone while the rest of its program waits, so no row may be much longer.
LONGEST_FOR_LANE = 32
# A piece takes some tens of trips to memory, which is about what the extra launch costs.
PIECE = 128
# Whole rows beat pieces if they are within this factor of their mean, enough to occupy every warp of a large GPU,
# and short enough that a float32 sum does not drift.
MOST_SKEW = 4
ROWS_TO_FILL = 8192
LONGEST_FOR_WARP = 4096
# Pieces are sorted by length within runs of this many, so that neighbours in memory still meet in the cache.
WINDOW = 4096


class Pieces(NamedTuple):
    """The work of one launch. Piece p reduces the terms from starts[p] to stops[p].

    It writes to the row targets[p] of the result, or if that is negative to the row ~targets[p] of the partial
    results, which are the next launch's terms.
    """

    starts: Tensor
    stops: Tensor
    targets: Tensor
    terms: int
    partials: int


def choose(rows: int, entries: int, longest: int) -> str:
    if longest <= LONGEST_FOR_LANE and entries <= SHORT_MEAN * rows:
        return "lane"
    is_regular = longest * rows <= MOST_SKEW * entries and rows >= ROWS_TO_FILL and longest <= LONGEST_FOR_WARP
    return "warp" if longest <= PIECE or is_regular else "even"


def _cut(ptr: Tensor, rows: Tensor, terms: int) -> list[Pieces]:
    """The launches that reduce each run of `ptr` into its element of `rows`."""
    dtype, ptr = ptr.dtype, ptr.long()
    # An empty row is one piece too, which writes its zero.
    counts = ((ptr.diff() + PIECE - 1) // PIECE).clamp_(min=1)
    is_cut, ends = counts > 1, counts.cumsum(0)
    owner = torch.repeat_interleave(counts)
    number = torch.arange(len(owner), device=ptr.device)
    starts = ptr[owner] + (number - (ends - counts)[owner]) * PIECE
    stops = torch.minimum(starts + PIECE, ptr[owner + 1])
    targets = torch.where(is_cut[owner], -is_cut[owner].cumsum(0), rows[owner])
    order = (number // WINDOW * (PIECE + 1) - (stops - starts)).argsort(stable=True)
    partial_ptr = torch.cat([counts.new_zeros(1), counts[is_cut].cumsum(0)]).to(dtype)
    partials = int(partial_ptr[-1])
    pieces = Pieces(starts[order].to(dtype), stops[order].to(dtype), targets[order].to(dtype), terms, partials)
    return [pieces, *(_cut(partial_ptr, rows[is_cut], partials) if partials else [])]


class Schedule:
    """What the kernels know of one array of row pointers. Only working it out makes the host wait for the device."""

    def __init__(self, ptr: Tensor) -> None:
        self._ptr, self.rows = weakref.ref(ptr), len(ptr) - 1
        self.entries, longest = torch.stack([ptr[-1] - ptr[0], ptr.diff().max()]).tolist()
        self.chosen = choose(self.rows, self.entries, longest)

    @property
    def ptr(self) -> Tensor:
        ptr = self._ptr()
        assert ptr is not None
        return ptr

    @property
    def strategy(self) -> str:
        return forced or self.chosen

    @property
    def pieces(self) -> list[Pieces]:
        if self.ptr.is_cuda:
            keep_for_gpu(self, self._pieces)
        return self._pieces

    @property
    def entry_rows(self) -> Tensor:
        if self.ptr.is_cuda:
            keep_for_gpu(self, self._entry_rows)
        return self._entry_rows

    @functools.cached_property
    def _pieces(self) -> list[Pieces]:
        launches = _cut(self.ptr, torch.arange(self.rows, device=self.ptr.device), self.entries)
        arrays.synchronize(self.ptr.device)
        return launches

    @functools.cached_property
    def _entry_rows(self) -> Tensor:
        rows = expand_rows(self.ptr, self.entries)
        arrays.synchronize(rows.device)
        return rows


_schedules: dict[int, Schedule] = {}


def schedule_of(ptr: Tensor) -> Schedule:
    """A pattern keeps its pointers and never changes them, so a schedule that lives as long is cached on the pattern.

    There must be at least one row.
    """
    known = _schedules.get(id(ptr))
    if known is None:
        known = _schedules[id(ptr)] = Schedule(ptr)
        weakref.finalize(ptr, _schedules.pop, id(ptr), None)
    return known
