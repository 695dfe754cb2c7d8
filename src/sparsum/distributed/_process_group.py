"""Messages through torch.distributed, on groups of our own, where the user's messages cannot meet them."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sparsum._kernels.arrays import CPU
from sparsum._torch import gloo_timeout
from sparsum.distributed._envelope import Message
from sparsum.distributed._timeout import chosen_seconds


def _chosen_timeout() -> timedelta | None:
    return timedelta(seconds=seconds) if (seconds := chosen_seconds()) else None


def join_launched_job() -> "ProcessGroupEngine":
    """Initialise the default group from torchrun's variables: gloo, and NCCL too where each rank has a GPU."""
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo", timeout=_chosen_timeout())
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    assert dist.group.WORLD is not None
    engine = ProcessGroupEngine(dist.group.WORLD)
    # All ranks are here now. Connected, they notice one that leaves before its first message.
    engine.post([], [])
    return engine


class ProcessGroupEngine:
    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle = handle
        self.rank, self.size = dist.get_rank(handle), dist.get_world_size(handle)
        self._backends = dist.get_backend_config(handle)
        self._nccl: Any = None

    @functools.cached_property
    def _gloo(self) -> Any:
        """Not from `new_group`, which needs the ranks outside the group too, or the same groups made on each."""
        timeout = _chosen_timeout() or gloo_timeout(self.handle)
        store = dist.PrefixStore("sparsum", self.handle.get_group_store())  # type: ignore[attr-defined]
        return dist.ProcessGroupGloo(store, self.rank, self.size, timeout)

    def wire(self, device: torch.device) -> torch.device:
        if device.type != "cuda" or "cuda:nccl" not in self._backends:
            return CPU
        if self._nccl is None:
            self._members = dist.get_process_group_ranks(self.handle)
            is_part = self.size < dist.get_world_size()
            self._nccl = dist.new_group(
                self._members, _chosen_timeout(), backend="nccl", use_local_synchronization=is_part
            )
            # NCCL needs every rank in its first call, and an exchange may leave some out.
            dist.all_reduce(torch.zeros(1, device=device), group=self._nccl)
        return device

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        gloo, requests, on_gpu = self._gloo, [], []
        for start, start_on_gpu, messages in ((gloo.recv, dist.irecv, receives), (gloo.send, dist.isend, sends)):
            for peer, tag, memory in messages:
                if memory.is_cpu:
                    requests.append(start([memory], peer, tag))
                else:
                    on_gpu.append(dist.P2POp(start_on_gpu, memory, self._members[peer], self._nccl))
        requests += dist.batch_isend_irecv(on_gpu) if on_gpu else []

        def wait() -> None:
            for request in requests:
                request.wait()

        return wait

    def abandon(self) -> None:
        """gloo itself tells the ranks that wait for this one when it exits."""
