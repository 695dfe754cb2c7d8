"""A program that takes a .mat file on its input, and puts the matrix that its argument names on its output, as .npz."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse


def matrices(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if scipy.sparse.issparse(item) or (isinstance(item, np.ndarray) and item.dtype.kind in "biufc" and item.ndim == 2):
        yield name, item
    elif isinstance(item, np.ndarray) and item.dtype.names and item.size == 1:
        for field in item.dtype.names:
            yield from matrices(f"{name}.{field}", item.flat[0][field])


def main(wanted: str) -> None:
    stream = sys.stdin.buffer
    if scipy.io.matlab.matfile_version(stream)[0] == 2:
        sys.exit("refused: version 7.3 is not read: in MATLAB, save it with '-v7'")
    variables = scipy.io.loadmat(stream, spmatrix=False, variable_names=[wanted.partition(".")[0]] if wanted else None)
    found = {path: x for name, item in variables.items() if name[:2] != "__" for path, x in matrices(name, item)}
    # The SuiteSparse collection keeps further matrices beside its own.
    likely = [name for name in found if name == "Problem.A"] or [x for x in found if scipy.sparse.issparse(found[x])]
    names = [wanted] if wanted else likely or list(found)
    if len(names) != 1 or names[0] not in found:
        listed = names if len(names) > 1 else list(found) or [name for name, *_ in scipy.io.whosmat(stream)]
        sys.exit(
            f"refused: expected one matrix{f' named {wanted!r}' if wanted else ''}; pass value= as one of {listed}"
        )
    matrix = found[names[0]]
    # MATLAB packs logicals, and doubles that are whole, as small integers, and SciPy leaves them so.
    classes = {name: kind for name, _, kind in scipy.io.whosmat(stream)} if matrix.dtype.kind in "iu" else {}
    if dtype := {"logical": "bool", "double": "float64", "single": "float32"}.get(classes.get(names[0], "")):
        matrix = matrix.astype(dtype)
    if not scipy.sparse.issparse(matrix):
        matrix = scipy.sparse.coo_array(matrix.astype(matrix.dtype.newbyteorder("=")))
    scipy.sparse.save_npz(sys.stdout.buffer, matrix, compressed=False)


if __name__ == "__main__":
    main(sys.argv[1])
