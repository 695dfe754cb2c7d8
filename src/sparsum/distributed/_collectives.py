"""Communication as linear maps, each with its adjoint, so that gradients flow back the way values came.

A replicated tensor is one value that every rank holds, and its gradient is whole on every rank. So `total`, which
makes one from the ranks' parts, and `shared`, which hands one to the ranks' work, are each other's adjoints.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.primitive import Options, Primitive, needs_gradient
from sparsum._kernels import arrays
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum.distributed._comm import Communicator, combined, exchange, exchanging
from sparsum.distributed._partition import Partition


def _by_rank(rows: Tensor, counts: Sequence[int]) -> dict[int, Tensor]:
    peers = [peer for peer, count in enumerate(counts) if count]
    return dict(zip(peers, rows.split([counts[peer] for peer in peers]), strict=True)) if peers else {}


def _rows_like(tensor: Tensor, count: int) -> Tensor:
    return arrays.empty(tensor.dtype, count, *tensor.shape[1:], device=tensor.device)


class Route(NamedTuple):
    """How many consecutive rows go to each rank, and how many come from each."""

    comm: Communicator
    sent: Sequence[int]
    received: Sequence[int]

    @classmethod
    def announced(cls, comm: Communicator, sent: Sequence[int]) -> "Route":
        """Tell each rank what it will get."""
        ones = [1] * comm.size
        return cls(comm, sent, cls(comm, ones, ones)(torch.tensor(sent, device=arrays.CPU)).tolist())

    @classmethod
    def between(cls, old: Partition, new: Partition) -> "Route":
        return cls(old.comm, old.overlaps(new), new.overlaps(old))

    @property
    def back(self) -> "Route":
        return Route(self.comm, self.received, self.sent)

    @contextmanager
    def carrying(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield the array for the rows that come. They have arrived when the block ends."""
        arrived = _rows_like(rows, sum(self.received))
        with exchanging(self.comm, rows.device, _by_rank(rows, self.sent), _by_rank(arrived, self.received)):
            yield arrived

    def __call__(self, rows: Tensor) -> Tensor:
        return _ROUTED(self, (), rows)


def _routed(route: Route, _: Options, rows: Tensor) -> Tensor:
    with route.carrying(rows) as arrived:
        return arrived


def _total(comm: Communicator, _: Options, part: Tensor) -> Tensor:
    return combined(comm, part)


def _shared(comm: Communicator, _: Options, whole: Tensor) -> Tensor:
    return whole.view_as(whole)


def _concatenated(partition: Partition, _: Options, block: Tensor) -> Tensor:
    comm, whole = partition.comm, _rows_like(block, partition.extent)
    sends = dict.fromkeys(range(comm.size), block.resolve_conj().contiguous())
    exchange(comm, block.device, sends, _by_rank(whole, partition.lengths))
    return whole


_ROUTED: Primitive = Primitive(_routed, [lambda route, _, rows: route.back(rows)])
_TOTAL: Primitive = Primitive(_total, [lambda comm, _, whole: shared(comm, whole)])
_SHARED: Primitive = Primitive(_shared, [_TOTAL])
_CONCATENATED: Primitive = Primitive(_concatenated, [lambda partition, _, whole: own_block(partition, whole)])


def total(comm: Communicator, part: Tensor) -> Tensor:
    """The sum of every rank's `part`."""
    return part if comm.size == 1 else _TOTAL(comm, (), part)


def shared(comm: Communicator, whole: Tensor) -> Tensor:
    """A replicated tensor, about to meet split data. Its gradient will be summed over the ranks."""
    if comm.size == 1 or not needs_gradient(whole):
        return whole
    if isinstance(whole, SparseTensor):
        return wrap(whole._pattern, _SHARED(comm, (), values_of(whole)), whole.fill_value)
    return _SHARED(comm, (), whole)


def own_block(partition: Partition, whole: Tensor, axis: int = 0) -> Tensor:
    """This rank's part of a replicated tensor."""
    return shared(partition.comm, whole).narrow(axis, partition.start, partition.length)


def concatenated(partition: Partition, block: Tensor) -> Tensor:
    """Every rank's `block`, end to end, in new memory."""
    return _CONCATENATED(partition, (), block)
