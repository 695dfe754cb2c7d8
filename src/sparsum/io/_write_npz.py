"""Writing the archive that scipy.sparse.load_npz opens."""

from typing import Any, BinaryIO

import numpy as np

from sparsum._ops.export import SCIPY_DTYPES
from sparsum._tensor import SparseTensor
from sparsum.io._entries import stored_arrays


def write_npz(stream: BinaryIO, tensor: SparseTensor) -> None:
    """scipy.sparse.save_npz would need a copy of the tensor, and has no place for a dtype that SciPy lacks."""
    index, values = stored_arrays(tensor)
    members: dict[str, Any]
    if tensor.format != "coo":
        members = {"indptr": index[0], "indices": index[1]}
    elif tensor.ndim == 2:
        members = {"row": index[0][0], "col": index[0][1]}
    else:
        members = {"coords": index[0]}
    if tensor.dtype in SCIPY_DTYPES:
        members["torch_dtype"] = str(tensor.dtype).encode()
    shape = np.array(tensor.shape, np.int64)
    np.savez_compressed(stream, format=tensor.format.encode(), shape=shape, data=values, _is_array=True, **members)
