"""A plan as versioned JSON. Its steps are not saved: they follow from the equation, shapes, path and counts."""

import json
import os
from typing import Any

from sparsum._atomic import replacing
from sparsum._einsum.equation import EinsumError, parse
from sparsum._einsum.estimates import Degrees, Overlap, Profile, Statistics
from sparsum._einsum.program import Program, lower
from sparsum._einsum.search import checked_path
from sparsum._ops.common.checks import checked_shape

FORMAT = "sparsum einsum plan"
VERSION = 1
# A network of ten thousand tensors takes about a megabyte.
MOST_BYTES = 16 << 20


def save(program: Program, path: str | os.PathLike[str]) -> None:
    statistics = program.statistics
    record = {
        "format": FORMAT,
        "version": VERSION,
        "equation": str(program.equation),
        "shapes": program.equation.shapes,
        "path": program.path,
        "sparse": [profile and profile._asdict() for profile in statistics.profiles],
        "overlaps": [overlap._asdict() for overlap in statistics.overlaps],
    }
    with replacing(path) as stream:
        stream.write(f"{json.dumps(record)}\n".encode())


def _count(number: Any) -> float:
    if type(number) not in (int, float) or not 0 <= number < 2.0**130:
        raise ValueError(f"{number!r} is not a count")
    return float(number)


def _profile(record: Any, rank: int) -> Profile:
    degrees = tuple(Degrees(*map(_count, pair)) for pair in record["degrees"])
    if len(degrees) != rank or (record["transposed"] and rank != 2):
        raise ValueError(f"the counts {record!r} do not describe an operand of {rank} dimensions")
    return Profile(bool(record["transposed"]), _count(record["entries"]), degrees)


def _program(record: Any) -> Program:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"it does not declare the format {FORMAT!r}")
    if type(record["version"]) not in (int, float):
        raise ValueError(f"its version {record['version']!r} is not a number")
    if record["version"] != VERSION:
        raise ValueError(f"it has version {record['version']!r}, and this sparsum reads {VERSION}: upgrade sparsum")
    equation = parse(record["equation"], [checked_shape(shape) for shape in record["shapes"]])
    described = zip(record["sparse"], equation.shapes, strict=True)
    profiles = tuple(None if own is None else _profile(own, len(shape)) for own, shape in described)
    overlaps = [
        Overlap(int(x["first"]), int(x["second"]), str(x["label"]), _count(x["work"]), _count(x["peak"]))
        for x in record["overlaps"]
    ]
    return lower(
        equation, Statistics(profiles, tuple(overlaps)), checked_path(record["path"], len(profiles)), tiles=True
    )


def load(path: str | os.PathLike[str]) -> Program:
    with open(path, "rb") as file:
        text = file.read(MOST_BYTES + 1)
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES:,} bytes")
        return _program(json.loads(text))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise EinsumError(f"{os.fspath(path)!r} is not a plan that can be run: {cause}") from None
