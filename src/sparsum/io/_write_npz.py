"""Writing the archive that scipy.sparse.load_npz opens."""

import zipfile
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from sparsum.io._entries import HALF_DTYPES
from sparsum.io._format import Pieces, Saved


def write_npz(stream: BinaryIO, saved: Saved) -> None:
    """scipy.sparse.save_npz would need a copy of the tensor, and has no place for a dtype that SciPy lacks."""
    shape = np.array(saved.shape, np.int64)
    facts = {"format": np.array(saved.format.encode()), "shape": shape, "_is_array": np.array(True)}
    if str(saved.dtype) in HALF_DTYPES:
        facts["torch_dtype"] = np.array(str(saved.dtype).encode())
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in {**facts, **saved.arrays()}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Pieces):
                    header = {
                        "descr": npy.dtype_to_descr(array.dtype),
                        "fortran_order": False,
                        "shape": (*array.lead, array.length),
                    }
                    npy.write_array_header_1_0(member, header)
                    member.writelines(piece.tobytes() for piece in array.pieces)
                else:
                    npy.write_array(member, array, allow_pickle=False)
