"""The communicator. Every collective is built on one exchange of messages, so both engines give the same bits."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum.distributed._transport import Engine, LoneEngine, engine_for, world_engine

Result = TypeVar("Result")

# MPI counts in 32 bits, so longer messages go in pieces.
LONGEST_MESSAGE = 1 << 30
# The classes that an error keeps on its way to the other ranks, the more specific first.
_ERRORS = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, OSError, MemoryError),
    *(NotImplementedError, IndexError, TypeError, ValueError),
)


def _messages(tensors: Mapping[int, Tensor]) -> list[tuple[int, Tensor]]:
    """Each contiguous tensor's memory as vectors of bytes, with its peer."""
    return [
        (peer, piece)
        for peer, tensor in tensors.items()
        if tensor.numel()
        for piece in tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(LONGEST_MESSAGE)
    ]


class Communicator:
    """The ranks that share an array. Users read `rank` and `size`."""

    def __init__(self, connect: Callable[[], Engine], home: "Communicator | None" = None) -> None:
        self._connect = connect
        self._home = home or self
        self._serials = itertools.count()
        self._sent_bytes = self._sent_messages = 0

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
_known = [MPI_WORLD]


def as_communicator(comm: Any) -> Communicator:
    if comm is None or isinstance(comm, Communicator):
        return comm or MPI_WORLD
    for known in _known:
        if known._engine.handle == comm:
            return known
    engine = engine_for(comm)
    _known.append(Communicator(lambda: engine))
    return _known[-1]


@contextmanager
def exchanging(
    comm: Communicator, device: torch.device, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> Iterator[None]:
    """Fill the contiguous `receives` with what their ranks send, while the block runs. Every rank must call this."""
    engine, rank = comm._engine, comm.rank
    wire = engine.wire(device)
    outgoing = {
        peer: tensor.detach().to(wire).resolve_conj().resolve_neg().contiguous()
        for peer, tensor in sends.items()
        if peer != rank
    }
    incoming = {
        peer: tensor if tensor.device == wire else torch.empty_like(tensor, device=wire)
        for peer, tensor in receives.items()
        if peer != rank
    }
    messages = _messages(outgoing)
    comm._sent_messages += len(messages)
    comm._sent_bytes += sum(len(message) for _, message in messages)
    wait = engine.post(messages, _messages(incoming))
    try:
        if rank in receives:
            receives[rank].copy_(sends[rank].detach())
        yield
    finally:
        wait()  # After an error too: the buffers must outlive the transfer.
    for peer, tensor in incoming.items():
        if tensor is not receives[peer]:
            receives[peer].copy_(tensor)


def exchange(
    comm: Communicator, device: torch.device, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> None:
    with exchanging(comm, device, sends, receives):
        pass


def combined(comm: Communicator, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    """Every rank's `part`, combined up a binomial tree and handed back down it, so that all get the same bits."""
    rank, size, device = comm.rank, comm.size, part.device
    result = part.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    levels = []
    for step in (1 << level for level in range((size - 1).bit_length())):
        parent = [rank - step] if rank % (2 * step) == step else []
        child = [rank + step] if rank % (2 * step) == 0 and rank + step < size else []
        levels.append((parent, child))
        arrived = {peer: torch.empty_like(result) for peer in child}
        exchange(comm, device, dict.fromkeys(parent, result), arrived)
        result = functools.reduce(combine, arrived.values(), result)
    for parent, child in reversed(levels):
        exchange(comm, device, dict.fromkeys(child, result), dict.fromkeys(parent, result))
    return result


def numbers_of_all(comm: Communicator, *numbers: int) -> list[list[int]]:
    """For each of `numbers`, its value on every rank."""
    if comm.size == 1:
        return [[number] for number in numbers]
    table = torch.zeros(len(numbers), comm.size, dtype=torch.int64, device=CPU)
    table[:, comm.rank] = torch.tensor(numbers, device=CPU)
    return combined(comm, table).tolist()


def objects_of_all(comm: Communicator, item: Any) -> list[Any]:
    """Every rank's `item`, which should be small."""
    data = b"" if item is None else pickle.dumps(item)
    (lengths,) = numbers_of_all(comm, len(data))
    if not any(lengths):
        return [None] * comm.size
    joined = bytearray(sum(lengths[: comm.rank])) + data + bytes(sum(lengths[comm.rank + 1 :]))
    parts = combined(comm, torch.frombuffer(joined, dtype=torch.uint8)).split(lengths)
    return [pickle.loads(part.numpy().tobytes()) if len(part) else None for part in parts]


def on_all_ranks(comm: Communicator, work: Callable[[], Result]) -> Result:
    """The result of `work`, which must not communicate. If it fails on any rank, the same error is raised on all."""
    if comm.size == 1:
        return work()
    failure, report = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
        report = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError), str(error) or repr(error)
    for rank, reported in enumerate(objects_of_all(comm, report)):
        if reported is not None:
            raise reported[0](f"on rank {rank}: {reported[1]}") from failure
    return result


def require_same(comm: Communicator, facts: Mapping[str, str]) -> None:
    """Raise on every rank unless all give the same `facts`."""
    first, *others = objects_of_all(comm, facts)
    for name in first:
        for rank, other in enumerate(others, 1):
            if other.get(name) != first[name]:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first[name]}, but rank {rank} has {other.get(name)}; "
                    "pass the same on every rank"
                )
