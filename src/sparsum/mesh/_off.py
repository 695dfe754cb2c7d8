"""The OFF mesh format, with its variants that add colours, normals or texture coordinates."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from sparsum._text.lines import Block, Text, content, open_text
from sparsum._text.numbers import Array, Column, parse_counts, parse_fields, plain_columns, read_columns, split_rows
from sparsum.mesh._polygons import MAX_PLAIN_COLUMNS, Polygons, first_fault
from sparsum.mesh._write_rows import face_rows, vertex_rows

# ModelNet fuses the counts to the keyword: "OFF798 728 0". Words after it make the line a title.
_KEYWORD = re.compile(r'[\s"]*+(?:ST)?[CN]{0,2}(4?n?)OFF[\s,;"]*+(BINARY|[-+\d].*|$)', re.IGNORECASE)
# The format lets a file leave the keyword out.
_COUNTS = re.compile(r"\s*+\d++\s++\d++\s++\d++\s*+")


def read_off(path: Path) -> Polygons:
    vertices, corners, sizes = Column(np.float64), Column(np.int64), Column(np.int64)
    with open_text(path) as text:
        n_vertices, n_faces = _read_header(text)
        for block in text.blocks(n_vertices, "vertices"):
            vertices.extend(np.column_stack(read_columns(block, "rrr", extra=True)))
        for block in chain.from_iterable(map(Block.pieces, text.blocks(n_faces, "faces"))):
            block_corners, block_sizes = _equal_faces(block) or _any_faces(block)
            if fault := first_fault(block_corners, block_sizes, n_vertices):
                raise block.error(fault[0], f"the face {fault[1]}")
            corners.extend(block_corners)
            sizes.extend(block_sizes)
        text.expect_end(n_faces, "faces")
    return Polygons(vertices.finish().reshape(-1, 3), corners.finish(), sizes.finish())


def _read_header(text: Text) -> tuple[int, int]:
    rows = filter(None, map(content, text.header_lines()))
    for row in rows:
        if _COUNTS.fullmatch(row):
            break
        if keyword := _KEYWORD.match(row):
            if keyword[1] or keyword[2].upper() == "BINARY":
                raise text.error("only text OFF in three dimensions is supported, not 4OFF, nOFF or BINARY")
            row = keyword[2] or next(rows, "")
            break
    else:
        raise text.error("found no 'OFF' header", 1)
    # Writers leave out the edge count or put anything there, and nothing depends on it.
    n_vertices, n_faces, *_ = parse_counts(text, row, (2, 3), "vertices, faces and edges")
    return n_vertices, n_faces


def _equal_faces(block: Block) -> tuple[Array, Array] | None:
    """Parse a block of plainly written faces that all have the same number of corners."""
    first = block.text.split(maxsplit=1)[0]
    size = int(first) if len(first) <= 2 and first.isdecimal() else 0
    if not 1 <= size < MAX_PLAIN_COLUMNS:
        return None
    columns = plain_columns(block, "i" * (1 + size), extra=True)
    if columns is None or (columns[0] != size).any():
        return None
    return np.column_stack(columns[1:]).ravel(), columns[0]


def _any_faces(block: Block) -> tuple[Array, Array]:
    text = block.source
    corners: list[int] = []
    sizes: list[int] = []
    for line, fields in split_rows(block, 2):
        (size,) = parse_fields(text, line, fields[:1], "i")
        if size < 1:
            raise text.error(f"a face cannot have {size} corners", line)
        if size >= len(fields):
            raise text.error(f"the face should have {size} corners, but lists {len(fields) - 1}", line)
        corners += parse_fields(text, line, fields[1:], "i" * size)
        sizes.append(size)
    return np.array(corners, np.int64), np.array(sizes, np.int64)


def off_bytes(polygons: Polygons) -> Iterator[bytes]:
    yield f"OFF\n{len(polygons.vertices)} {len(polygons.sizes)} 0\n".encode()
    yield from vertex_rows(polygons.vertices)
    yield from face_rows(polygons.corners, polygons.sizes)
