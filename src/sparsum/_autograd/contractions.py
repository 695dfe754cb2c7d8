"""einsum's kernels with their derivatives: a pair of dense arrays, and factors gathered at a pattern's entries."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsum._autograd.primitive import Options, Primitive, is_differentiated, is_traced
from sparsum._kernels import PORTABLE, backend_for
from sparsum._kernels.pairwise import Pairing, pair
from sparsum._pattern import Pattern, Shape
from sparsum._pattern.arrange import project

# The most dense factors that one kernel reads, counting the result if it has their width.
MOST_FACTORS = 4


def _tiles(pairing: Pairing, _: Options, first: Tensor, second: Tensor) -> Tensor:
    return backend_for(first if type(second) is Tensor else second).contract(pairing, first, second)


def _gradient(labels: str, other: str, pairing: Pairing, gradient: Tensor, operand: Tensor) -> Tensor:
    adjoint = pair(pairing.out, other, labels, pairing.sizes, tiles=True)
    return contract(adjoint, *adjoint.ordered(gradient, operand)).permute(
        [adjoint.out.index(label) for label in labels]
    )


TILES = Primitive(
    _tiles,
    [
        lambda pairing, _, out, second: _gradient(pairing.first, pairing.second, pairing, out, second),
        lambda pairing, _, first, out: _gradient(pairing.second, pairing.first, pairing, out, first),
    ],
)


def contract(pairing: Pairing, a: Tensor, b: Tensor) -> Tensor:
    """The contraction of arrays with the pairing's first and second labels. A GEMM is torch's to differentiate."""
    return PORTABLE.contract(pairing, a, b) if pairing.lanes is None else TILES(pairing, (), a, b)


def contractor(*operands: Tensor) -> Callable[[Pairing, Tensor, Tensor], Tensor]:
    """`contract`, or the bare kernel where nothing watches: that halves the cost of a small step."""
    return contract if is_differentiated(*operands) or is_traced(*operands) else backend_for(operands[0]).contract


@dataclass(frozen=True)
class Rows:
    """The row of a dense array that belongs to each entry of a row-major pattern.

    The array has a row for every position along `dims`, or if `compact` for those only that hold an entry.
    Without `dims` it has a row for each entry.
    """

    pattern: Pattern
    dims: Shape | None = None
    compact: bool = False

    def index(self) -> Tensor | None:
        pattern, dims = self.pattern, self.dims
        if dims is None:
            return None

        def compact() -> Tensor:
            (ptr, order), backend = self.groups(), backend_for(pattern.arrays[0], pattern.nnz)
            rows: Tensor = backend.expand_rows(ptr, pattern.nnz)
            return rows if order is None else backend.scatter(rows, order, pattern.nnz)

        return pattern.cached(("compact keys", dims), compact) if self.compact else pattern.offsets(dims)

    def groups(self) -> tuple[Tensor, Tensor | None]:
        """Pointers to each row's entries, and their order."""
        pattern, dims = self.pattern, self.dims
        if dims is not None and not self.compact:
            return pattern.grouped(dims)
        _, order, ptr = (None, None, None) if dims is None else project(pattern, dims)
        if ptr is None:
            ptr = pattern.cached("single entries", lambda: torch.arange(pattern.nnz + 1, device=pattern.device))
        return ptr, order


Places = tuple[Rows, ...]


def _entry_dots(places: Places, heads: Options, *factors: Tensor) -> Tensor:
    indexed = [(rows.index(), factor) for rows, factor in zip(places, factors, strict=True)]
    return backend_for(factors[0]).entry_dots(places[0].pattern.nnz, heads[0], indexed)


def _entry_sums(places: Places, heads: Options, weights: Tensor, *factors: Tensor) -> Tensor:
    indexed = [(rows.index(), factor) for rows, factor in zip(places[1:], factors, strict=True)]
    return backend_for(weights).entry_sums(*places[0].groups(), heads[0], weights, indexed)


def _dots_adjoint(slot: int, places: Places, heads: Options, *operands: Tensor) -> Tensor:
    others = [i for i in range(len(places)) if i != slot]
    return entry_sums(tuple(places[i] for i in (slot, *others)), heads[0], *(operands[i] for i in (slot, *others)))


def _sums_adjoint(slot: int, places: Places, heads: Options, *operands: Tensor) -> Tensor:
    if slot == 0:
        return entry_dots(places, heads[0], *operands)
    # The gradient stands in the factor's slot, and has the rows of the result.
    exchanged = (places[slot], *places[1:slot], places[0], *places[slot + 1 :])
    return entry_sums(exchanged, heads[0], *operands)


_DOTS, _SUMS = (
    {n: Primitive(forward, [functools.partial(adjoint, slot) for slot in range(n)]) for n in range(2, MOST_FACTORS + 1)}
    for forward, adjoint in ((_entry_dots, _dots_adjoint), (_entry_sums, _sums_adjoint))
)


def entry_dots(places: Places, heads: int, *factors: Tensor) -> Tensor:
    """entries x heads: the factors' product, summed over their width. Each is rows x (heads or 1) x width."""
    return _DOTS[len(places)](places, (heads,), *factors)


def entry_sums(places: Places, heads: int, weights: Tensor, *factors: Tensor) -> Tensor:
    """rows x heads x width: the factors' product times the weights, added up in the rows of the first place."""
    return _SUMS[len(places)](places, (heads,), weights, *factors)
