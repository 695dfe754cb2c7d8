"""Finding a path: opt_einsum's optimisers for dense networks, and a beam search on entries for the rest."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sparsum._einsum.equation import EinsumError, Equation, distinct
from sparsum._einsum.estimates import Node, Statistics, operand_node
from sparsum._einsum.program import Path, Program, lower
from sparsum._einsum.steps import ELEMENT, Chooser, Step

# The beam keeps this many states over the square of the operands: up to five operands, that is all of them.
BEAM_BUDGET = 1600
# From this many operands the beam is narrow, and the best dense order is tried as well.
LARGE_NETWORK = 8
# Fused steps are sought among at most this many dense neighbours of a sparse node.
MOST_NEIGHBOURS = 6
# Up to this many operands an exhaustive search takes about a millisecond.
MOST_FOR_OPTIMAL = 5


def checked_path(path: Any, operands: int) -> Path:
    """A path in opt_einsum's form: each step names positions in the list of remaining terms, and appends its result."""
    try:
        steps = tuple(tuple(map(operator.index, step)) for step in path if not isinstance(step, str))
    except TypeError:
        raise EinsumError(f"a path is a list of tuples of operand positions, not {path!r}") from None
    for number, step in enumerate(steps):
        if not step or len(set(step)) < len(step) or not 0 <= min(step) <= max(step) < operands:
            raise EinsumError(f"step {number} of the path is {step}, but needs distinct operands below {operands}")
        operands -= len(step) - 1
    if operands != 1:
        raise EinsumError(f"the path leaves {operands} operands uncontracted: add steps until one remains")
    return steps


def dense_path(equation: Equation, optimize: Any) -> Path:
    import opt_einsum

    count = len(equation.inputs)
    if optimize == "auto" and count <= MOST_FOR_OPTIMAL:
        optimize = "optimal"
    if isinstance(optimize, str):
        try:
            optimize = opt_einsum.paths.get_path_fn(optimize)
        except KeyError as error:
            raise EinsumError(f"optimize is {optimize!r}: {error.args[0]}") from None
    if count <= 2:
        return (tuple(range(count)),)
    # Optimisers take logarithms of sizes, and an empty dimension makes every order free.
    sizes = {label: max(1, size) for label, size in equation.sizes.items()}
    inputs = [frozenset(equation.spanned(operand)) for operand in range(count)]
    return checked_path(optimize(inputs, frozenset(equation.output), sizes, None), count)


class _State(NamedTuple):
    """Terms in the path's order, each under the set of operands that it holds, as bits."""

    cost: float
    terms: dict[int, Node]
    path: Path


def _groups(terms: dict[int, Node]) -> Iterator[tuple[int, ...]]:
    """Pairs that share a label, and the groups that a fused kernel might take."""
    holders: dict[str, list[int]] = {}
    for bits, node in terms.items():
        for label in node.labels:
            holders.setdefault(label, []).append(bits)
    pairs = dict.fromkeys(pair for held in holders.values() for pair in itertools.combinations(held[:16], 2))
    yield from itertools.combinations(terms, 2) if len(terms) <= MOST_FOR_OPTIMAL else pairs or [tuple(terms)[:2]]
    for bits, node in terms.items():
        if node.sparse is not None:
            near = dict.fromkeys(other for label in node.labels for other in holders[label] if other != bits)
            dense = [other for other in near if terms[other].sparse is None][:MOST_NEIGHBOURS]
            sparse = [other for other in near if terms[other].sparse is not None][:MOST_NEIGHBOURS]
            fused = [itertools.combinations(dense, count) for count in range(2, len(dense) + 1)]
            yield from ((bits, *others) for others in itertools.chain(*fused, itertools.combinations(sparse, 2)))


def _beam_search(equation: Equation, statistics: Statistics) -> Path:
    chooser, count = Chooser(equation, statistics, tiles=False), len(equation.inputs)
    nodes = [operand_node(equation, operand, profile) for operand, profile in enumerate(statistics.profiles)]
    # The output counts as one more operand, which no step takes.
    owners = {label: (label in equation.output) << count for label in equation.sizes}
    for operand, node in enumerate(nodes):
        owners.update({label: owners[label] | 1 << operand for label in node.labels})

    def needed(labels: str, bits: int) -> str:
        return "".join(label for label in distinct(labels) if owners[label] & ~bits)

    for operand, node in enumerate(nodes):
        if (keep := needed(node.labels, 1 << operand)) != node.labels:
            nodes[operand] = chooser.reduction(node, keep, False).result
    # Steps are looked up by their nodes' identities, so the nodes are kept beside them.
    known: dict[tuple[int, ...], tuple[Step | None, Sequence[Node]]] = {}
    levels: list[dict[frozenset[int], _State]] = [{} for _ in range(count + 1)]
    levels[count][frozenset()] = _State(0, {1 << operand: node for operand, node in enumerate(nodes)}, ())
    width = max(1, BEAM_BUDGET // count**2)
    for level in range(count, 1, -1):
        # Counting the live terms' sizes favours the steps that shrink them.
        states = sorted(
            levels[level].values(), key=lambda s: s.cost + ELEMENT * sum(map(chooser.size, s.terms.values()))
        )
        for state in states[:width]:
            options = []
            for group in _groups(state.terms):
                inputs = [state.terms[bits] for bits in group]
                if (key := tuple(map(id, inputs))) not in known:
                    keep = needed("".join(node.labels for node in inputs), sum(group))
                    known[key] = chooser.step(inputs, keep, len(group) == level, lay_out=False), inputs
                if step := known[key][0]:
                    growth = chooser.size(step.result) - sum(map(chooser.size, inputs))
                    options.append((step.cost / (len(group) - 1) + ELEMENT * growth, group, step))
            for _, group, step in sorted(options, key=operator.itemgetter(0))[: 2 * width]:
                terms = {bits: node for bits, node in state.terms.items() if bits not in group} | {
                    sum(group): step.result
                }
                rival = levels[len(terms)].get(frozenset(terms))
                if rival is None or state.cost + step.cost < rival.cost:
                    positions = tuple(sorted(map(list(state.terms).index, group)))
                    levels[len(terms)][frozenset(terms)] = _State(
                        state.cost + step.cost, terms, (*state.path, positions)
                    )
    return next(iter(levels[1].values())).path


def best_program(equation: Equation, statistics: Statistics, optimize: Any, tiles: bool) -> Program:
    count = len(equation.inputs)
    if not (isinstance(optimize, str) or callable(optimize)):
        paths = [checked_path(optimize, count)]
    elif optimize != "auto" or count <= 2 or not any(statistics.profiles):
        paths = [dense_path(equation, optimize)]
    else:
        paths = [
            _beam_search(equation, statistics),
            *([dense_path(equation, optimize)] if count >= LARGE_NETWORK else []),
        ]
    programs = [lower(equation, statistics, path, tiles) for path in paths]
    return min(programs, key=lambda program: sum(step.cost for _, step in program.steps))
