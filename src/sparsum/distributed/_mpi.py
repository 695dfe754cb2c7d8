"""Messages through MPI, and the guards that end a job whose ranks have parted ways."""

import atexit
import faulthandler
import math
import sys
import time
from collections.abc import Callable, Sequence

import torch
from mpi4py import MPI

from sparsum._kernels.arrays import CPU
from sparsum.distributed._envelope import Message
from sparsum.distributed._timeout import DEFAULT_SECONDS, chosen_seconds, silence

_FAREWELL_TAG = 32767
_STANDARD_ERROR = 2  # sys.stderr may have been replaced by something that is no file.
# After this long a wait gives up the core between polls, for ranks that share one.
_SPIN_SECONDS = 5e-4
# Where the program started MPI, a rank that never communicated cannot know that the others use sparsum at all. It
# must not wait for them for ever, but long enough for those that are still reading their data.
_UNCERTAIN_FAREWELL_SECONDS = 60.0
# Abort waits for the launcher, which a rank behind a cut link cannot reach. After this long the rank ends itself.
_ABORT_SECONDS = 5.0

_engines: list["MpiEngine"] = []


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if waited > _SPIN_SECONDS:
            time.sleep(0)
    return True


def abort() -> None:
    if MPI.Is_finalized():
        return
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # The launcher drops output that it has not yet forwarded.
    faulthandler.dump_traceback_later(_ABORT_SECONDS, exit=True, file=_STANDARD_ERROR)
    MPI.COMM_WORLD.Abort(1)


class MpiEngine:
    """Messages travel on a duplicate of the user's communicator, where no receive of the user's can take them.

    No hook sees `sys.exit`, so each rank tells the next, as it leaves, how many times it has posted messages.
    """

    def __init__(self, handle: MPI.Intracomm, is_on_every_rank: bool = False) -> None:
        self.handle = handle
        self.rank, self.size = handle.Get_rank(), handle.Get_size()
        self._own: MPI.Intracomm | None = None
        self._is_on_every_rank = is_on_every_rank
        self._timeout = chosen_seconds() or DEFAULT_SECONDS
        self._posts = 0
        self._previous = (self.rank - 1) % self.size
        self._previous_left_after: int | None = None
        _engines.append(self)

    def wire(self, device: torch.device) -> torch.device:
        return CPU

    def _duplicate(self, seconds: float) -> MPI.Intracomm | None:
        """This is collective, so it waits for the first message: one rank alone may ask for `rank`."""
        if self._own is None:
            own, request = self.handle.Idup()
            self._own = own if _poll(request.Test, seconds) else None
        return self._own

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        if (own := self._duplicate(self._timeout)) is None:
            self.abandon()
            raise RuntimeError(silence(self.rank, self._timeout))
        self._posts += 1
        requests = [
            start(MPI.buffer.fromaddress(memory.data_ptr(), memory.nbytes), peer, tag)
            for start, messages in ((own.Irecv, receives), (own.Isend, sends))
            for peer, tag, memory in messages
        ]

        def is_done() -> bool:
            if MPI.Request.Testall(requests):
                return True
            if self._previous_has_left(own) and self._posts > (self._previous_left_after or 0):
                raise RuntimeError(self._parting())
            return False

        def wait() -> None:
            if requests and not _poll(is_done, self._timeout):
                raise RuntimeError(silence(self.rank, self._timeout))

        return wait

    def _previous_has_left(self, own: MPI.Intracomm) -> bool:
        if self._previous_left_after is None and own.Iprobe(self._previous, _FAREWELL_TAG):
            self._previous_left_after = own.recv(source=self._previous, tag=_FAREWELL_TAG)
        return self._previous_left_after is not None

    def _parting(self) -> str:
        return (
            f"rank {self._previous} has exited, and did not make the same calls as rank {self.rank}: "
            "every rank must make each call that communicates, such as gather() or a product"
        )

    @property
    def _patience(self) -> float:
        return math.inf if self._posts or self._is_on_every_rank else _UNCERTAIN_FAREWELL_SECONDS

    def send_farewell(self) -> None:
        if own := self._duplicate(self._patience):
            own.isend(self._posts, (self.rank + 1) % self.size, _FAREWELL_TAG).wait()

    def await_farewell(self) -> None:
        if own := self._own:
            # By default there is no limit here: the other rank may have long work of its own left.
            seconds = min(self._patience, chosen_seconds() or math.inf)
            if not _poll(lambda: self._previous_has_left(own), seconds) and seconds < self._patience:
                print(f"sparsum: {silence(self.rank, seconds)}", file=sys.stderr)
                abort()
        if self._previous_left_after not in (None, self._posts):
            print(f"sparsum: {self._parting()}", file=sys.stderr)
            abort()

    def abandon(self) -> None:
        atexit.register(abort)  # MPI cannot be finalised with messages that nobody will take.


def leave() -> None:
    """Take leave on every communicator that this rank has used, and on the world, where others may wait for it."""
    if all(engine.handle != MPI.COMM_WORLD for engine in _engines):
        MpiEngine(MPI.COMM_WORLD)
    engines = [engine for engine in _engines if engine.size > 1 and (engine._own or engine.handle)]
    # Those that need no duplicate go first, since making one waits for ranks that may be waiting on another.
    for engine in sorted(engines, key=lambda engine: engine._own is None):
        engine.send_farewell()
    for engine in engines:
        engine.await_farewell()
