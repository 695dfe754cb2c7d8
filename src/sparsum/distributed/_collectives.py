"""Communication as linear maps, each with its adjoint, so that gradients flow back the way values came.

A replicated tensor is one value that every rank holds, and its gradient is whole on every rank. So `total`, which
makes one from the ranks' parts, and `shared`, which hands one to the ranks' work, are each other's adjoints.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.primitive import Options, Primitive, needs_gradient
from sparsum._kernels import arrays
from sparsum._tensor import SparseTensor, values_of, wrap
from sparsum.distributed._comm import combined, compare_now
from sparsum.distributed._exchange import Communicator, as_communicator, calling, exchange, exchanging, raise_any_fault
from sparsum.distributed._gradients import is_summed_already
from sparsum.distributed._lineage import Lineage, derived
from sparsum.distributed._partition import Partition

_UNEQUAL_GRADIENTS = (
    "a result that all ranks hold, such as a sum or gather(), got different gradients on different ranks: use it "
    "alike on all, and where it meets a block, as in X.larray - X.mean(), wrap it in sd.replicated. A module that is "
    "applied to it needs equal weights: call torch.manual_seed with one seed before making it"
)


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


def _total(comm: Communicator, lineage: Options, part: Tensor) -> Tensor:
    """In a backward pass, `lineage` is that of the call whose operand gets this gradient."""
    if not lineage:
        return combined(comm, part)
    with calling(comm, Lineage(*lineage)):
        return combined(comm, part)


def _shared(comm: Communicator, _: Options, whole: Tensor) -> Tensor:
    return whole.view_as(whole)


def _replicated(comm: Communicator, _: Options, whole: Tensor) -> Tensor:
    """As `_shared`, under a name by which its node in the graph is known."""
    return whole.view_as(whole)


def _equal_gradient(comm: Communicator, _: Options, gradient: Tensor) -> Tensor:
    if comm.size > 1:
        compare_now(comm, derived("backward", (), [gradient]), _UNEQUAL_GRADIENTS)
    return gradient.view_as(gradient)


def _concatenated(partition: Partition, _: Options, block: Tensor) -> Tensor:
    comm, whole = partition.comm, _rows_like(block, partition.extent)
    sends = dict.fromkeys(range(comm.size), block.resolve_conj().contiguous())
    exchange(comm, block.device, sends, _by_rank(whole, partition.lengths), range(comm.size))
    raise_any_fault(comm)
    return whole


def _own_rows(partition: Partition, _: Options, gradient: Tensor) -> Tensor:
    return _EQUAL_GRADIENT(partition.comm, (), gradient).narrow(0, partition.start, partition.length)


def _on_one_rank(_: None, __: Options, whole: Tensor) -> Tensor:
    return whole.clone()


def _refuse_gradient(*_: Any) -> Tensor:
    raise RuntimeError(
        "no gradient comes back through gather(root=), since the other ranks have no part in that backward pass: "
        "call gather() without root, and backward() on every rank"
    )


_ON_ONE_RANK: Primitive = Primitive(_on_one_rank, [_refuse_gradient])
_ROUTED: Primitive = Primitive(_routed, [lambda route, _, rows: route.back(rows)])
_TOTAL: Primitive = Primitive(_total, [lambda comm, _, gradient: _EQUAL_GRADIENT(comm, (), gradient)])
_SHARED: Primitive = Primitive(_shared, [_TOTAL])
_REPLICATED: Primitive = Primitive(_replicated, [_TOTAL])
_EQUAL_GRADIENT: Primitive = Primitive(_equal_gradient, [_TOTAL])
_CONCATENATED: Primitive = Primitive(_concatenated, [_own_rows])


def total(comm: Communicator, part: Tensor) -> Tensor:
    """The sum of every rank's `part`."""
    return part if comm.size == 1 else _TOTAL(comm, (), part)


def check_equal_gradient(comm: Communicator, gradient: Tensor) -> None:
    """Raise on every rank unless a replicated result got the same gradient on all."""
    _equal_gradient(comm, (), gradient.detach())


def _summing(primitive: Primitive, comm: Communicator, whole: Tensor) -> Tensor:
    if comm.size == 1:
        return whole
    lineage = comm._lineage
    if lineage is None:  # Outside the dispatcher, whose lineage would take the checksum along.
        compare_now(comm, lineage := derived("replicated", [Lineage(comm._exchanges)], [whole]))
    if not needs_gradient(whole) or (comm._has_replicated and is_summed_already(whole)):
        return whole
    if isinstance(whole, SparseTensor):
        return wrap(whole._pattern, primitive(comm, tuple(lineage), values_of(whole)), whole.fill_value)
    return primitive(comm, tuple(lineage), whole)


def shared(comm: Communicator, whole: Tensor) -> Tensor:
    """A replicated tensor, about to meet split data. Its gradient will be summed over the ranks."""
    return _summing(_SHARED, comm, whole)


def replicated(t: Tensor, *, comm: Any = None) -> Tensor:
    """A plain Tensor for use on this rank's block: its gradient is summed over the ranks. All ranks must call this.

    Use the result beside `larray`, or to compute a block for `is_split=`, and `t` itself anywhere else.

    Args:
        t: A dense or sparse tensor that is equal on every rank.
        comm: An mpi4py `Comm` or a `ProcessGroup`. By default `MPI_WORLD`.
    """
    if not isinstance(t, Tensor):
        raise TypeError(f"replicated takes a plain Tensor, not {type(t).__name__}: a number needs no such call")
    comm = as_communicator(comm)
    comm._has_replicated = True
    return _summing(_REPLICATED, comm, t)


def own_block(partition: Partition, whole: Tensor, axis: int = 0) -> Tensor:
    """This rank's part of a replicated tensor."""
    return shared(partition.comm, whole).narrow(axis, partition.start, partition.length)


def on_one_rank(whole: Tensor) -> Tensor:
    """A result that the other ranks lack. Its backward pass raises, where it would wait for them."""
    if not needs_gradient(whole):
        return whole
    if isinstance(whole, SparseTensor):
        return wrap(whole._pattern, _ON_ONE_RANK(None, (), values_of(whole)), whole.fill_value)
    return _ON_ONE_RANK(None, (), whole)


def concatenated(partition: Partition, block: Tensor) -> Tensor:
    """Every rank's `block`, end to end, in new memory."""
    return _CONCATENATED(partition, (), block)
