"""Writing the archive that scipy.sparse.load_npz opens."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from sparsum._ops.create.export import SCIPY_DTYPES
from sparsum._tensor import SparseTensor
from sparsum._text.numbers import Array
from sparsum.io._entries import stored_arrays


class Pieces(NamedTuple):
    """A vector that arrives a piece at a time."""

    dtype: np.dtype[np.generic]
    length: int
    pieces: Iterable[Array]


def write_npz(stream: BinaryIO, tensor: SparseTensor) -> None:
    """scipy.sparse.save_npz would need a copy of the tensor, and has no place for a dtype that SciPy lacks."""
    index, values = stored_arrays(tensor)
    if tensor.format != "coo":
        members = {"indptr": index[0], "indices": index[1]}
    elif tensor.ndim == 2:
        members = {"row": index[0][0], "col": index[0][1]}
    else:
        members = {"coords": index[0]}
    write_archive(stream, tensor.format, tensor.shape, tensor.dtype, {**members, "data": values})


def write_archive(
    stream: BinaryIO, format: str, shape: Sequence[int], dtype: torch.dtype, arrays: Mapping[str, Array | Pieces]
) -> None:
    facts = {"format": np.array(format.encode()), "shape": np.array(shape, np.int64), "_is_array": np.array(True)}
    if dtype in SCIPY_DTYPES:
        facts["torch_dtype"] = np.array(str(dtype).encode())
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in {**facts, **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Pieces):
                    header = {
                        "descr": npy.dtype_to_descr(array.dtype),
                        "fortran_order": False,
                        "shape": (array.length,),
                    }
                    npy.write_array_header_1_0(member, header)
                    member.writelines(piece.tobytes() for piece in array.pieces)
                else:
                    npy.write_array(member, array, allow_pickle=False)
