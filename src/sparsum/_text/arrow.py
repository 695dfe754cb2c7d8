"""Tidy text to columns, by Arrow's CSV reader. What it cannot read is left to the parsers that go row by row."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")

# More threads than this outrun the one that reads the file and keeps the results.
MOST_THREADS = 8
_TYPES = {"i": "int64", "r": "float64", "s": "large_string", "0": "null"}


def ahead(parse: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, in order, while threads parse the next few."""
    threads = min(torch.get_num_threads(), MOST_THREADS)
    started: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append((item, pool.submit(parse, item)))
            if len(started) > threads:
                first, future = started.popleft()
                yield first, future.result()
        yield from ((item, future.result()) for item, future in started)


def single_spaced(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" \n")


def arrow_columns(data: bytes, kinds: str, separator: str = " ", decimal_mark: str = ".") -> dict[int, Any] | None:
    """The columns by position, or None unless there are rows and each has a field for each of `kinds`.

    A kind is "i" for int64, "r" for float64, "s" for text, "0" for a field that is empty, or "-" for one to skip.
    """
    import pyarrow as pa
    from pyarrow import csv

    # Arrow would read 0x10 as 16. The search for one byte is many times quicker.
    if "i" in kinds and any(x in data and b"0" + x in data for x in (b"x", b"X")):
        return None
    if (is_quoted := b'"' in data) and not _quotes_whole_fields(data, separator):
        return None
    types = {str(k): _TYPES[kind] for k, kind in enumerate(kinds) if kind != "-"}
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=[*map(str, range(len(kinds)))]),
            csv.ParseOptions(delimiter=separator, quote_char=is_quoted and '"'),
            csv.ConvertOptions(
                column_types=types, include_columns=[*types], null_values=[""], decimal_point=decimal_mark
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = {int(k): table[k] for k in types if types[k] != "null"}
    if not len(table) or any(column.null_count for column in columns.values()):
        return None
    return {k: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for k, column in columns.items()}


def as_numbers(column: Any) -> NDArray[Any]:
    """An int64 or float64 column, in place. Its `to_numpy` would import pandas, and DLPack warns with NumPy 2.0."""
    dtype = np.int64 if column.type == _TYPES["i"] else np.float64
    return np.frombuffer(column.buffers()[1], dtype, column.offset + len(column))[column.offset :]


def _quotes_whole_fields(data: bytes, separator: str) -> bool:
    """Arrow passes over a stray quote, and would join the rows up to the next."""
    import pyarrow as pa
    from pyarrow import compute

    fields = f'^(?:(?:"(?:[^"\\n]|"")*"|[^"\\n{separator}]*)[{separator}\\n])*$'
    return bool(compute.match_substring_regex(pa.scalar(data), fields).as_py())
