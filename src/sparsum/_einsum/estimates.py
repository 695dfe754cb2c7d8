"""What the planner knows of an operand or an intermediate: labels, entries and degrees, as plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sparsum._einsum.equation import Equation, among, distinct


class Degrees(NamedTuple):
    """Along one dimension: how many indices have entries, and the sum of their squared counts."""

    present: float
    squares: float


class Profile(NamedTuple):
    """A sparse operand. A CSC one is `transposed`, since its entries are sorted by the second label first."""

    transposed: bool
    entries: float
    degrees: tuple[Degrees, ...]


class Overlap(NamedTuple):
    """Two sparse operands joined on one label: the multiplications in all, and those at the busiest index."""

    first: int
    second: int
    label: str
    work: float
    peak: float


class Statistics(NamedTuple):
    """A profile for each sparse operand and None for each dense one."""

    profiles: tuple[Profile | None, ...]
    overlaps: tuple[Overlap, ...] = ()


@dataclass(frozen=True)
class Node:
    """A dense array over `dense`, or a pattern over `sparse` with such an array at each entry.

    `skew` is how much longer than the average a label's runs look from an entry. `fewest` entries are certain.
    """

    sparse: str | None
    dense: str
    entries: float = 1
    fewest: float = 1
    present: Mapping[str, float] = field(default_factory=dict)
    skew: Mapping[str, float] = field(default_factory=dict)
    operand: int | None = None

    @property
    def labels(self) -> str:
        return (self.sparse or "") + self.dense


def volume(labels: str, sizes: Mapping[str, int]) -> int:
    return math.prod(map(sizes.__getitem__, labels))


def operand_node(equation: Equation, operand: int, profile: Profile | None) -> Node:
    spanned = equation.spanned(operand)
    if profile is None:
        return Node(None, distinct(spanned))
    degrees = dict(zip(equation.inputs[operand], profile.degrees, strict=True))
    present = {label: max(1, degrees[label].present) for label in spanned}
    skew = {label: max(1, degrees[label].squares * present[label] / max(1, profile.entries) ** 2) for label in spanned}
    labels = distinct(spanned[::-1] if profile.transposed else spanned)
    if labels in (equation.inputs[operand], equation.inputs[operand][::-1]):
        return Node(labels, "", profile.entries, profile.entries, present, skew, operand)
    return Node(labels, "", min(profile.entries, math.prod(present.values())), 0, present, skew)


def occupied(entries: float, labels: str, present: Mapping[str, float]) -> float:
    """How many positions along `labels` that many entries are likely to hit."""
    room = math.prod(min(present[label], 1e30) for label in labels[:8])
    return min(entries, -room * math.expm1(-entries / room) + 1)


def projected(node: Node, labels: str, dense: str) -> Node:
    """What remains of a sparse node on `labels`, with an array over `dense` at each entry."""
    if labels == node.sparse:
        return Node(labels, dense, node.entries, node.fewest, node.present, node.skew, node.operand)
    entries = occupied(node.entries, labels, node.present)
    return Node(labels, dense, entries, min(node.fewest, 1), node.present, node.skew)


def flattened(node: Node, sizes: Mapping[str, int]) -> Node:
    """A sparse node with its dense labels written into its pattern."""
    if not node.dense:
        return node
    copies, present = volume(node.dense, sizes), {label: max(1, sizes[label]) for label in node.dense}
    skew = dict.fromkeys(node.dense, 1.0)
    return Node(
        node.labels, "", node.entries * copies, node.fewest * copies, {**node.present, **present}, {**node.skew, **skew}
    )


def matches(a: Node, b: Node, statistics: Statistics) -> tuple[float, float]:
    """How many pairs of entries agree on the shared labels: an estimate, and how many certainly do."""
    shared = among(a.labels, b.labels)
    if not shared:
        return a.entries * b.entries, a.fewest * b.fewest
    known = {x.label: x for x in statistics.overlaps if {x.first, x.second} == {a.operand, b.operand}}
    present = {label: max(a.present[label], b.present[label]) for label in shared}
    # Without the counts themselves, Cauchy and Schwarz bound their dot product by the degrees.
    bounds = {
        label: known[label].work
        if label in known
        else a.entries * b.entries * math.sqrt(a.skew[label] * b.skew[label]) / present[label]
        for label in shared
    }
    tightest = min(shared, key=bounds.__getitem__)
    if len(shared) == 1:
        return bounds[tightest], known[tightest].peak if known else 0
    work = bounds[tightest] / math.prod(present[label] for label in shared if label != tightest)
    covered = [other.entries for own, other in ((a, b), (b, a)) if len(own.labels) == len(shared)]
    return min([max(work, min(a.entries, b.entries)), *covered]), 0
