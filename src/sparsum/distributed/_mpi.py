"""Messages through MPI, and the guards that end a job whose ranks have parted ways."""

import math
import sys
import time
from collections.abc import Callable

import torch
from mpi4py import MPI
from torch import Tensor

from sparsum._kernels.arrays import CPU

# Duplicating the communicator would be collective, so these keep clear of the user's tags. MPI allows up to 32767.
_DATA_TAG, _FAREWELL_TAG = 32000, 32001
# After this long a wait gives up the core between polls, for ranks that share one.
_SPIN_SECONDS = 5e-4
# A rank that never communicated cannot know that its neighbour uses sparsum at all.
_UNCERTAIN_FAREWELL_SECONDS = 1.0

_engines: list["MpiEngine"] = []


def _poll(is_done: Callable[[], bool], seconds: float = math.inf) -> None:
    start = time.monotonic()
    while not is_done() and (waited := time.monotonic() - start) < seconds:
        if waited > _SPIN_SECONDS:
            time.sleep(0)


def abort() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # The launcher drops output that it has not yet forwarded.
    MPI.COMM_WORLD.Abort(1)


class MpiEngine:
    """No hook sees `sys.exit`, so each rank tells the next, as it leaves, how many exchanges it made."""

    def __init__(self, handle: MPI.Intracomm) -> None:
        self.handle = handle
        self.rank, self.size = handle.Get_rank(), handle.Get_size()
        self._exchanges = 0
        self._previous = (self.rank - 1) % self.size
        self._previous_left_after: int | None = None
        _engines.append(self)

    def wire(self, device: torch.device) -> torch.device:
        return CPU

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> Callable[[], None]:
        self._exchanges += 1
        requests = [
            start(MPI.buffer.fromaddress(message.data_ptr(), len(message)), peer, _DATA_TAG)
            for start, messages in ((self.handle.Irecv, receives), (self.handle.Isend, sends))
            for peer, message in messages
        ]

        def is_done() -> bool:
            if MPI.Request.Testall(requests):
                return True
            if self._previous_has_left() and self._exchanges > (self._previous_left_after or 0):
                raise RuntimeError(self._parting())
            return False

        return lambda: _poll(is_done)

    def _previous_has_left(self) -> bool:
        if self._previous_left_after is None and self.handle.Iprobe(self._previous, _FAREWELL_TAG):
            self._previous_left_after = self.handle.recv(source=self._previous, tag=_FAREWELL_TAG)
        return self._previous_left_after is not None

    def _parting(self) -> str:
        return (
            f"rank {self._previous} has exited, and did not make the same calls as rank {self.rank}: "
            "every rank must make each call that communicates, such as gather() or a product"
        )

    def send_farewell(self) -> None:
        self.handle.isend(self._exchanges, (self.rank + 1) % self.size, _FAREWELL_TAG).wait()

    def await_farewell(self) -> None:
        _poll(self._previous_has_left, math.inf if self._exchanges else _UNCERTAIN_FAREWELL_SECONDS)
        if self._previous_left_after not in (None, self._exchanges):
            print(f"sparsum: {self._parting()}", file=sys.stderr)
            abort()


def leave() -> None:
    """Take leave on the world, and on every other communicator that was used and has not been freed."""
    if all(engine.handle != MPI.COMM_WORLD for engine in _engines):
        MpiEngine(MPI.COMM_WORLD)
    engines = [engine for engine in _engines if engine.handle and engine.size > 1]
    for engine in engines:
        engine.send_farewell()
    for engine in engines:
        engine.await_farewell()
