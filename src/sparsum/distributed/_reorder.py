"""Permutations of the split axis, which no rank holds whole."""

from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._tensor import values_of
from sparsum.distributed._array import Distributed
from sparsum.distributed._collectives import own_block
from sparsum.distributed._comm import numbers_of_all, on_all_ranks
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._fetch import rows_at
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import Summation, global_coords, to_owners
from sparsum.distributed._types import Compressed, DNDarray


def argsorted(keys: DNDarray, ranges: Partition) -> tuple[Tensor, DNDarray]:
    """Sort integers on the ranks that own their values under `ranges`: those that came, and where all came from."""
    own, comm = keys._block.long(), ranges.comm
    source, route = to_owners(own, ranges)
    source = torch.arange(len(own), device=own.device) if source is None else source.long()
    # The places rise within each message, and from rank to rank, so equal keys keep their order.
    arrived, order = route(own[source]).sort(stable=True)
    places = route(source + keys._partition.start)[order]
    return arrived, DNDarray(places, Partition.of_lengths(comm, *numbers_of_all(comm, len(places))))


@handles("argsort")
def argsort(function: Function, input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    is_integer = not (input.dtype.is_floating_point or input.dtype.is_complex)
    if not (isinstance(input, DNDarray) and input.ndim == 1 and is_integer):
        raise unsupported(function, "on a distributed array, except a vector of integers")
    checks.checked_dim(dim, 1)
    keys = input._with(~input._block.long() if descending else input._block.long())
    least, most = (int(keys.amin()), int(keys.amax())) if len(keys) else (0, 0)
    comm = keys._partition.comm
    ranges = Partition(comm, tuple(least + offset for offset in Partition.even(comm, most - least).offsets))
    return argsorted(keys, ranges)[1]._moved_to(input._partition)


def _permutation(input: Distributed, order: Any) -> tuple[DNDarray, Tensor]:
    """The order as a split array, and the new place of each of this rank's rows."""
    if not isinstance(input, Distributed):
        raise unsupported("reordered", "for a replicated array and a split order")
    old = input._partition
    if not isinstance(order, Distributed):
        order = checks.as_index(order, "order", 1)
    if not isinstance(order, DNDarray | Tensor) or order.shape != (old.extent,):
        raise ValueError(
            f"order must be a dense vector of {old.extent} integers, but has the shape {tuple(order.shape)}"
        )
    if isinstance(order, Tensor):
        even = Partition.even(old.comm, old.extent)
        order = DNDarray(own_block(even, order), even)
    own = on_all_ranks(old.comm, lambda: checks.as_index(order._block, "order", 1))
    order = order._with(own.to(input.device, torch.int64))
    arrived, places = argsorted(order, old)

    def check() -> None:
        if not torch.equal(arrived, torch.arange(old.start, old.stop, device=input.device)):
            raise ValueError(f"order must hold each of the numbers from 0 to {old.extent - 1} once")

    on_all_ranks(old.comm, check)
    return order, places._block


@handles(DNDarray.reordered)
def reordered_rows(_: Function, input: DNDarray, order: Any) -> DNDarray:
    order = _permutation(input, order)[0]
    return order._with(rows_at(input._partition, input._block, order._block))  # type: ignore[no-any-return]


@handles(Compressed.reordered)
def reordered_matrix(_: Function, input: Compressed, order: Any) -> Compressed:
    if input.shape[0] != input.shape[1]:
        raise ValueError(
            f"reordered renumbers rows and columns alike, so the shape {tuple(input.shape)} must be square"
        )
    order, places = _permutation(input, order)
    coords = rows_at(input._partition, places, global_coords(input._rows, input._partition))
    rows = Summation(coords, input.shape, order._partition)(values_of(input._block), input.fill_value)
    return input._of_rows(rows, order._partition)
