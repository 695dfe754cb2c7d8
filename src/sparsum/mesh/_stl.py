"""The STL format, as text and binary. It repeats each vertex in each triangle, so they are welded.

Not read through a library: meshio and trimesh both take a truncated binary file for an empty mesh.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sparsum._text.lines import Text, excerpt, open_text
from sparsum._text.numbers import Array, Column
from sparsum.mesh._binary import Binary, open_binary
from sparsum.mesh._polygons import Polygons, require_three_corners, welded
from sparsum.mesh._statements import batches, read_points, split_statement
from sparsum.mesh._triangulate import triangulated
from sparsum.mesh._write_rows import CHUNK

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

# The share of a mesh's size by which float32 may move a vertex. Near the origin it moves one a thousand times less.
_MAX_ROUNDING = 1e-4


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


def stl_bytes(polygons: Polygons) -> Iterator[bytes]:
    require_three_corners(polygons, "STL")
    if len(polygons.vertices) and not len(polygons.sizes):
        raise ValueError("STL holds only triangles, and the mesh has no faces: save its points as .ply, .off or .obj")
    vertices = polygons.vertices.astype(np.float64)
    _require_float32(vertices[np.unique(polygons.corners)])
    triangles = triangulated(polygons._replace(vertices=vertices))
    # A title that starts with "solid" makes some programs take the file for text.
    yield b"Binary STL".ljust(_TITLE_BYTES, b"\0") + len(triangles).to_bytes(4, "little")
    for start in range(0, len(triangles), CHUNK):
        points = vertices[triangles[start : start + CHUNK]]
        normals = np.cross(points[:, 1] - points[:, 0], points[:, 2] - points[:, 0])
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        records = np.zeros(len(points), _TRIANGLE)
        records["normal"], records["points"] = normals / np.where(lengths, lengths, 1), points
        yield records.tobytes()


def _require_float32(points: Array) -> None:
    if not (np.abs(points) <= np.finfo(np.float32).max).all():
        raise ValueError("STL holds no coordinate that is NaN, infinite or too large for float32: save as .ply")
    if len(points):
        moved, size = np.abs(points.astype(np.float32) - points).max(), np.ptp(points, axis=0).max()
        if moved > _MAX_ROUNDING * size:
            raise ValueError(
                f"STL holds float32, which would move a vertex by {moved:.3g} in a mesh of size {size:.3g}: "
                "centre the mesh on the origin, or save as .ply"
            )
