"""A path turned into steps, with a kernel and a layout for each. It holds no tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sparsum._einsum.equation import Equation, without
from sparsum._einsum.estimates import Node, Statistics, operand_node, volume
from sparsum._einsum.steps import Chooser, Step

Path = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Program:
    """Terms are numbered: the operands, and then each step's result. A step comes with its inputs' numbers."""

    equation: Equation
    statistics: Statistics
    path: Path
    operands: tuple[Node, ...]
    steps: tuple[tuple[tuple[int, ...], Step], ...]
    is_sparse: bool
    # The operands that must first lose a broadcast dimension or a repeated label.
    untidy: frozenset[int]
    # The most elements that any step is certain to hold, and which step that is.
    certain_size: int
    certain_step: int
    # The first step whose sparse product has too many positions to number, if there is one.
    uncountable_step: int | None
    # Whether integers become int64, as in torch wherever it calls `sum` on an operand.
    widens: bool

    @property
    def last(self) -> Node:
        return self.steps[-1][1].result if self.steps else self.operands[0]


def _numbered(path: Path, count: int) -> list[list[int]]:
    live, groups = list(range(count)), list[list[int]]()
    for positions in (step for step in path if step):
        group = [live[position] for position in positions]
        live = [term for term in live if term not in group] + [group[0] if len(group) == 1 else count + len(groups)]
        groups += [group] * (len(group) > 1)
    return groups


def _lifetimes(equation: Equation, nodes: Sequence[Node], groups: Sequence[list[int]]) -> dict[str, int]:
    """When each label is last used. Laying the longest-lived innermost keeps them contiguous from step to step."""
    labels, last_use = [set(node.labels) for node in nodes], dict.fromkeys(equation.sizes, -1)
    for number, group in enumerate(groups):
        seen: set[str] = set()
        for term in group:
            last_use.update(dict.fromkeys(seen & labels[term], number))
            seen |= labels[term]
        labels.append(seen)
    return last_use | {label: len(groups) + place for place, label in enumerate(equation.output)}


def lower(equation: Equation, statistics: Statistics, path: Path, tiles: bool) -> Program:
    chooser, count = Chooser(equation, statistics, tiles), len(equation.inputs)
    nodes = [operand_node(equation, operand, profile) for operand, profile in enumerate(statistics.profiles)]
    groups = _numbered(path, count)
    lifetimes = _lifetimes(equation, nodes, groups)
    uses = {label: int(label in equation.output) for label in equation.sizes}
    for label in "".join(node.labels for node in nodes):
        uses[label] += 1
    steps: list[tuple[tuple[int, ...], Step]] = []

    def kept(terms: Sequence[int]) -> str:
        counts = Counter("".join(nodes[term].labels for term in terms))
        return "".join(sorted((x for x in counts if uses[x] > counts[x]), key=lifetimes.__getitem__))

    def append(terms: Sequence[int], step: Step) -> int:
        for label in "".join(node.labels for node in step.nodes):
            uses[label] -= 1
        for label in step.result.labels:
            uses[label] += 1
        steps.append((tuple(next(term for term in terms if nodes[term] is node) for node in step.nodes), step))
        nodes.append(step.result)
        return len(nodes) - 1

    def reduced(term: int) -> int:
        keep = kept([term])
        return (
            term
            if len(keep) == len(nodes[term].labels)
            else append([term], chooser.reduction(nodes[term], keep, count == 1))
        )

    def combined(terms: list[int], is_last: bool) -> int:
        # What no fused kernel takes is contracted from the left.
        while not (step := chooser.step([nodes[term] for term in terms], kept(terms), is_last)):
            terms = [combined(terms[:2], False), *terms[2:]]
        return append(terms, step)

    made = [reduced(0)] if count == 1 else []
    for group in groups:
        terms = [reduced(term) if term < count else made[term - count] for term in group]
        made.append(combined(terms, group is groups[-1]))
    sizes = [int(step.result.fewest) * volume(step.result.dense, equation.sizes) for _, step in steps]
    size, number = max(((size, number) for number, size in enumerate(sizes)), default=(0, 0))
    untidy = frozenset(i for i, labels in enumerate(equation.inputs) if len(labels) != len(nodes[i].labels))
    uncountable = next((i for i, (_, step) in enumerate(steps) if not step.is_countable), None)
    sums = (without(step.nodes[0].labels, step.result.labels) for _, step in steps if step.kernel == "sum")
    widens = any(count == 1 or volume(labels, equation.sizes) != 1 for labels in sums)
    operands, is_sparse = tuple(nodes[:count]), chooser.is_sparse
    return Program(
        equation, statistics, path, operands, tuple(steps), is_sparse, untidy, size, number, uncountable, widens
    )
