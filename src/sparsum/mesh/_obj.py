"""The Wavefront OBJ format.

Not read through a library: meshio misreads negative indices, and trimesh cuts polygons into triangles.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sparsum._text.lines import MAX_LINE, Text, excerpt, open_text
from sparsum._text.numbers import Array, Column, parse_fields, split_fields
from sparsum.mesh._polygons import Polygons, face_of, require_three_corners
from sparsum.mesh._statements import Row, batches, read_points, split_statement
from sparsum.mesh._write_rows import face_rows, vertex_rows

# Statements that add neither a vertex nor a face.
_SKIPPED = re.compile(
    "v[tnpc]|[gosplw]|mg|(?:use)?(?:mtl|map)(?:lib)?|lod|bevel|[cd]_interp|(?:shadow|trace)_obj|[cs]tech"
    "|cstype|deg|bmat|step|curv2?|parm|end"
)
# A damaged first vertex must not pass for a title.
_THREE_NUMBERS = re.compile(r"\s*+\S?(?:[\s,;]*+[-+]?\.?\d[-+.\deE]*+(?![^\s,;])){3,}+[\s,;]*+")
_TEXTURE_AND_NORMAL = re.compile(r'/(?<=\d/)-?\d*+(?:/-?\d*+)?(?![^\s,;"])')
_PLAIN_INTEGERS = re.compile(r"(?:\s*+-?\d{1,18}+(?!\S))*+\s*+", re.ASCII)


def read_obj(path: Path) -> Polygons:
    vertices, corners, sizes = Column(np.float64), Column(np.int64), Column(np.int64)
    n_vertices = 0
    highest, highest_line = 0, 0  # checked last, since a face may come before its vertices
    with open_text(path) as text:
        for batch in _joined_batches(text):
            points: list[Row] = []
            faces: list[Row] = []
            defined: list[int] = []  # the number of vertices above each face
            for line, row in batch:
                keyword, rest = split_statement(row)
                if keyword == "v":
                    points.append((line, rest))
                    n_vertices += 1
                elif keyword == "f":
                    faces.append((line, rest))
                    defined.append(n_vertices)
                elif keyword == "surf":
                    raise text.error("free-form surfaces are not supported: export the model as polygons", line)
                elif not _SKIPPED.fullmatch(keyword) and (n_vertices or _THREE_NUMBERS.fullmatch(row)):
                    raise text.error(f"{excerpt(row)} is not an OBJ statement", line)
            vertices.extend(read_points(text, points, extra=True))
            if faces:
                numbers, counts = _read_faces(text, faces, defined)
                if numbers.max() > highest:
                    highest, highest_line = int(numbers.max()), faces[face_of(int(numbers.argmax()), counts)][0]
                corners.extend(numbers - 1)
                sizes.extend(counts)
        if not n_vertices:
            raise text.error("found no vertices: expected lines such as 'v 0 1.5 2'")
        if highest > n_vertices:
            cause = f"the face names vertex {highest}, but there are {n_vertices} vertices, numbered from 1"
            raise text.error(cause, highest_line)
    return Polygons(vertices.finish().reshape(-1, 3), corners.finish(), sizes.finish())


def _joined_batches(text: Text) -> Iterator[list[Row]]:
    """Join each row that ends in a backslash to the next. The whole takes the number of its last line."""
    begun: list[str] = []
    length = 0
    for batch in batches(text, ("v", "f")):
        rows = []
        for line, row in batch:
            row = row.rstrip()
            if begun and split_statement(row)[0] in ("v", "f"):
                raise text.error("a new statement starts here, but the line before ends in a backslash", line)
            if row.endswith("\\"):
                begun.append(row[:-1])
                length += len(row)
                if length > MAX_LINE:
                    raise text.error(f"the continued line is longer than the limit of {MAX_LINE:,} characters", line)
            elif begun:
                rows.append((line, " ".join([*begun, row])))
                begun, length = [], 0
            else:
                rows.append((line, row))
        yield rows
    if begun:
        raise text.error("the file ends after a backslash, which promises another line")


def _read_faces(text: Text, faces: list[Row], defined: list[int]) -> tuple[Array, Array]:
    """Return the corners, numbered from 1, and the size of each face."""
    joined = _TEXTURE_AND_NORMAL.sub("", "\n".join(row for _, row in faces))
    rows = joined.split("\n")
    if _PLAIN_INTEGERS.fullmatch(joined):
        numbers, sizes = np.array(joined.split(), np.int64), np.array([len(row.split()) for row in rows])
    else:
        fields = [split_fields(row, 3) for row in rows]
        parsed = [parse_fields(text, line, row, "i" * len(row)) for (line, _), row in zip(faces, fields, strict=True)]
        numbers, sizes = np.array([n for face in parsed for n in face], np.int64), np.array(list(map(len, parsed)))
    if sizes.min() < 3:
        raise text.error(f"a face needs at least 3 corners, but this lists {sizes.min()}", faces[sizes.argmin()][0])
    absolute = np.where(numbers < 0, numbers + np.repeat(defined, sizes) + 1, numbers)
    if absolute.min() < 1:
        at = int((absolute < 1).argmax())
        face = face_of(at, sizes)
        reason = f"only {defined[face]} vertices come before it" if numbers[at] else "vertices are numbered from 1"
        raise text.error(f"the face names vertex {numbers[at]}, but {reason}", faces[face][0])
    return absolute, sizes


def obj_bytes(polygons: Polygons) -> Iterator[bytes]:
    require_three_corners(polygons, "OBJ")
    if not len(polygons.vertices):
        raise ValueError("OBJ has no header, so an empty mesh would leave an empty file: save as .off or .ply")
    yield from vertex_rows(polygons.vertices, "v ")
    yield from face_rows(polygons.corners + 1, polygons.sizes, "f")
