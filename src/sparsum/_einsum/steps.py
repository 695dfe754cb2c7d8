"""Choosing the kernel for one step of a plan, with its result's layout and its cost."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsum._autograd.contractions import MOST_FACTORS
from sparsum._einsum.equation import Equation, among, distinct, without
from sparsum._einsum.estimates import Node, Statistics, flattened, matches, occupied, projected, volume
from sparsum._kernels.arrays import INT64_MAX
from sparsum._kernels.pairwise import LANES, Pairing, pair
from sparsum._pattern.pattern import is_mostly_empty

# Costs are in cycles, as the dense kernels count them.
CALL = 50_000  # Python's share of a step.
ENTRY = 4  # Finding one operand's row for an entry.
SPARSE_PRODUCT = 12  # A multiplication of SpGEMM, with its share of sorting the result.
MASKED_PRODUCT = 3
ELEMENT = 0.5  # Writing an element of a dense intermediate, and reading it back.
LAST_RESORT = 1e9  # Multiplies the cost of a step that cannot run, so that the search goes round it.


@dataclass(frozen=True)
class Step:
    """`nodes` are the inputs as the kernel takes them: for a fused step the sparse one, or the mask, comes first."""

    kernel: str
    nodes: tuple[Node, ...]
    result: Node
    flops: float
    cost: float
    buffer: float = 0  # Elements of a temporary array.
    pairing: Pairing | None = None
    heads: str = ""
    width: str = ""
    is_countable: bool = True  # Whether int64 can number the positions of its product.


def flop_count(multiplications: float, operands: int, sums: bool) -> float:
    """As opt_einsum counts."""
    return multiplications * (max(1, operands - 1) + sums)


class Chooser:
    """Makes the steps of one contraction. `keep` lists the labels still needed, in the layout wished for."""

    def __init__(self, equation: Equation, statistics: Statistics, tiles: bool) -> None:
        self.sizes, self.statistics, self.tiles = equation.sizes, statistics, tiles
        self.is_sparse = equation.has_sparse_result([profile is not None for profile in statistics.profiles])

    def size(self, node: Node) -> float:
        return node.entries * volume(node.dense, self.sizes)

    def _result(self, anchor: Node, keep: str, dense: str, is_last: bool, keeps_all: bool = False) -> Node:
        """Intermediates follow the rule for results, except that a mostly empty vector stays sparse."""
        labels = among(anchor.sparse or "", keep)
        stays = keeps_all or len(labels) > 1 or labels == anchor.sparse
        if self.is_sparse if is_last else stays or is_mostly_empty(volume(labels, self.sizes), int(anchor.entries)):
            return projected(anchor, labels, dense)
        return Node(None, labels + dense)

    def reduction(self, node: Node, keep: str, is_last: bool) -> Step:
        """Sum the labels that no other operand has."""
        dense = among(node.dense, keep)
        # One of a pair stays sparse, so that its empty rows still annihilate the other's NaN and infinity.
        is_paired = len(self.statistics.profiles) == 2
        result = Node(None, dense) if node.sparse is None else self._result(node, keep, dense, is_last, is_paired)
        return Step("sum", (node,), result, flop_count(self.size(node), 1, True), CALL + self.size(node))

    def step(self, nodes: Sequence[Node], keep: str, is_last: bool, lay_out: bool = True) -> Step | None:
        """The best kernel for these inputs, or None if they are more than two and no fused one takes them."""
        sparse, dense = ([node for node in nodes if (node.sparse is None) == wanted] for wanted in (False, True))
        if not sparse:
            return self._dense(*dense, keep, lay_out) if len(dense) == 2 else None  # type: ignore[call-arg, arg-type]
        if len(sparse) == 1:
            options = [self._gathered(sparse[0], dense, keep, is_last)]
            options += (
                [self._buffered(sparse[0], dense[0], keep, is_last)] if len(dense) == 1 and sparse[0].dense else []
            )
        elif dense or len(sparse) > 3:
            options = []
        elif len(sparse) == 2:
            options = [self._joined(sparse[0], sparse[1], keep, is_last)]
        else:
            options = [self._masked(mask, a, b, keep, is_last) for mask, a, b in itertools.permutations(sparse)]
        return min(filter(None, options), key=lambda step: step.cost, default=None)

    def _dense(self, a: Node, b: Node, keep: str, lay_out: bool) -> Step:
        labels = distinct(a.dense + b.dense)
        work = volume(labels, self.sizes)
        pairing = pair(a.dense, b.dense, keep, self.sizes, self.tiles) if lay_out else None
        result = Node(None, pairing.out if pairing else keep)
        cost = CALL / 4 + work / LANES + ELEMENT * sum(map(self.size, (a, b, result)))
        kernel = "tiles" if pairing and pairing.lanes is not None else "batched GEMM"
        nodes = pairing.ordered(a, b) if pairing else (a, b)
        return Step(kernel, nodes, result, flop_count(work, 2, len(keep) < len(labels)), cost, pairing=pairing)

    def _gathered(self, anchor: Node, factors: Sequence[Node], keep: str, is_last: bool) -> Step | None:
        """The labels outside the pattern must fall into heads and a width, each always found together."""
        free = [without(node.dense, anchor.sparse) for node in (anchor, *factors)]
        classes: dict[tuple[bool, ...], str] = defaultdict(str)
        for label in distinct("".join(free)):
            classes[(label in keep, *(label in own for own in free))] += label
        if len(classes) > 2:
            return None
        # A summed class must be the width. Otherwise the longer one fills vectors better.
        ranked = sorted(classes.values(), key=lambda labels: (labels[0] not in keep, volume(labels, self.sizes)))
        heads, width = ["", "", *ranked][-2:]
        vectors = sum(bool(among(width, own)) for own in (*free, keep))
        if vectors > MOST_FACTORS:
            return None
        result = self._result(anchor, keep, among(heads + width, keep), is_last)
        rows = anchor.entries * volume(heads, self.sizes)
        work = rows * volume(width, self.sizes)
        is_dot = bool(without(width, keep))
        sums = bool(without(anchor.labels + heads + width, keep))
        kernel = "SDDMM" if is_dot else "MTTKRP" if vectors > 2 else "SpMM" if sums else "gather"
        cost = CALL + rows * ENTRY * (1 + len(factors)) + work * vectors / LANES + ELEMENT * self.size(result)
        flops = flop_count(work, 1 + len(factors), sums)
        return Step(kernel, (anchor, *factors), result, flops, cost, rows * is_dot, heads=heads, width=width)

    def _buffered(self, anchor: Node, factor: Node, keep: str, is_last: bool) -> Step:
        """Gather the factor's rows, if it has any, and contract densely with the entry as one more label."""
        free = without(factor.dense, anchor.sparse)
        dense = among(distinct(anchor.dense + free), keep)
        result = self._result(anchor, keep, dense, is_last)
        work = anchor.entries * volume(distinct(anchor.dense + free), self.sizes)
        is_gathered, is_summed = free != factor.dense, result.labels == dense and result.sparse is None
        buffer = anchor.entries * (volume(free, self.sizes) * is_gathered + volume(dense, self.sizes) * (not is_summed))
        cost = 2 * CALL + anchor.entries * ENTRY + work / LANES + ELEMENT * (buffer + self.size(result))
        flops = flop_count(work, 2, bool(without(anchor.labels + free, keep)))
        return Step("gather and GEMM", (anchor, factor), result, flops, cost, buffer)

    def _joined(self, first: Node, second: Node, keep: str, is_last: bool) -> Step:
        a, b = flattened(first, self.sizes), flattened(second, self.sizes)
        (work, certain), shared = matches(a, b, self.statistics), among(a.labels, b.labels)
        is_merge = len(a.labels) == len(b.labels) == len(shared)
        labels = a.labels if is_merge else among(shared, keep) + without(a.labels, shared) + without(b.labels, shared)
        present, skew = {**b.present, **a.present}, {**b.skew, **a.skew}
        product = Node(labels, "", occupied(work, labels, present), certain, present, skew)
        result = self._result(product, keep, "", is_last, keeps_all=any(not without(x.labels, keep) for x in (a, b)))
        cost = 2 * CALL + ENTRY * (a.entries + b.entries) * 2 + SPARSE_PRODUCT * work
        flops = flop_count(work, 2, bool(without(shared, keep)))
        if volume(labels, self.sizes) > INT64_MAX:
            return Step("SpGEMM", (first, second), result, flops, cost * LAST_RESORT, is_countable=False)
        return Step("merge" if is_merge else "SpGEMM", (first, second), result, flops, cost)

    def _masked(self, mask: Node, a: Node, b: Node, keep: str, is_last: bool) -> Step | None:
        """A product that is needed only at the entries of a third operand, which has exactly its labels."""
        summed = without(among(a.labels, b.labels), keep + mask.labels)
        if (
            mask.dense
            or a.dense
            or b.dense
            or not summed
            or set(without(a.labels + b.labels, summed)) != set(mask.labels)
        ):
            return None
        short, long = sorted(
            x.entries / max(1, occupied(x.entries, without(x.labels, summed), x.present)) for x in (a, b)
        )
        work = mask.entries * min(long, short * (1 + math.log2(1 + long)))
        cost = 3 * CALL + 2 * ENTRY * (a.entries + b.entries + mask.entries) + MASKED_PRODUCT * work
        # The kernel takes the mask by a's labels, and each factor by the labels that it keeps.
        is_turned = mask.labels[:1] not in a.labels, a.labels[0] in summed, b.labels[0] in summed
        cost += ENTRY * sum(x.entries for x, turned in zip((mask, a, b), is_turned, strict=True) if turned)
        result = self._result(replace(mask, operand=None), keep, "", is_last)
        return Step("masked SpGEMM", (mask, a, b), result, flop_count(work, 3, True), cost)
