"""Edge lists and FROSTT tensors: text with a row for each entry."""

from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

import numpy as np

from sparsum._text.lines import Text, open_text
from sparsum.io._entries import Entries, widened
from sparsum.io._format import Contents, Format, Request, Saved
from sparsum.io._shares import shared_blocks
from sparsum.io._table import dialects
from sparsum.io._table.body import Body
from sparsum.io._table.collect import Layout, collect
from sparsum.io._table.columns import Choice, position
from sparsum.io._table.first_row import check_first_row
from sparsum.io._table.head import Head, read_head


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
    if request.header is None and not (head.has_header_row or head.sample.header) and said.shape is None:
        check_first_row(request, head.sample, contents, count)
    contents.is_undirected, contents.has_parallel_edges = said.is_undirected, said.has_parallel_edges
    return contents


def _layout(text: Text, request: Request, head: Head, base: int) -> tuple[Layout, int]:
    """With the number of fields in a row."""
    sample, shape = head.sample, None if request.named else head.said.shape
    width, has_users = len(sample.kinds), False
    if shape is None and not (width and (request.named or sample.columns[0])):
        raise text.error("found no entries" + ("" if request.named else ", and no comment such as '# shape: 5 7'"))
    is_as_we_save = head.said.shape is not None and not sample.header and width <= len(head.said.shape) + 1
    is_tensor = bool(base) or (shape is not None and len(shape) != 2)
    ids: tuple[int, ...]
    if request.ids is None and head.has_attributes and width == 3:
        ids, value = (0, 1), None if request.value is False else 2
    elif request.ids is None and (is_tensor or is_as_we_save):
        ids, value, width = _indices_then_value(request, head)
    else:
        choice = Choice(request, sample)
        ids, value, has_users = choice.ids, choice.value, choice.has_users
        if shape is not None and len(shape) != len(ids):
            raise text.error(f"the shape {shape} needs {len(shape)} columns of ids, and there are {len(ids)}")
    is_graph = not head.said.is_bipartite
    is_square = is_graph and len(ids) == 2 and not base
    return Layout(ids, value, shape, base, is_square, shares_ends=is_graph and not has_users), width


def _indices_then_value(request: Request, head: Head) -> tuple[tuple[int, ...], int | None, int]:
    """The ids, the value and the width, where the format or a stated shape fixes the order of the columns."""
    sample, shape = head.sample, head.said.shape
    first = 1 if sample.header and sample.header[0] in ("", dialects.ROW_NAMES) else 0
    found = len(sample.kinds) - first
    rank = max(found - 1, 1) if shape is None else len(shape)
    has_value = shape is None or found != rank
    width = first + rank + has_value
    if request.value is None or request.value is False:
        return tuple(range(first, first + rank)), width - 1 if has_value and request.value is None else None, width
    value = position(request, sample, request.value)
    return tuple(k for k in range(first, width) if k != value)[:rank], value, width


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
    options = "ids", "value", "header", "shared"
    return Format(name, partial(_read, base=base), write, options, is_text=True, has_labels=True)


FROSTT = edge_list(" ", "a FROSTT tensor", base=1)
