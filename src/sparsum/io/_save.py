"""From a tensor to a file, whatever the format."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from sparsum._atomic import replacing
from sparsum._tensor import SparseTensor
from sparsum._tensor.fill import require_zero_fill
from sparsum._text.lines import PACKERS
from sparsum._text.numbers import Array
from sparsum.io._entries import Entries, entries_of, stored_arrays
from sparsum.io._format import Pieces, Saved
from sparsum.io._formats import MATRIX_MARKET, format_to_write


def save(
    path: str | os.PathLike[str],
    A: SparseTensor,
    *,
    layout: str | None = None,
    field: str | None = None,
    symmetry: str | None = None,
) -> None:
    """Write `A` so that `load` gives back its shape, entries and values. The file appears whole or not at all.

    Args:
        path: The suffix picks the format: Matrix Market (.mtx, .mm), SciPy's .npz, FROSTT's .tns, an edge list
            (.txt, .csv, .tsv), .parquet, .h5ad or .mat. Text formats take a further .gz or .bz2.
        A: A tensor whose fill value is 0.
        layout: For Matrix Market, "coordinate" (the default) or "array".
        field: For Matrix Market, "real", "integer", "complex" or "pattern". By default the dtype's.
        symmetry: For Matrix Market, "general" (the default), "symmetric", "skew-symmetric" or "hermitian".

    Raises:
        ValueError: The format, or the form that the options ask for, cannot hold `A`.
    """
    if not isinstance(A, SparseTensor):
        raise TypeError(
            f"save(path, A) needs a SparseTensor as A, not {type(A).__name__}: convert it with sparsum.asarray, "
            "or use sparsum.distributed.save for a distributed matrix"
        )
    given = {"layout": layout, "field": field, "symmetry": symmetry}
    options = {name: word for name, word in given.items() if word is not None}
    write_file(Path(path), A, partial(entries_of, A), partial(_arrays_of, A), options)


def _arrays_of(A: SparseTensor) -> dict[str, Array]:
    index, values = stored_arrays(A)
    if A.format != "coo":
        return {"indptr": index[0], "indices": index[1], "data": values}
    return (
        {"row": index[0][0], "col": index[0][1], "data": values}
        if A.ndim == 2
        else {"coords": index[0], "data": values}
    )


def write_file(
    path: Path,
    A: Any,
    entries: Callable[[], Entries],
    arrays: Callable[[], Mapping[str, Array | Pieces]],
    options: dict[str, str],
) -> None:
    """Write `A`, serial or distributed, from its `entries` or its `arrays`, whichever the format takes."""
    format = format_to_write(path)
    assert format.write is not None
    try:
        require_zero_fill("save", A)
        if not A.ndim:
            raise ValueError("no format holds a scalar: save A.reshape(1)")
        if options and format is not MATRIX_MARKET:
            raise ValueError(f"{next(iter(options))}= applies only to Matrix Market files (.mtx or .mm)")
        with replacing(path) as draft, PACKERS.get(path.suffix.lower(), nullcontext)(draft) as stream:
            format.write(stream, Saved(tuple(A.shape), A.dtype, A.format, entries, arrays), **options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
