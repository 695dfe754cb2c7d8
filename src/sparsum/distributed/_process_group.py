"""Messages through torch.distributed."""

import atexit
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from sparsum._kernels.arrays import CPU


def join_launched_job() -> None:
    """Initialise the default group from torchrun's variables: gloo, and NCCL too where each rank has a card."""
    has_cards = dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if has_cards:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_cards else "gloo")
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


class ProcessGroupEngine:
    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle = handle
        self.rank, self.size = dist.get_rank(handle), dist.get_world_size(handle)
        backends = dist.get_backend_config(handle)
        self._has_nccl, self._has_host = "cuda:nccl" in backends, "cpu:" in backends
        self._nccl_is_connected = False

    def wire(self, device: torch.device) -> torch.device:
        if not self._has_nccl or (self._has_host and device.type != "cuda"):
            return CPU
        card = device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
        if not self._nccl_is_connected:
            # NCCL needs every rank in its first call, and an exchange may leave some out.
            dist.all_reduce(torch.zeros(1, device=card), group=self.handle)
            self._nccl_is_connected = True
        return card

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> Callable[[], None]:
        operations = [
            dist.P2POp(start, message, group=self.handle, group_peer=peer)
            for start, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, message in messages
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for request in requests:
                request.wait()

        return wait
