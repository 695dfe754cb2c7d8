"""Plans that move a matrix's entries between ranks. Blocks are CSR here, whatever the matrix's format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.assembly import Assembly
from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, coalesce
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum.distributed._collectives import Route
from sparsum.distributed._comm import combined
from sparsum.distributed._partition import Partition


class Move(NamedTuple):
    """Pick the entries `source`, send them along `route`, and put those that come in `order` on `pattern`."""

    source: Source
    route: Route
    order: Source
    pattern: Pattern

    def __call__(self, block: SparseTensor) -> SparseTensor:
        arrived = self.route(gather(values_of(block), self.source))
        return wrap(self.pattern, gather(arrived, self.order, distinct=True), block.fill_value)


def pointers(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _sums_of_runs(ptr: Tensor, runs: Partition) -> list[int]:
    return ptr[list(runs.offsets)].diff().tolist()


def on_pattern(pattern: Pattern, block: SparseTensor) -> SparseTensor:
    """The same entries in the same order, numbered as in `pattern`."""
    return wrap(pattern, values_of(block), block.fill_value)


def sending_rows(block: Pattern, rows: Route, picked: Tensor | None = None) -> Move:
    """The move that sends whole rows along their route: all of them, or those that are `picked`."""
    (ptr, idx), source, columns = block.arrays, None, block.shape[1]
    if picked is not None:
        ptr, idx, source = backend_for(ptr, block.nnz).take_rows(ptr, idx, None, picked)
    comm, new_ptr = rows.comm, pointers(rows(ptr.diff().long()))
    sent, received = Partition.of_lengths(comm, rows.sent), Partition.of_lengths(comm, rows.received)
    entries = Route(comm, _sums_of_runs(ptr, sent), _sums_of_runs(new_ptr, received))
    new_idx = entries(idx.to(arrays.index_dtype_for(columns)))
    dtype = arrays.index_dtype_for(len(new_idx), received.extent, columns)
    return Move(source, entries, None, Pattern("csr", (received.extent, columns), new_ptr.to(dtype), new_idx.to(dtype)))


def sorted_to_owners(rows: Tensor, partition: Partition) -> Route:
    offsets = torch.tensor(partition.offsets, device=rows.device)
    return Route.announced(partition.comm, torch.searchsorted(rows, offsets).diff().tolist())


def _sent_to_owners(coords: Tensor, partition: Partition) -> tuple[Route, Tensor]:
    """The route for entries that are sorted by their global row, and the local coordinates of those that come."""
    route = sorted_to_owners(coords[0], partition)
    arrived = torch.stack([route(coordinate) for coordinate in coords])
    arrived[0] -= partition.start
    return route, arrived


def global_coords(block: Pattern, partition: Partition, axis: int = 0) -> Tensor:
    coords = arrays.copy(block.coords(), torch.int64)
    coords[axis] += partition.start
    return coords


def repartitioning(block: Pattern, old: Partition, new: Partition) -> Move:
    if block.format != "coo":
        return sending_rows(block, Route.between(old, new))
    route, coords = _sent_to_owners(global_coords(block, old), new)
    return Move(None, route, None, Pattern.from_sorted(coords, (new.length, *block.shape[1:])))


class Summation:
    """Sums values at any global positions onto the ranks that own their rows. Making one is collective.

    Each rank first sums its own, so that a position travels from it once.
    """

    def __init__(self, coords: Tensor, shape: Sequence[int], rows: Partition) -> None:
        self.before = Assembly(coalesce(coords, shape), coords.shape[1])
        self.route, arrived = _sent_to_owners(self.before.pattern.coords().to(arrays.index_dtype_for(*shape)), rows)
        format = "csr" if len(shape) == 2 else "coo"
        self.after = Assembly(coalesce(arrived, (rows.length, *shape[1:]), format), arrived.shape[1])

    def __call__(self, values: Tensor, fill: complex | None = None) -> SparseTensor:
        return wrap(self.after.pattern, self.after(self.route(self.before(values))), fill)


def to_owners(rows: Tensor, partition: Partition) -> tuple[Source, Route]:
    """The order that groups entries by the rank that owns their global row, and the route that takes them there."""
    ends = torch.tensor(partition.offsets[1:-1], dtype=rows.dtype, device=rows.device)
    owners = torch.bucketize(rows, ends, right=True, out_int32=True)
    counts = torch.bincount(owners, minlength=partition.comm.size).tolist()
    _, order = backend_for(owners, len(owners)).sort_keys(owners.long())
    return order, Route.announced(partition.comm, counts)


def transposing(block: Pattern, rows: Partition, columns: Partition) -> Move:
    """The move that gives each rank its rows of the transpose, which are the matrix's `columns`."""
    dtype = arrays.index_dtype_for(rows.extent, columns.extent)
    ptr, idx = block.arrays
    source, route = to_owners(idx.to(dtype), columns)
    global_rows = backend_for(ptr, block.nnz).expand_rows(ptr, block.nnz).to(dtype) + rows.start
    coords = torch.stack([route(gather(idx.to(dtype), source)) - columns.start, route(gather(global_rows, source))])
    pattern, order, _ = coalesce(coords, (columns.length, rows.extent), "csr")
    return Move(source, route, order, pattern)


def balanced_partition(ptr: Tensor, rows: Partition, entries: Partition) -> Partition:
    """A row goes to the rank whose even share of the entries holds the row's middle."""
    if not entries.extent:
        return Partition.even(rows.comm, rows.extent)
    ptr = ptr.long() + entries.start
    bounds = torch.tensor(Partition.even(rows.comm, entries.extent).offsets[1:-1], dtype=ptr.dtype, device=ptr.device)
    cuts = combined(rows.comm, torch.searchsorted(ptr[:-1] + ptr[1:], 2 * bounds))
    return Partition(rows.comm, (0, *cuts.tolist(), rows.extent))


def whole_rows(block: Tensor, columns: Partition, rows: Partition) -> Tensor:
    """This rank's `rows` of a dense matrix, from the blocks of its `columns` that the ranks hold."""
    sent = [length * columns.length for length in rows.lengths]
    received = [rows.length * length for length in columns.lengths]
    pieces = Route(rows.comm, sent, received)(block.flatten()).split(received)
    return torch.cat([piece.view(rows.length, n) for piece, n in zip(pieces, columns.lengths, strict=True)], 1)
