"""The last rank leaves in the middle of a product, in the way that the argument names."""

import os
import signal
import sys

import torch

import sparsum.distributed as sd
from sparsum.distributed._halo import Halo

WAYS = {
    "raises": lambda *_: 1 / 0,
    "exits": lambda *_: sys.exit(3),
    "is killed": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
}

A, x = sd.sparse_csr_matrix(torch.ones(6, 6), split=0), sd.array(torch.ones(6), split=0)
x = A @ x
print("multiplied", flush=True)
if sd.MPI_WORLD.rank == sd.MPI_WORLD.size - 1:
    Halo.owned_product = WAYS[sys.argv[1]]
(A @ (A @ x)).sum()
print("went on")
