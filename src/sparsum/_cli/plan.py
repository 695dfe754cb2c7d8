"""`sparsum plan`: an einsum plan from shapes, entry counts or files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from _sparsum_command.arguments import UsageError
from _sparsum_command.output import plain
from sparsum._cli import files
from sparsum._einsum.equation import parse
from sparsum._einsum.estimates import Degrees, Profile
from sparsum._einsum.plan import Plan
from sparsum._einsum.search import best_program
from sparsum._einsum.statistics import gather_statistics
from sparsum._ops.common.checks import checked_shape
from sparsum._pattern import Pattern, Shape

# Sizes are joined by x or by commas, never both, since 1,000x2 would be misread.
_SHAPE = re.compile(r"[(\[]?(?P<sizes>\d+(?:x\d+)*|(?:\d+,)*\d*)[)\]]?(?::(?P<entries>\d+))?")


class _Operand(NamedTuple):
    shape: Shape
    pattern: Pattern | None = None  # a file's
    profile: Profile | None = None  # assumed from a number of entries


def _evenly_spread(shape: Shape, entries: int) -> Profile:
    present = (max(1, min(size, entries)) for size in shape)
    return Profile(False, entries, tuple(Degrees(count, entries**2 / count) for count in present))


def _operand(text: str, reading: files.Reading) -> _Operand:
    if not (match := _SHAPE.fullmatch(re.sub(r"\s*([x,:])\s*", r"\1", text.lower().strip()))):
        if not Path(text).exists():
            raise UsageError(f"{text!r} is neither a file nor a shape such as 100x200, or 100x200:500 for 500 entries")
        A = files.as_tensor(files.load(Path(text), reading))
        return _Operand(tuple(A.shape), pattern=A._pattern)
    shape = checked_shape([int(size) for size in re.findall(r"\d+", match["sizes"])])
    if match["entries"] is None:
        return _Operand(shape)
    if (entries := int(match["entries"])) > math.prod(shape):
        raise UsageError(f"{text!r} has more entries than its {math.prod(shape):,} positions")
    return _Operand(shape, profile=_evenly_spread(shape, entries))


def run(equation: str, operands: list[str], output: Path | None, optimize: str, reading: files.Reading) -> None:
    shapes, patterns, assumed = zip(*(_operand(text, reading) for text in operands), strict=True)
    parsed = parse(equation, shapes)
    statistics = gather_statistics(parsed, patterns, is_counted=True)
    profiles = tuple(counted or guess for counted, guess in zip(statistics.profiles, assumed, strict=True))
    plan = Plan(best_program(parsed, statistics._replace(profiles=profiles), optimize, tiles=True))
    if output:
        plan.save(output)
    print(*map(plain, str(plan).split("\n")), sep="\n")
