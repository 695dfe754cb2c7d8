"""How to contract two dense arrays: as one batched GEMM, or in small tiles read where they lie."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")

# Costs are in cycles of one core, and only their ratios matter.
LANES = 16  # Multiplications in a cycle, for a large GEMM and for tiles that fill their registers.
GEMM_EDGE = 8  # A GEMM dimension this short halves its speed.
GEMM_CALL = 20_000
GEMM_BATCH_MEMBER = 150
COPY = 4  # An element of a transposing copy.
PACK = 1.5  # An element gathered into a tile's panel.
MISS = 12  # An element whose cache line is read for it alone.
TILE_START = 8  # Setting up and storing one vector of results.
TILE_STEP = 1.15  # One vector of multiplications in a tile, where a large GEMM takes 1.
# An array with more elements than this falls out of a core's own cache.
CACHED_ELEMENTS = 1 << 16
WIDEST_STRIP = 64
# A vector shorter than this is worth gathering from scattered elements instead.
SHORTEST_RUN = 8


@dataclass(frozen=True, eq=False)
class Pairing:
    """Two contiguous operands with these labels, and the layout chosen for the result.

    As a GEMM, the result is batch + rows + columns. In tiles, `lanes` are the labels that run along a vector:
    they are columns or batch labels, and come last in the result.
    """

    first: str
    second: str
    out: str
    sizes: dict[str, int]
    swapped: bool  # Whether `first` and `second` are the caller's operands in reverse.
    batch: str
    rows: str
    summed: str
    columns: str
    lanes: str | None
    cost: float
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)

    def size(self, labels: str) -> int:
        return math.prod(map(self.sizes.__getitem__, labels))

    def shape(self, labels: str) -> tuple[int, ...]:
        return tuple(map(self.sizes.__getitem__, labels))

    def ordered(self, a: Item, b: Item) -> tuple[Item, Item]:
        """The caller's two operands as first and second."""
        return (b, a) if self.swapped else (a, b)

    @property
    def copied(self) -> list[str]:
        """The operands that a GEMM cannot read in place."""
        sides = (self.first, self.rows), (self.second, self.columns)
        return [own for own, kept in sides if self.lanes is None and not _is_matrix(own, self.batch, kept, self.summed)]


def _pick(labels: str, others: Any, wanted: bool = True) -> str:
    return "".join(label for label in labels if (label in others) == wanted)


def _is_matrix(labels: str, batch: str, kept: str, summed: str) -> bool:
    layouts = (batch + kept + summed, batch + summed + kept, kept + batch + summed, summed + batch + kept)
    return labels in layouts


def _as_gemm(first: str, second: str, keep: str, sizes: dict[str, int], swapped: bool) -> Pairing:
    """The first operand decides the order of the shared labels. One that is copied anyway takes `keep`'s order."""

    def size(labels: str) -> int:
        return math.prod(map(sizes.__getitem__, labels))

    shared = _pick(first, second)
    batch, summed = _pick(shared, keep), _pick(shared, keep, False)
    own, cost = [], float(GEMM_CALL + GEMM_BATCH_MEMBER * size(batch))
    for labels in (first, second):
        kept = _pick(labels, shared, False)
        if not _is_matrix(labels, batch, kept, summed):
            kept, cost = _pick(keep, kept), cost + COPY * size(labels)
        own.append(kept)
    rows, columns = own
    cost += size(batch) * math.prod(size(side) + GEMM_EDGE for side in (rows, summed, columns)) / LANES
    return Pairing(first, second, batch + rows + columns, sizes, swapped, batch, rows, summed, columns, None, cost)


def _in_tiles(gemm: Pairing, keep: str, along_batch: bool, gathered: bool) -> Pairing | None:
    first, second, size = gemm.first, gemm.second, gemm.size
    eligible = gemm.batch if along_batch else gemm.columns
    lanes = _pick(keep, eligible) if gathered else second[len(second.rstrip(eligible)) :]
    width, depth = size(lanes), size(gemm.summed)
    strip = min(WIDEST_STRIP, 1 << max(0, width.bit_length() - 1))
    if not 0 < depth * max(strip, LANES) <= CACHED_ELEMENTS or size(gemm.out) == 0:
        return None
    if width < SHORTEST_RUN and not gathered:
        return None
    vectors = size(gemm.out) / min(LANES, strip)
    # One row a tile, or a second vector operand, means a load for every multiplication.
    cost = vectors * (TILE_START + depth * (TILE_STEP + 0.5 * along_batch + 0.5 * (size(gemm.rows) < 4)))
    cost += PACK * sum(size(own) for own in (first, second)[not along_batch :] if not own.endswith(lanes))
    for own, inner in ((first, gemm.rows), (second, gemm.columns)):
        # Neighbours in memory that belong to different tasks are fetched once for each.
        apart = size(own[len(own.rstrip(_pick(own, lanes + gemm.summed + inner, False))) :])
        cost += MISS * size(own) * min(1, (apart - 1) / LANES) * (size(own) > CACHED_ELEMENTS)
    # Along a batch, a large result is best written in the order in which its operands are read.
    order = (
        _pick("".join(dict.fromkeys(first + second)), keep) if along_batch and size(keep) > CACHED_ELEMENTS else keep
    )
    out = _pick(order, lanes, False) + lanes
    return Pairing(
        first, second, out, gemm.sizes, gemm.swapped, gemm.batch, gemm.rows, gemm.summed, gemm.columns, lanes, cost
    )


@functools.lru_cache(maxsize=4096)
def _choose(a: str, b: str, keep: str, sizes: tuple[tuple[str, int], ...], tiles: bool) -> Pairing:
    gemms = [_as_gemm(a, b, keep, dict(sizes), False), _as_gemm(b, a, keep, dict(sizes), True)]
    both = (False, True) if tiles else ()
    tiled = [
        _in_tiles(gemm, keep, along_batch, gathered) for gemm in gemms for along_batch in both for gathered in both
    ]
    # Among equals, the layout nearest to the one wished for.
    return min((x for x in gemms + tiled if x), key=lambda x: (x.cost, x.out[-1:] != keep[-1:]))


def pair(a: str, b: str, keep: str, sizes: dict[str, int], tiles: bool) -> Pairing:
    """The cheapest way to the labels `keep`, best in that order. Every label is in at least two of the three."""
    return _choose(a, b, keep, tuple((label, sizes[label]) for label in a + b), tiles)


def has_tiles(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and dtype in (torch.float32, torch.float64)
