"""The STL format, as text and binary. It repeats each vertex in each triangle, so they are welded.

Not read through a library: meshio and trimesh both take a truncated binary file for an empty mesh.
"""

import codecs
import re
from pathlib import Path

import numpy as np

from sparsum._text.lines import Text, excerpt, open_text
from sparsum._text.numbers import Array, Column
from sparsum.mesh._binary import Binary, open_binary
from sparsum.mesh._polygons import Polygons, welded
from sparsum.mesh._statements import batches, read_points, split_statement

_TITLE_BYTES = 80
_HEADER_BYTES = _TITLE_BYTES + 4
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("points", "<f4", (3, 3)), ("attribute", "<u2")])
# Binary titles often start with "solid" too. But text has none of these bytes, and the top byte of a count below
# 150 million is one of them; for larger counts, the first triangles will hold one.
_CONTROL = re.compile(rb"[\x00-\x08]")
_PROBE_BYTES = _HEADER_BYTES + 20 * _TRIANGLE.itemsize
# The exception: C programs leave NULs after the name of a text file's solid, and at its end.
_CLOSING_KEYWORD = re.compile(rb"[\r\n][ \t]*+end[ \t]*+(?:loop|solid)", re.IGNORECASE)

# For each state of a text file, the keywords that may come next and the states that they lead to.
_GRAMMAR = {
    "start": {"solid": "named"},
    "named": {"facet": "facet", "endsolid": "end", "color": "named", "solid": "named"},
    "facet": {"outer": "no corners"},
    "no corners": {"vertex": "one corner"},
    "one corner": {"vertex": "two corners"},
    "two corners": {"vertex": "three corners"},
    "three corners": {"endloop": "closed"},
    "closed": {"endfacet": "between"},
    "between": {"facet": "facet", "endsolid": "end"},
    "end": {"solid": "named"},
}
_FUSED = {"facetnormal": "facet", "outerloop": "outer"}


def read_stl(path: Path) -> Polygons:
    with open_binary(path) as binary:
        if _is_binary(binary.window[:_PROBE_BYTES]):
            return _triangles(_binary_points(binary))
    with open_text(path) as text:
        return _triangles(_text_points(text))


def _is_binary(start: bytes) -> bool:
    if not _CONTROL.search(start) or start.startswith(codecs.BOM_UTF16_LE + b"s"):
        return False
    # A binary title may hold any words, so they count only if nothing but NULs follows it.
    return not _CLOSING_KEYWORD.search(start, _TITLE_BYTES if start[_TITLE_BYTES:].strip(b"\0") else 0)


def _triangles(points: Array) -> Polygons:
    return welded(Polygons(points, np.arange(len(points)), np.full(len(points) // 3, 3, np.int64)))


def _binary_points(binary: Binary) -> Array:
    if len(binary.window) < _HEADER_BYTES:
        raise binary.error(f"the binary file ends inside its header of {_HEADER_BYTES} bytes", len(binary.window))
    left = count = int.from_bytes(binary.window[_TITLE_BYTES:_HEADER_BYTES], "little")
    binary.advance(_HEADER_BYTES)
    points = Column(np.float32)
    while left:
        held = min(left, len(binary.window) // _TRIANGLE.itemsize)
        if not held:
            raise binary.cut_short(count - left, count, "triangles")
        points.extend(np.frombuffer(binary.window, _TRIANGLE, held)["points"])
        binary.advance(held * _TRIANGLE.itemsize)
        left -= held
    # A count of zero before more bytes is one that the writer never filled in.
    binary.expect_end(padding=b"\0" if count else b"")
    return points.finish().reshape(-1, 3)


def _text_points(text: Text) -> Array:
    points, state = Column(np.float64), "start"
    for batch in batches(text, ("facet", "facetnormal")):
        rows = []
        for line, row in batch:
            keyword, rest = split_statement(row)
            keyword = "end" + split_statement(rest)[0] if keyword == "end" else _FUSED.get(keyword, keyword)
            if keyword in _GRAMMAR[state]:
                state = _GRAMMAR[state][keyword]
            elif state != "start" or keyword in ("facet", "vertex"):  # anything else up there is a title
                raise text.error(f"expected {next(iter(_GRAMMAR[state]))!r}, found {excerpt(row)}", line)
            if keyword == "vertex":
                rows.append((line, rest))
        points.extend(read_points(text, rows, extra=False))
    if state != "end":
        raise text.error("found no 'solid' header" if state == "start" else "the file ends before 'endsolid'")
    return points.finish().reshape(-1, 3)
