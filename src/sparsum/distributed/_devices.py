"""Ranks of one host all take the first GPU unless told otherwise, so they compare GPUs when data arrives on one."""

import socket
import warnings

import torch

from sparsum.distributed._comm import objects_of_all
from sparsum.distributed._exchange import Communicator


def check_gpus(comm: Communicator, device: torch.device) -> None:
    """Raise on every rank if two share a GPU while one that they can see is idle. Collective, for a GPU."""
    if device.type != "cuda" or comm.size == 1:
        return
    # Numbers depend on what each process is allowed to see. UUIDs do not.
    host = socket.gethostname()
    visible = [(host, str(torch.cuda.get_device_properties(n).uuid)) for n in range(torch.cuda.device_count())]
    own = visible[torch.cuda.current_device() if device.index is None else device.index]
    taken, seen = zip(*objects_of_all(comm, (own, visible)), strict=True)
    sharers = [rank for rank, gpu in enumerate(taken) if taken.count(gpu) > 1]
    for rank in sharers:
        if not set(seen[rank]) <= set(taken):
            raise RuntimeError(
                f"rank {rank} shares a GPU with another rank on {taken[rank][0]}, while another GPU there is idle: "
                "call torch.cuda.set_device(sd.MPI_WORLD.rank % torch.cuda.device_count()) before anything moves to "
                "a GPU. To share one on purpose, hide the others with CUDA_VISIBLE_DEVICES"
            )
    if sharers:
        warnings.warn(f"ranks {sharers} share GPUs, since they see too few for each to have its own", stacklevel=2)
