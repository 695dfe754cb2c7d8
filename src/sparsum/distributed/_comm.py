"""What all ranks compute or learn together, outside autograd."""

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._pattern.pattern import outside_transforms
from sparsum.distributed._exchange import UNEQUAL_VALUES, Communicator, calling, exchange, raise_any_fault
from sparsum.distributed._lineage import Lineage, checksum

Result = TypeVar("Result")

# The classes that an error keeps on its way to the other ranks, the more specific first.
_ERRORS = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, OSError, MemoryError),
    *(NotImplementedError, IndexError, TypeError, ValueError),
    torch.linalg.LinAlgError,  # type: ignore[attr-defined]
)


def _butterfly(comm: Communicator, result: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Recursive doubling among a power of two of the ranks, each of which stands in for at most one of the rest."""
    rank, size, device = comm.rank, comm.size, result.device
    core = 1 << (size.bit_length() - 1)
    stand_in, guest = [rank - core] if rank >= core else [], [rank + core] if rank + core < size else []
    if core < size:
        arrived = {peer: torch.empty_like(result) for peer in guest}
        exchange(comm, device, dict.fromkeys(stand_in, result), arrived, stand_in + guest)
        result = functools.reduce(combine, arrived.values(), result)
    for level in range(core.bit_length() - 1):
        arrived = {rank ^ (1 << level): torch.empty_like(result)} if rank < core else {}
        exchange(comm, device, dict.fromkeys(arrived, result), arrived, arrived)
        for peer, other in arrived.items():
            result = combine(result, other) if rank < peer else combine(other, result)
    if core < size:
        exchange(comm, device, dict.fromkeys(guest, result), dict.fromkeys(stand_in, result), stand_in + guest)
    return result


def combined(comm: Communicator, part: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    """Every rank's `part`, combined in one order, so that all get the same bits."""
    own = part.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    result = _butterfly(comm, own, combine)
    raise_any_fault(comm)
    return result


def compare_now(comm: Communicator, lineage: Lineage, unequal_values: str = UNEQUAL_VALUES) -> None:
    """Raise on every rank unless all give one lineage, where no message is due that would carry it."""
    with calling(comm, lineage):
        outside_transforms(lambda: _butterfly(comm, torch.empty(0, device=CPU), torch.add))
    raise_any_fault(comm, unequal_values)


def numbers_of_all(comm: Communicator, *numbers: int) -> list[list[int]]:
    """For each of `numbers`, its value on every rank."""
    if comm.size == 1:
        return [[number] for number in numbers]
    table = [[number * (rank == comm.rank) for rank in range(comm.size)] for number in numbers]
    return outside_transforms(lambda: combined(comm, torch.tensor(table, dtype=torch.int64, device=CPU)).tolist())


def objects_of_all(comm: Communicator, item: Any) -> list[Any]:
    """Every rank's `item`, which should be small."""
    data = b"" if item is None else pickle.dumps(item)
    (lengths,) = numbers_of_all(comm, len(data))
    if not any(lengths):
        return [None] * comm.size
    joined = bytearray(sum(lengths[: comm.rank])) + data + bytes(sum(lengths[comm.rank + 1 :]))
    own = torch.frombuffer(joined, dtype=torch.uint8)
    stream = io.BytesIO(outside_transforms(lambda: combined(comm, own).numpy().tobytes()))
    return [pickle.loads(stream.read(length)) if length else None for length in lengths]


def compare_lent(comm: Communicator) -> None:
    """Raise on every rank if blocks that were taken as `larray` came from plain tensors that differ.

    They may be about to return with `is_split=`, under a new lineage. Any rank may have taken more than the others.
    """
    own: dict[tuple[int, int], set[int]] = {}
    while comm._lent:
        exchanges, lineage = comm._lent.pop()
        own.setdefault((exchanges, lineage.calls), set()).add(lineage.values)
    first: dict[tuple[int, int], set[int]] = {}
    for lent in objects_of_all(comm, own or None):
        if any(values.isdisjoint(first.setdefault(key, values)) for key, values in (lent or {}).items()):
            raise ValueError(UNEQUAL_VALUES)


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
    if len(set(*numbers_of_all(comm, checksum(list(facts.items()))))) == 1:
        return
    first, *others = objects_of_all(comm, facts)
    for name in first:
        for rank, other in enumerate(others, 1):
            if other.get(name) != first[name]:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first[name]}, but rank {rank} has {other.get(name)}; "
                    "pass the same on every rank"
                )
