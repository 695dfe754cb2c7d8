"""Vertices and faces as lines of text."""

from collections.abc import Iterator
from itertools import islice

from sparsum._text.lines import MAX_LINE
from sparsum._text.numbers import Array

# Vertices or faces written at a time, since as Python objects they take many times their memory.
CHUNK = 1 << 14


def vertex_rows(vertices: Array, prefix: str = "") -> Iterator[bytes]:
    """Python's repr is the shortest text that reads back as the same float64."""
    for start in range(0, len(vertices), CHUNK):
        yield "".join(f"{prefix}{x!r} {y!r} {z!r}\n" for x, y, z in vertices[start : start + CHUNK].tolist()).encode()


def face_rows(corners: Array, sizes: Array, keyword: str = "") -> Iterator[bytes]:
    """Each row starts with the `keyword`, or without one with the number of its corners."""
    for start in range(0, len(sizes), CHUNK):
        counts = sizes[start : start + CHUNK].tolist()
        numbers, corners = map(str, corners[: sum(counts)].tolist()), corners[sum(counts) :]
        rows = [f"{keyword or count} {' '.join(islice(numbers, count))}" for count in counts]
        if len(longest := max(rows, key=len)) > MAX_LINE:
            raise ValueError(
                f"face {start + rows.index(longest)} needs a line longer than the limit of {MAX_LINE:,} characters: "
                "cut it into smaller faces"
            )
        yield "\n".join([*rows, ""]).encode()
