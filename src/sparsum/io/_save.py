"""From a file's name to its writer, and from a tensor to the bytes of a text file."""

import bz2
import gzip
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from sparsum._atomic import replacing
from sparsum._tensor import SparseTensor
from sparsum._tensor.fill import require_zero_fill
from sparsum._text.lines import reader_for
from sparsum.io._entries import Entries, entries_of
from sparsum.io._write_matrix_market import matrix_market_text
from sparsum.io._write_npz import write_npz
from sparsum.io._write_table import TABLES, table_text

# Each yields a file's bytes, header first. An archive is not a stream of text, so it has None.
WRITERS: dict[str, Callable[..., Iterator[bytes]] | None] = {
    ".mtx": matrix_market_text,
    ".mm": matrix_market_text,
    ".npz": None,
    **{suffix: partial(table_text, table) for suffix, table in TABLES.items()},
}
PACKERS: dict[str, Callable[[BinaryIO], Any]] = {
    # The gzip program's level. With no name and no time in the header, equal tensors give equal files.
    ".gz": lambda stream: gzip.GzipFile("", "wb", 6, stream, mtime=0),
    ".bz2": lambda stream: bz2.BZ2File(stream, "wb"),
}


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
        path: The suffix picks the format: Matrix Market (.mtx, .mm), SciPy's .npz, FROSTT's .tns or an edge list
            (.txt, .csv, .tsv). Text formats take a further .gz or .bz2.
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
    write_file(Path(path), A, partial(entries_of, A), partial(write_npz, tensor=A), options)


def write_file(
    path: Path, A: Any, entries: Callable[[], Entries], archive: Callable[[BinaryIO], None], options: dict[str, str]
) -> None:
    """Write `A`, serial or distributed, from its `entries` or as its `archive`, whichever the name asks for."""
    text_of = reader_for(path, WRITERS)
    try:
        require_zero_fill("save", A)
        if not A.ndim:
            raise ValueError("no format holds a scalar: save A.reshape(1)")
        if options and text_of is not matrix_market_text:
            raise ValueError(f"{next(iter(options))}= applies only to Matrix Market files (.mtx or .mm)")
        if text_of is None and path.suffix.lower() in PACKERS:
            raise ValueError(f"an .npz file is compressed already: remove {path.suffix} from the name")
        with replacing(path) as draft, PACKERS.get(path.suffix.lower(), nullcontext)(draft) as stream:
            if text_of is None:
                archive(stream)
            else:
                stream.writelines(text_of(entries(), **options))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
