"""Dense arrays in NumPy's .npy format, whose rows lie one after another, so that each rank can read its own."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from sparsum._atomic import replacing
from sparsum._text.numbers import Array
from sparsum.distributed._exchange import Communicator
from sparsum.distributed._partition import Partition
from sparsum.io._build import cast


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_block(path: Path, comm: Communicator, dtype: torch.dtype | None) -> tuple[Tensor, Partition]:
    """This rank's even share of the rows. The file is mapped, so no other row is read."""
    try:
        whole = npy.open_memmap(path, "r")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: this is no whole .npy file of numbers: {error}") from None
    if not whole.ndim or whole.dtype.kind not in "biufc":
        raise ValueError(f"{path}: a DNDarray needs rows of numbers, not the shape {whole.shape} of {whole.dtype}")
    rows = Partition.even(comm, len(whole))
    own = np.array(whole[rows.start : rows.stop], whole.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(cast(path, own.reshape(-1), dtype).reshape(own.shape)).to(dtype=dtype), rows


def write(path: Path, shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[Array]) -> None:
    with replacing(path) as stream:
        npy.write_array_header_1_0(stream, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
        stream.writelines(piece.tobytes() for piece in pieces)
