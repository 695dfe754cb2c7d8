"""Parquet: a table with a row for each entry."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, BinaryIO

import numpy as np

from sparsum.io._entries import CHUNK
from sparsum.io._format import Contents, Format, Request, Saved, naming_faults
from sparsum.io._table.head import SAMPLE_ROWS
from sparsum.io._table.typed import METADATA, OPTIONS, read_typed


def _read(request: Request) -> Contents:
    import pyarrow as pa
    from pyarrow import parquet

    def checking() -> AbstractContextManager[None]:
        return naming_faults(request.path, "a Parquet file", (pa.ArrowException,))

    def start() -> tuple[Any, Any]:
        stream = stack.enter_context(request.path.open("rb"))
        with checking():
            file = parquet.ParquetFile(stream, page_checksum_verification=True)
            return file, next(file.iter_batches(SAMPLE_ROWS), None) or file.schema_arrow.empty_table()

    def rows(columns: list[str]) -> tuple[int, Iterable[Any]]:
        groups = request.readers.share.of(file.num_row_groups)
        counts = [file.metadata.row_group(k).num_rows for k in range(groups.stop)]

        def batches() -> Iterable[Any]:
            count = 0
            with checking():
                for group in groups:  # Given several, Arrow would read them all ahead.
                    for batch in file.iter_batches(CHUNK, [group], columns):
                        count += len(batch)
                        yield batch
                if count != sum(counts[groups.start :]):
                    raise OSError(f"it states {sum(counts[groups.start :]):,} rows, and holds {count:,}")

        return sum(counts[: groups.start]), batches()

    with ExitStack() as stack:
        file, first_rows = request.readers.step(start)
        with checking():
            return read_typed(request, first_rows, rows)


def _write(stream: BinaryIO, saved: Saved) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    if saved.dtype.is_complex:
        raise ValueError("Parquet holds no complex values: save as .mtx or .npz")
    entries = saved.entries()
    axes = ["row", "col"] if len(saved.shape) == 2 else [f"index{axis}" for axis in range(len(saved.shape))]
    fields = [*((name, pa.int64()) for name in axes), ("value", pa.from_numpy_dtype(entries.values.dtype))]
    schema = pa.schema(fields, {METADATA: json.dumps({"shape": saved.shape, "dtype": str(saved.dtype)})})
    with parquet.ParquetWriter(stream, schema, write_page_checksum=True) as writer:
        for indices, values, _ in entries.chunks():
            writer.write_table(pa.table([*(index.astype(np.int64) for index in indices), values], schema=schema))


PARQUET = Format("Parquet", _read, _write, OPTIONS, has_labels=True)
