"""Tables whose columns have types: Parquet's, and those of pandas, Polars and Arrow."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sparsum._ops.common.checks import checked_shape
from sparsum._text.numbers import Array
from sparsum.io._entries import CHUNK, HALF_DTYPES
from sparsum.io._format import Contents, Format, Request
from sparsum.io._table.collect import Batch, Layout, collect
from sparsum.io._table.columns import Choice, Sample, kind_of, role
from sparsum.io._table.head import SAMPLE_ROWS

OPTIONS = "ids", "value", "shared"
# The key under which a Parquet file that we save holds its shape and dtype.
METADATA = b"sparsum"
_UNNAMED_INDEX = "__index_level_"


def in_memory(table: Any) -> Format:
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(f"load_labelled needs a path, or a pandas, Polars or Arrow table, not {type(table).__name__}")

    def read(request: Request) -> Contents:
        import pyarrow as pa

        try:
            whole = pa.table(table)
        except (pa.ArrowException, TypeError) as error:
            raise ValueError(f"{request.path}: cannot be read as columns of one type each: {error}") from None
        return read_typed(request, whole[:SAMPLE_ROWS], lambda _: (0, whole.to_batches(CHUNK)))

    return Format("a table in memory", read, options=OPTIONS, has_labels=True)


def read_typed(request: Request, start: Any, rows: Callable[[list[str]], tuple[int, Iterable[Any]]]) -> Contents:
    """`rows` gives the number of this process's first row, and its record batches with at least the named columns."""
    index = _index_columns(start)
    names = [name for name in start.column_names if name in index or not name.startswith(_UNNAMED_INDEX)]
    if len(set(names)) < len(names):
        raise ValueError(f"{request.path}: two columns have one name, among {names}: rename one")
    # Arrow puts an index last, but one of several levels, as after groupby, holds the ids.
    if len(index) > 1 and request.ids is None and type(request.value) is not int:
        names.sort(key=lambda name: name not in index)
    saved = json.loads((start.schema.metadata or {}).get(METADATA, "{}"))
    shape = checked_shape(saved["shape"]) if "shape" in saved else None
    if shape and len(names) == len(shape) + 1 and request.ids is None and request.value is None:
        layout = Layout(tuple(range(len(shape))), len(shape), shape, shares_ends=True)
    else:
        choice = Choice(request, _sample(request, start, names))
        if len(index) == 1 and request.ids is None:
            choice.check_index(names.index(index[0]))
        layout = Layout(choice.ids, choice.value, is_square=len(choice.ids) == 2, shares_ends=not choice.has_users)
        layout = layout._replace(shape=shape if shape and layout.ids == tuple(range(len(shape))) else None)
    used = [names[k] for k in (*layout.ids, layout.value) if k is not None]

    def batches() -> Iterator[Batch]:
        first, parts = rows(used)
        for part in filter(len, parts):

            def error(row: int, cause: str, first: int = first) -> ValueError:
                return ValueError(f"{request.path}, row {first + row} (from 0): {cause}")

            ids = [_ids(request, part, name, error) for name in used[: len(layout.ids)]]
            yield Batch(ids, np.ones(len(part)) if layout.value is None else _values(part, used[-1], error), error)
            first += len(part)

    contents = collect(request, layout, batches, lambda: str(request.path))
    if layout.value is not None:
        contents.dtype = HALF_DTYPES.get(saved.get("dtype"))
        if not len(start):  # where no batch has shown the dtype
            values = _values(start[:0], used[-1], lambda _, cause: ValueError(f"{request.path}: {cause}"))
            contents.entries = contents.entries._replace(values=request.cast(values))
    return contents


def _index_columns(table: Any) -> list[str]:
    """Those of a pandas index, unless it only numbers the rows, as it still does after a shuffle or a filter."""
    from pyarrow import types

    levels = (table.schema.pandas_metadata or {}).get("index_columns", ())
    names = [name for name in levels if name in table.column_names]
    is_unnamed = len(names) == 1 and names[0].startswith(_UNNAMED_INDEX)
    return [] if is_unnamed and types.is_integer(table[names[0]].type) else names


def _sample(request: Request, start: Any, names: list[str]) -> Sample:
    from pyarrow import types

    columns = [["" if x is None else str(x) for x in start[name].to_pylist()] for name in names]
    kinds = []
    for name, fields in zip(names, columns, strict=True):
        kind = start[name].type.value_type if types.is_dictionary(start[name].type) else start[name].type
        if types.is_temporal(kind) and not types.is_duration(kind):
            kinds.append("date")
        elif "string" in str(kind) and not any(fields) and role(name) is None:
            kinds.append("text")
        else:
            kinds.append(kind_of(fields))
    shown = [",".join(row) for row in [names, *zip(*columns, strict=True)][:3]]
    return Sample(str(request.path), names, columns, kinds, shown)


Error = Callable[[int, str], ValueError]


def _filled(part: Any, name: str, error: Error) -> Any:
    import pyarrow as pa

    column = part[name].combine_chunks() if isinstance(part[name], pa.ChunkedArray) else part[name]
    if pa.types.is_dictionary(column.type):
        kind = pa.large_string() if pa.types.is_string_view(column.type.value_type) else column.type.value_type
        column = column.dictionary.cast(kind).take(column.indices)
    if column.null_count:
        raise error(column.is_null().index(True).as_py(), f"{name!r} is missing: drop such rows, or fill them")
    return column


def _ids(request: Request, part: Any, name: str, error: Error) -> Any:
    import pyarrow as pa
    from pyarrow import compute

    column = _filled(part, name, error)
    try:
        if not request.named or pa.types.is_floating(column.type):
            column = column.cast(pa.int64())
        if not request.named:
            return column.to_numpy()
        column = column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as fault:
        remedy = "pass ids=" if request.named else "for names use sparsum.io.load_labelled, or else pass ids="
        raise ValueError(f"{request.path}: column {name!r} holds no ids ({fault}); {remedy}") from None
    if (empty := compute.binary_length(column).index(0).as_py()) >= 0:
        raise error(empty, f"the name in {name!r} is empty")
    return column


def _values(part: Any, name: str, error: Error) -> Array:
    from pyarrow import ArrowInvalid, ArrowNotImplementedError, float64, types

    column = _filled(part, name, error)
    if "string" in str(column.type):
        with suppress(ArrowInvalid, ArrowNotImplementedError):  # A double would round large integers.
            column = column.cast("int64")
    if not (types.is_integer(column.type) or types.is_floating(column.type) or types.is_boolean(column.type)):
        try:
            column = column.cast(float64())
        except (ArrowInvalid, ArrowNotImplementedError) as fault:
            raise error(0, f"from here on, {name!r} does not hold numbers alone ({fault}); pass value=") from None
    return np.asarray(column.to_numpy(zero_copy_only=False))
