"""The PLY format, as text and binary.

Not read through a library: meshio exits the process on a bad header, and trimesh accepts missing faces.
"""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsum._text.lines import Block, Text, open_text
from sparsum._text.numbers import Array, Column, parse_fields, plain_columns, split_rows
from sparsum.mesh._binary import WINDOW, Binary, open_binary
from sparsum.mesh._ply_header import CORNERS, Element, read_header
from sparsum.mesh._polygons import MAX_PLAIN_COLUMNS, Polygons, first_fault
from sparsum.mesh._write_rows import face_rows, vertex_rows

_BINARY_FORMAT = re.compile(rb'[\r\n][ \t"]*+format[ \t,;"]++binary', re.IGNORECASE)
# Where lines end in a lone CR, a line feed after the last one is the first byte of the data.
_END_HEADER = re.compile(rb"(?:(\r)|\n)[ \t]*+end[_ \t]++header[ \t]*+(?(1)[\r\n]|(?:\r\n|\r|\n))", re.IGNORECASE)


class Records(NamedTuple):
    """Some records of one element: the values of each wanted property, and the size of each face."""

    values: dict[str, Array]
    sizes: Array
    error: Callable[[int, str], ValueError]  # from a record's place among these, and a cause


def read_ply(path: Path) -> Polygons:
    with open_binary(path) as binary:
        end = _END_HEADER.search(binary.window)
        if _BINARY_FORMAT.search(binary.window, 0, end.end() if end else WINDOW):
            if end is None and len(binary.window) == WINDOW:
                raise binary.error(f"found no 'end_header' within the limit of {WINDOW:,} bytes")
            header = binary.window[: end.end() if end else WINDOW]
            text = Text(path, io.BytesIO(header))
            elements = read_header(text)
            binary.advance(len(header))
            polygons = _collect(elements, partial(_binary_records, binary))
            binary.expect_end()
            return polygons
    with open_text(path) as text:
        elements = read_header(text)
        polygons = _collect(elements, partial(_text_records, text))
        last = [*elements.values()][-1]
        text.expect_end(last.n_records, last.plural)
        return polygons


def _collect(elements: dict[str, Element], read: Callable[[Element], Iterator[Records]]) -> Polygons:
    vertices, corners, sizes = Column(np.float64), Column(np.int64), Column(np.int64)
    vertex = elements["vertex"]
    for element in elements.values():
        for records in read(element) if element.properties else ():
            if element is vertex:
                vertices.extend(np.column_stack([records.values[axis] for axis in vertex.wanted]))
            elif element.name == "face":
                if fault := first_fault(records.values[CORNERS], records.sizes, vertex.n_records):
                    raise records.error(fault[0], f"the face {fault[1]}")
                corners.extend(records.values[CORNERS])
                sizes.extend(records.sizes)
    return Polygons(vertices.finish().reshape(-1, len(vertex.wanted)), corners.finish(), sizes.finish())


def _text_records(text: Text, element: Element) -> Iterator[Records]:
    for block in chain.from_iterable(map(Block.pieces, text.blocks(element.n_records, element.plural))):
        yield _equal_rows(block, element) or _any_rows(block, element)


def _row_layout(text: Text, line: int, fields: list[str], element: Element) -> tuple[str, dict[str, slice]]:
    """Return the kind of each field of a row, and the fields that hold each property's values."""
    kinds, places = "", {}
    for name, _, length in element.properties.values():
        count = 1
        if length is not None and len(kinds) < len(fields):
            (count,) = parse_fields(text, line, [fields[len(kinds)]], "i")
            kinds += "i"
            if not 0 <= count <= len(fields) - len(kinds):
                raise text.error(f"a list should have {count} numbers, but {len(fields) - len(kinds)} follow", line)
        places[name] = slice(len(kinds), len(kinds) + count)
        kinds += ("i" if name == CORNERS else "r") * count
    # MeshLab has written more colours for a face than it declared. Right after the corners, more numbers are a fault.
    may_run_on = element.name == "face" and next(reversed(places)) != CORNERS
    if len(fields) < len(kinds) or (len(fields) > len(kinds) and not may_run_on):
        raise text.error(f"expected {len(kinds)} numbers for the header's properties, found {len(fields)}", line)
    return kinds.ljust(len(fields), "r"), places


def _equal_rows(block: Block, element: Element) -> Records | None:
    """Parse a block of plainly written rows whose lists all have the lengths of the first row's."""
    line, row = next(block.rows())
    try:
        kinds, places = _row_layout(block.source, line, row.split(), element)
    except ValueError:  # perhaps only an unusual separator
        return None
    columns = plain_columns(block, kinds, extra=False) if len(kinds) <= MAX_PLAIN_COLUMNS else None
    if columns is None or any(places[name].start == places[name].stop for name in element.wanted):
        return None
    lengths = {
        name: columns[places[name].start - 1] for name, _, length in element.properties.values() if length is not None
    }
    if any((column != column[0]).any() for column in lengths.values()):
        return None
    values = {name: np.column_stack(columns[places[name]]).ravel() for name in element.wanted}
    return Records(values, lengths.get(CORNERS, np.empty(0)), block.error)


def _any_rows(block: Block, element: Element) -> Records:
    values: dict[str, list[Any]] = {name: [] for name in element.wanted}
    sizes = []
    at_least = sum(1 if length is None else 2 for _, _, length in element.properties.values())
    for line, fields in split_rows(block, at_least):
        kinds, places = _row_layout(block.source, line, fields, element)
        numbers = parse_fields(block.source, line, fields, kinds)
        for name, column in values.items():
            column += numbers[places[name]]
        if CORNERS in values:
            sizes.append(places[CORNERS].stop - places[CORNERS].start)
    return Records({name: np.array(column) for name, column in values.items()}, np.array(sizes), block.error)


def _binary_records(binary: Binary, element: Element) -> Iterator[Records]:
    left = element.n_records
    while left:
        bounds = _equal_bounds(binary, element, left)
        bounds = _walk(binary, element, left) if bounds is None else bounds
        if not len(bounds):
            if len(binary.window) == WINDOW:
                raise binary.error(f"one of the {element.plural} is longer than the limit of {WINDOW:,} bytes")
            raise binary.cut_short(element.n_records - left, element.n_records, element.plural)
        values, sizes = {}, np.empty(0, np.int64)
        for column, (name, dtype, length) in enumerate(element.properties.values()):
            if name in element.wanted:
                offsets = bounds[:, column]
                if length is not None:
                    sizes = _numbers_at(binary.window, offsets, length).astype(np.int64)
                    firsts = offsets + length.itemsize - (sizes.cumsum() - sizes) * dtype.itemsize
                    offsets = np.repeat(firsts, sizes) + np.arange(sizes.sum()) * dtype.itemsize
                values[name] = _numbers_at(binary.window, offsets, dtype)
        yield Records(values, sizes, partial(_record_error, binary, bounds[:, 0]))
        binary.advance(int(bounds[-1, -1]))
        left -= len(bounds)


def _record_error(binary: Binary, starts: Array, record: int, cause: str) -> ValueError:
    return binary.error(cause, int(starts[record]))


def _numbers_at(data: bytes, offsets: Array, dtype: np.dtype[Any]) -> Array:
    at_every_byte: Array = np.ndarray(max(len(data) - dtype.itemsize + 1, 0), dtype, data, strides=(1,))
    return at_every_byte[offsets]


def _walk(binary: Binary, element: Element, at_most: int) -> Array:
    """Return a row for each whole record in the window: the offset of each property, and then of the record's end."""
    window, at, rows = binary.window, 0, list[list[int]]()
    while len(rows) < at_most:
        row = [at]
        for _, dtype, length in element.properties.values():
            count = 1
            if length is not None and at + length.itemsize <= len(window):
                count = int(np.frombuffer(window, length, 1, at)[0])
                if count < 0:
                    raise binary.error(f"a list cannot have {count} numbers", at)
            at += count * dtype.itemsize + (0 if length is None else length.itemsize)
            row.append(at)
        if at > len(window):
            break
        rows.append(row)
    return np.array(rows, np.int64)


def _equal_bounds(binary: Binary, element: Element, at_most: int) -> Array | None:
    """Return what `_walk` would, but only if all lists have the lengths of the first record's."""
    first = _walk(binary, element, 1)
    if not len(first):
        return None
    stride = int(first[0, -1])
    bounds: Array = first + stride * np.arange(min(at_most, len(binary.window) // stride))[:, None]
    for column, (_, _, length) in enumerate(element.properties.values()):
        if length is not None and np.ptp(_numbers_at(binary.window, bounds[:, column], length)):
            return None
    return bounds


def ply_bytes(polygons: Polygons) -> Iterator[bytes]:
    vertices, corners, sizes = polygons
    if len(vertices) > 2**31:
        raise ValueError("PLY numbers its vertices in 32 bits: save a mesh this large as .off")
    size = int(sizes.max(initial=1))
    length_fits_a_byte = size < 256
    # trimesh reads faces of mixed sizes only from text.
    is_binary = length_fits_a_byte and (sizes == size).all()
    header = [
        "ply",
        f"format {'binary_little_endian' if is_binary else 'ascii'} 1.0",
        f"element vertex {len(vertices)}",
        *(f"property {'double' if vertices.dtype == np.float64 else 'float'} {axis}" for axis in "xyz"),
        f"element face {len(sizes)}",
        f"property list {'uchar' if length_fits_a_byte else 'int'} int {CORNERS}",
        "end_header\n",
    ]
    yield "\n".join(header).encode()
    if is_binary:
        faces = np.empty(len(sizes), [("size", "u1"), ("corners", "<i4", (size,))])
        faces["size"], faces["corners"] = size, corners.reshape(-1, size)
        yield vertices.astype(vertices.dtype.newbyteorder("<"), copy=False).tobytes()
        yield faces.tobytes()
    else:
        yield from vertex_rows(vertices)
        yield from face_rows(corners, sizes)
