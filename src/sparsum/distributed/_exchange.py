"""The communicator, and the one exchange of messages on which every collective is built, whatever the engine."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparsum.distributed import _envelope as envelope
from sparsum.distributed._envelope import ENVELOPE_TAG, Header, Message
from sparsum.distributed._lineage import SPOILED, Lineage
from sparsum.distributed._transport import Engine, LoneEngine, engine_for, may_be_world, world_engine

# MPI counts in 32 bits, so longer messages go in pieces.
LONGEST_MESSAGE = 1 << 30
# More blocks than a program takes out between two uses of is_split=, if it takes them out for that.
_MOST_LENT = 64
# What the ranks may find that they disagree on, the worse later.
_AGREED, _OTHER_VALUES, _OTHER_CALLS = range(3)
UNEQUAL_VALUES = (
    "a plain Tensor or a number that met a distributed array, such as a module's weight, differs between the ranks "
    "(or the array's dtype or fill_value does): call torch.manual_seed with one seed before making a module, and pass "
    "what is a rank's own with is_split="
)
_UNEQUAL_CALLS = (
    "the ranks are in different calls, or pass different arrays: every rank must make each call that communicates, "
    "backward() too, in the same order, and none may catch an error alone and go on"
)


def _messages(step: int, tensors: Mapping[int, Tensor]) -> list[Message]:
    """The memory of each contiguous tensor that no envelope holds, as vectors of bytes."""
    return [
        Message(peer, envelope.payload_tag(step, tensor), piece)
        for peer, tensor in tensors.items()
        if not envelope.fits(tensor)
        for piece in tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(LONGEST_MESSAGE)
    ]


class Communicator:
    """The ranks that share an array. Users read `rank` and `size`."""

    def __init__(self, connect: Callable[[], Engine], home: "Communicator | None" = None) -> None:
        self._connect = connect
        self._home = home or self
        self._serials = itertools.count()
        self._sent_bytes = self._sent_messages = self._exchanges = 0
        # That of the call in progress. Its messages carry it, and its results inherit it.
        self._lineage: Lineage | None = None
        self._fault = _AGREED
        # For each block lately taken as `larray`: the count of exchanges then, and its lineage.
        self._lent: deque[tuple[int, Lineage]] = deque(maxlen=_MOST_LENT)
        # Until `replicated` is called, no graph need be searched for its results.
        self._has_replicated = False
        # Once messages have failed to pair: the reason, and the transfers whose buffers must stay alive.
        self._breakdown: tuple[str, Any] | None = None

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._connect()

    @functools.cached_property
    def _alone(self) -> "Communicator":
        """This rank by itself. A replicated array is one that is split over this."""
        return Communicator(LoneEngine, self)

    @property
    def rank(self) -> int:
        return self._engine.rank

    @property
    def size(self) -> int:
        return self._engine.size

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size})"


MPI_WORLD = Communicator(world_engine)
_known: list[Communicator] = []


def as_communicator(comm: Any) -> Communicator:
    if comm is None or isinstance(comm, Communicator):
        return comm or MPI_WORLD
    for known in [MPI_WORLD, *_known] if may_be_world(comm) else _known:
        if known._engine.handle == comm:
            return known
    engine = engine_for(comm)
    _known.append(Communicator(lambda: engine))
    return _known[-1]


@contextmanager
def calling(comm: Communicator, lineage: Lineage) -> Iterator[None]:
    outer, comm._lineage = comm._lineage, lineage
    try:
        yield
    finally:
        comm._lineage = outer


@contextmanager
def exchanging(
    comm: Communicator,
    device: torch.device,
    sends: Mapping[int, Tensor],
    receives: Mapping[int, Tensor],
    partners: Iterable[int] | None = None,
) -> Iterator[None]:
    """Fill the contiguous `receives` with what their ranks send, while the block runs. Every rank must call this.

    `partners` makes it a step of a collective that joins all ranks, and that must end with `raise_any_fault`.
    """
    if comm._breakdown:
        raise RuntimeError(f"this communicator cannot be used again after this error: {comm._breakdown[0]}")
    engine, rank = comm._engine, comm.rank
    wire = engine.wire(device)
    outgoing = {
        peer: tensor.detach().to(wire).resolve_conj().resolve_neg().contiguous()
        for peer, tensor in sends.items()
        if peer != rank and tensor.numel()
    }
    incoming = {
        peer: tensor if tensor.device == wire else torch.empty_like(tensor, device=wire)
        for peer, tensor in receives.items()
        if peer != rank and tensor.numel()
    }
    transfer = _Transfer(comm, outgoing, incoming, partners) if comm.size > 1 else None
    try:
        if rank in receives:
            receives[rank].copy_(sends[rank].detach())
        yield
    finally:
        if transfer:
            transfer.finish()  # After an error too: the buffers must outlive the transfer.
    for peer, tensor in incoming.items():
        if tensor is not receives[peer]:
            receives[peer].copy_(tensor)


class _Transfer:
    """An exchange under way, with its buffers. Envelopes go both ways, so that both ranks see a fault."""

    def __init__(
        self,
        comm: Communicator,
        outgoing: dict[int, Tensor],
        incoming: dict[int, Tensor],
        partners: Iterable[int] | None,
    ) -> None:
        self.comm, self.outgoing, self.incoming, self.joins_all = comm, outgoing, incoming, partners is not None
        comm._exchanges += 1
        comm._sent_messages += len(outgoing)
        comm._sent_bytes += sum(tensor.nbytes for tensor in outgoing.values())
        step, lineage = 2 * comm._exchanges + self.joins_all, comm._lineage or Lineage()
        self.headers, self.sealed, self.blanks = {}, [], []
        for peer in {*outgoing, *incoming, *(partners or ())} - {comm.rank}:
            sent, expected = (side[peer].nbytes if peer in side else 0 for side in (outgoing, incoming))
            self.headers[peer] = header = Header(step, sent, expected, *lineage, comm._fault)
            self.sealed.append(Message(peer, ENVELOPE_TAG, envelope.sealed(header, outgoing.get(peer))))
            self.blanks.append(Message(peer, ENVELOPE_TAG, envelope.blank()))
        self.await_envelopes = comm._engine.post(self.sealed, self.blanks)
        self.await_payloads = comm._engine.post(_messages(step, outgoing), _messages(step, incoming))

    def finish(self) -> None:
        try:
            self.await_envelopes()
            for peer, _, arrived in self.blanks:
                self._open(peer, arrived)
            self.await_payloads()
        except BaseException as error:
            self.comm._breakdown = str(error) or repr(error), self
            self.comm._engine.abandon()
            raise

    def _open(self, peer: int, arrived: Tensor) -> None:
        comm, own, other = self.comm, self.headers[peer], envelope.header_of(arrived)
        fault = max(_fault_between(own, other), other.fault)
        if not own.answers(other) or (fault == _OTHER_CALLS and not self.joins_all):
            cause = UNEQUAL_VALUES if fault == _OTHER_VALUES and own.step == other.step else _UNEQUAL_CALLS
            raise RuntimeError(f"rank {peer} sent another message than rank {comm.rank} expected, because {cause}")
        if self.joins_all:
            comm._fault = max(comm._fault, fault)
        elif fault and comm._lineage:
            # Only neighbours know yet. All raise together at the first collective that depends on the result.
            comm._lineage = comm._lineage._replace(values=SPOILED)
        if peer in self.incoming and envelope.fits(self.incoming[peer]):
            envelope.unpack(arrived, self.incoming[peer])


def _fault_between(own: Header, other: Header) -> int:
    if own.calls != other.calls:
        return _OTHER_CALLS
    return _OTHER_VALUES if own.values != other.values or own.values == SPOILED else _AGREED


def exchange(
    comm: Communicator,
    device: torch.device,
    sends: Mapping[int, Tensor],
    receives: Mapping[int, Tensor],
    partners: Iterable[int],
) -> None:
    with exchanging(comm, device, sends, receives, partners):
        pass


def raise_any_fault(comm: Communicator, unequal_values: str = UNEQUAL_VALUES) -> None:
    """End a collective. All ranks know the same now, so they raise together, and may go on."""
    fault, comm._fault = comm._fault, _AGREED
    if fault == _OTHER_VALUES:
        raise ValueError(unequal_values)
    if fault == _OTHER_CALLS:
        raise RuntimeError(_UNEQUAL_CALLS)
