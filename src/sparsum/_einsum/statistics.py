"""Counting what the planner needs to know of the sparse operands. Counts are cached with their patterns."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsum._einsum.equation import Equation, among
from sparsum._einsum.estimates import Degrees, Overlap, Profile, Statistics
from sparsum._kernels import PORTABLE
from sparsum._kernels.portable.structure import find_keys
from sparsum._pattern import Pattern
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import is_mostly_empty

# Counts are rounded down to this many bits, so that the similar graphs of a minibatch share one cached plan.
SIGNIFICANT_BITS = 4
# Exact overlaps cost a pass for each pair of operands, so larger networks go by degrees alone.
MOST_FOR_OVERLAPS = 8


def _rounded(count: float) -> float:
    fraction, exponent = math.frexp(count)
    return math.ldexp(math.floor(math.ldexp(fraction, SIGNIFICANT_BITS)), exponent - SIGNIFICANT_BITS)


def _counts(pattern: Pattern, dim: int) -> tuple[Tensor | None, Tensor]:
    """The entries at each index of a dimension or, if it is mostly empty, at each of the listed indices."""

    def build() -> tuple[Tensor | None, Tensor]:
        if pattern.format != "coo" and dim == pattern.major:
            return None, pattern.arrays[0].diff().float()
        if is_mostly_empty(pattern.shape[dim], pattern.nnz):
            indices, counts = pattern.coordinate(dim).long().unique(return_counts=True)
            return indices, counts.float()
        return None, torch.bincount(pattern.coordinate(dim), minlength=pattern.shape[dim]).float()

    return pattern.cached(("counts", dim), build)


def _profile(pattern: Pattern, is_counted: bool) -> Profile:
    if pattern.store.traced or not is_counted:
        entries = max(1, *map(int, pattern.shape), 1) if pattern.store.traced else _rounded(pattern.nnz)
        present = [max(1, min(int(size), entries)) for size in pattern.shape]
        return Profile(pattern.format == "csc", entries, tuple(Degrees(n, entries**2 / n) for n in present))

    def build() -> Profile:
        counts = [_counts(pattern, dim)[1] for dim in range(len(pattern.shape))]
        degrees = (Degrees(_rounded(float(x.count_nonzero())), _rounded(float(x.square().sum()))) for x in counts)
        return Profile(pattern.format == "csc", _rounded(pattern.nnz), tuple(degrees))

    return pattern.cached("profile", build)


def _overlap(a: Pattern, a_dim: int, b: Pattern, b_dim: int) -> tuple[float, float]:
    (indices, counts), (others, other_counts) = sorted(
        [_counts(a, a_dim), _counts(b, b_dim)], key=lambda x: x[0] is None
    )
    if indices is not None:
        other_counts = PORTABLE.gather(other_counts, indices if others is None else find_keys(others, indices), 0)
    products = counts * other_counts
    return (_rounded(float(products.sum())), _rounded(float(products.max()))) if len(products) else (0, 0)


def gather_statistics(equation: Equation, patterns: Sequence[Pattern | None], is_counted: bool) -> Statistics:
    """Unless `is_counted`, degrees are guessed. That will do where there is no order to choose."""
    profiles = tuple(None if pattern is None else _profile(pattern, is_counted) for pattern in patterns)
    sparse = [(i, pattern) for i, pattern in enumerate(patterns) if pattern and not pattern.store.traced]
    overlaps = []
    for (i, a), (j, b) in itertools.combinations(sparse if is_counted and len(sparse) <= MOST_FOR_OVERLAPS else (), 2):
        for label in among(equation.inputs[i], equation.inputs[j]):
            a_dim, b_dim = equation.inputs[i].index(label), equation.inputs[j].index(label)
            if a.shape[a_dim] == b.shape[b_dim]:
                counted = derived(("overlap", a_dim, b_dim), [a, b], functools.partial(_overlap, a, a_dim, b, b_dim))
                overlaps.append(Overlap(i, j, label, *counted))
    return Statistics(profiles, tuple(overlaps))
