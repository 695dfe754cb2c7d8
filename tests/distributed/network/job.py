"""What each host runs: `job.py WORK FOLDER`. The file `ready` asks for the fault, and `struck` says that it came."""

import sys
import time
from pathlib import Path

import torch

import sparsum.distributed as sd
from sparsum.distributed import _save

WORLD, FOLDER = sd.MPI_WORLD, Path(sys.argv[2])
ROWS, PIECE = 30_000, 1000


def examples():
    import scripts

    scripts.run()


def product():
    A, x = sd.sparse_csr_matrix(torch.eye(30).roll(10, 0), split=0), sd.array(torch.ones(30), split=0)
    while (x := A @ x).sum():
        (FOLDER / "ready").touch()


def save():
    """The last rank holds back its last piece until the fault, so most of the new file has been written by then."""
    to_first_rank = _save._to_first_rank

    def held_back(partition, part):
        def piece(start, stop):
            if WORLD.rank == WORLD.size - 1 and stop == partition.length:
                (FOLDER / "ready").touch()
                while not (FOLDER / "struck").exists():
                    time.sleep(0.05)
            return part(start, stop)

        return to_first_rank(partition, piece)

    _save.CHUNK, _save._to_first_rank = PIECE, held_back
    sd.save(FOLDER / "saved" / "matrix.mtx", sd.eye(ROWS))


{"examples": examples, "product": product, "save": save}[sys.argv[1]]()
