"""Edge lists and FROSTT tensors: text with a row for each entry."""

from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

import numpy as np

from sparsum._text.lines import Text, open_text
from sparsum._text.numbers import is_integer
from sparsum.io._entries import Entries, widened
from sparsum.io._format import Contents, Format, Request, Saved
from sparsum.io._shares import shared_blocks
from sparsum.io._table import dialects
from sparsum.io._table.body import Body
from sparsum.io._table.collect import Layout, collect
from sparsum.io._table.columns import Choice, is_word, position
from sparsum.io._table.head import HEADER_OR_NOT, Head, read_head


def _read(request: Request, *, base: int) -> Contents:
    readers = request.readers
    with ExitStack() as stack:
        text = readers.step(lambda: stack.enter_context(open_text(request.path)))
        head = readers.step(lambda: read_head(text, request))
        layout, width = _layout(text, request, head, base)
        body, blocks = Body(text, request, head, layout, width), shared_blocks(text, readers)
        contents = collect(request, layout, lambda: body.batches(blocks()), lambda: head.sample.where)
    counts, marks = zip(*readers.gather((len(contents.entries.values), body.has_end_mark)), strict=True)
    said, count = head.said, sum(counts)
    if said.entries is not None and (count != said.entries or not any(marks)):
        found = f"holds {count:,}" if count != said.entries else f"lacks its last line, {dialects.END_MARK.strip()!r}"
        cause = f"the file states {said.entries:,} entries but {found}, so it is cut short or was edited"
        raise text.error(f"{cause}; if it is whole, delete this line", 1)
    if request.header is None and not head.has_header_row and said.shape is None and not head.sample.header:
        _check_first_row(request, head, layout, contents, count)
    contents.is_undirected, contents.has_parallel_edges = said.is_undirected, said.has_parallel_edges
    return contents


def _layout(text: Text, request: Request, head: Head, base: int) -> tuple[Layout, int]:
    """With the number of fields in a row."""
    sample, shape = head.sample, None if request.named else head.said.shape
    width = len(sample.kinds)
    if shape is None and not (width and (request.named or sample.columns[0])):
        raise text.error("found no entries" + ("" if request.named else ", and no comment such as '# shape: 5 7'"))
    is_stated = head.said.shape is not None and not sample.header and width <= len(head.said.shape) + 1
    if dialects.quote_attributes in head.respellings and width == 3 and request.ids is None:
        ids, value = (0, 1), None if request.value is False else 2
    elif request.ids is None and (base or is_stated or (shape is not None and len(shape) != 2)):
        first = int(bool(sample.header) and (sample.header or [])[0] in ("", dialects.ROW_NAMES))
        rank = max(width - first - 1, 1) if head.said.shape is None else len(head.said.shape)
        has_value = head.said.shape is None or width != first + rank
        width, value = first + rank + has_value, first + rank if has_value else None
        if request.value is not None and request.value is not False:
            value = position(request, sample, request.value)
        ids = tuple(k for k in range(first, width) if k != value)[:rank]  # type: ignore[assignment]
        value = None if request.value is False else value
    else:
        choice = Choice(request, sample)
        ids, value = choice.ids, choice.value  # type: ignore[assignment]
        if shape is not None and len(shape) != len(ids):
            raise text.error(f"the shape {shape} needs {len(shape)} columns of ids, and there are {len(ids)}")
        is_graph = not head.said.is_bipartite
        return Layout(
            ids, value, shape, base, is_graph and len(ids) == 2 and not base, is_graph and not choice.has_users
        ), width
    return Layout(ids, value, shape, base, not base and len(ids) == 2, True), width


def _check_first_row(request: Request, head: Head, layout: Layout, contents: Contents, count: int) -> None:
    """Some headers show only in the whole file."""
    columns = head.sample.columns
    if count < 2 or len(columns[0]) < 2:
        return
    first = [column[0] for column in columns]
    if all(is_integer(field) and len(field) < 19 for column in columns[:2] for field in column) and is_integer(
        first[-1]
    ):
        # Rows, columns and entries; or nodes and edges, which may each be listed twice.
        limits = [int(first[0]), int(first[len(first) > 2])]
        holds_ids = all(
            int(field) <= limit for limit, column in zip(limits, columns, strict=False) for field in column[1:]
        )
        if holds_ids and first[-1] in (
            str(count - 1),
            *[f"{(count - 1) / 2:.1f}".removesuffix(".0")] * (len(first) == 2),
        ):
            cause = "the first row may be an entry, or the counts that start a METIS file and some edge lists"
            head.sample.refuse(request, cause, *HEADER_OR_NOT)
    if request.named and all(map(is_word, first)) and dialects.quote_tuples not in head.respellings:
        # Names are numbered as they appear, so the first row has the lowest numbers of each list.
        axes = list(zip(contents.entries.indices, contents.labels, strict=True))
        if all(index[1:].min() > max(other[0] for other, names in axes if names is own) for index, own in axes):
            cause = "no other row uses the names of the first, so it may be a header or an entry"
            head.sample.refuse(request, cause, *HEADER_OR_NOT)


def _write(stream: BinaryIO, saved: Saved, *, separator: str, base: int) -> None:
    if not base and len(saved.shape) != 2:
        raise ValueError(f"an edge list holds a matrix, but the shape is {saved.shape}: save as .tns or .npz")
    if saved.dtype.is_complex:
        raise ValueError("this format holds no complex values: save as .mtx or .npz")
    entries = saved.entries()
    stream.write(f"{dialects.count_line(len(entries.values))}# shape: {' '.join(map(str, saved.shape))}\n".encode())
    stream.writelines(table_body(chunk, separator, base) for chunk in entries.chunks())
    stream.write(dialects.END_MARK.encode())


def table_body(entries: Entries, separator: str, base: int) -> bytes:
    """Python's repr is exact, and unlike SciPy's writer it tells the real 1.0 from the integer 1."""
    columns = [*(index.astype(np.int64) + base for index in entries.indices), widened(entries.values)]
    row = separator.join(["%r"] * len(columns)) + "\n"
    return "".join(map(row.__mod__, zip(*(column.tolist() for column in columns), strict=True))).encode()


def edge_list(separator: str, name: str = "an edge list", base: int = 0) -> Format:
    """The separator is for writing. Reading finds it."""
    write = partial(_write, separator=separator, base=base)
    return Format(name, partial(_read, base=base), write, ("ids", "value", "header", "shared"), True, True)


FROSTT = edge_list(" ", "a FROSTT tensor", base=1)
