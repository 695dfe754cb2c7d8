"""einsum's language: from an equation and shapes to labels with sizes."""

import itertools
import operator
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sparsum._pattern import Shape

ELLIPSIS = "..."
# torch's sublist form numbers its labels in this order.
LETTERS = string.ascii_uppercase + string.ascii_lowercase
FIRST_WIDE_LABEL = 0x4E00


class EinsumError(RuntimeError, ValueError):
    """torch raises the one for a malformed contraction, and NumPy and opt_einsum the other."""


def label_for(number: int) -> str:
    return LETTERS[number] if number < len(LETTERS) else chr(FIRST_WIDE_LABEL + number)


def unused_labels(taken: str) -> Iterator[str]:
    return (label for label in map(label_for, itertools.count()) if label not in taken)


def among(labels: str, others: Any) -> str:
    return "".join(label for label in labels if label in others)


def without(labels: str, others: Any) -> str:
    return "".join(label for label in labels if label not in others)


def distinct(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


@dataclass(frozen=True)
class Equation:
    """One label a dimension, with any ellipsis spelled out."""

    inputs: tuple[str, ...]
    output: str
    shapes: tuple[Shape, ...]
    sizes: dict[str, int]

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    def spanned(self, operand: int) -> str:
        """An operand's labels without those that it broadcasts, repeats included."""
        pairs = zip(self.inputs[operand], self.shapes[operand], strict=True)
        return "".join(label for label, size in pairs if size == self.sizes[label])

    def has_sparse_result(self, is_sparse: Sequence[bool]) -> bool:
        """Whether a sparse operand keeps all its labels, or two or more remain within operands joined by sums."""
        output = set(self.output)
        groups: list[set[str]] = []
        for labels in map(set, itertools.compress(self.inputs, is_sparse)):
            if labels <= output:
                return True
            joined = [group for group in groups if (group & labels) - output]
            groups = [group for group in groups if group not in joined] + [labels.union(*joined)]
        return len(output) >= 2 and any(output <= group for group in groups)


def from_sublists(args: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The equation and operands of `operand, [labels], operand, [labels], ..., [output labels]`."""

    def spelled(sublist: Any) -> str:
        try:
            numbers = [item if item is ... else operator.index(item) for item in sublist]
        except TypeError:
            raise EinsumError(
                f"einsum needs an equation, or a list of integers after each operand, not {sublist!r}"
            ) from None
        if any(number is not ... and not 0 <= number < 2**15 for number in numbers):
            raise EinsumError(f"the labels in {sublist!r} must be integers from 0 to {2**15 - 1}")
        return "".join(ELLIPSIS if number is ... else label_for(number) for number in numbers)

    paired = len(args) - len(args) % 2
    output = f"->{spelled(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(spelled, args[1:paired:2])) + output, tuple(args[:paired:2])


def _split(term: str, owner: str) -> tuple[str, bool, str]:
    before, dots, after = term.partition(ELLIPSIS)
    for label in before + after:
        if label.isascii() and not label.isalnum():
            raise EinsumError(
                f"{owner} has the subscripts {term!r}, where {label!r} is no label: use letters and at most one '...'"
            )
    return before, bool(dots), after


def _sizes(inputs: Sequence[str], shapes: Sequence[Shape], spare: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    owners: dict[str, int] = {}
    for operand, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[str, int] = {}
        for label, size in zip(labels, shape, strict=True):
            name = "a dimension under '...'" if label in spare else f"label {label!r}"
            if own.setdefault(label, size) != size:
                raise EinsumError(f"{name} repeats in operand {operand} with the sizes {own[label]} and {size}")
            if sizes.get(label, 1) == 1:
                sizes[label], owners[label] = size, operand
            elif size not in (1, sizes[label]):
                raise EinsumError(
                    f"{name} has size {size} in operand {operand}, but size {sizes[label]} in operand {owners[label]}: "
                    "the sizes must match, or one must be 1"
                )
    return sizes


def parse(text: str, shapes: Sequence[Shape]) -> Equation:
    left, arrow, right = text.translate(dict.fromkeys(map(ord, string.whitespace))).partition("->")
    terms = [_split(term, f"operand {operand}") for operand, term in enumerate(left.split(","))]
    if len(terms) != len(shapes):
        raise EinsumError(f"the equation {text!r} has {len(terms)} operand(s), but {len(shapes)} were given")
    hidden = [len(shape) - len(before + after) for (before, _, after), shape in zip(terms, shapes, strict=True)]
    for operand, ((before, dots, after), count) in enumerate(zip(terms, hidden, strict=True)):
        if count < 0 or (count and not dots):
            raise EinsumError(
                f"operand {operand} has the {len(before + after)} label(s) {before + after!r}, "
                f"but {len(shapes[operand])} dimension(s), in the shape {tuple(shapes[operand])}"
            )
    spare = "".join(itertools.islice(unused_labels(text), max(hidden)))
    inputs = tuple(a + spare[len(spare) - count :] + b for (a, _, b), count in zip(terms, hidden, strict=True))
    counts = Counter("".join(inputs))
    if arrow:
        before, dots, after = _split(right, "the output")
        output = before + spare * dots + after
    else:
        output = spare + "".join(sorted(label for label in counts if counts[label] == 1 and label not in spare))
    for label in output:
        if label not in counts or output.count(label) > 1:
            raise EinsumError(f"the output's label {label!r} {'repeats' if label in counts else 'is in no operand'}")
    return Equation(inputs, output, tuple(map(tuple, shapes)), _sizes(inputs, shapes, spare))
