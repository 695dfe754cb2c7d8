"""Where a level's unknowns are held. One process has nothing to do here; `ghosts.py` has the same for several ranks."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum.linalg._layout import Vectors
from sparsum.linalg._multigrid.matrices import Linear, Matrix

Item = TypeVar("Item")


class Unknowns(Vectors):
    """There are `extent` on all ranks together. A rank's vectors may also have places for ghosts: others' unknowns."""

    def __init__(self, extent: int) -> None:
        self.extent = extent

    def total(self, count: int) -> int:
        """The sum over the ranks."""
        return count

    def greatest(self, number: float) -> float:
        return number

    def first(self, item: Item | None) -> Item | None:
        """That of the first rank that has one, so that all raise the same error."""
        return item

    def in_whole(self, places: Tensor) -> Tensor:
        """The numbers that all ranks know these places by."""
        return places

    def own(self, vector: Tensor) -> Tensor:
        return vector

    def padded(self, own: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy with places for the ghosts."""
        return arrays.copy(own, dtype)

    def completed(self, vector: Tensor) -> Tensor:
        """With the owners' values at the ghosts. It may overwrite `vector`."""
        return vector

    def without_ghosts(self, vector: Tensor) -> Tensor:
        """With zeros at the ghosts."""
        return vector

    def add_up(self, terms: Tensor) -> None:
        """Gives each place the sum of all ranks' terms for it."""

    def adopted(self, vector: Tensor, source: "Unknowns") -> Tensor:
        """A vector of the same unknowns, moved from the places of `source`."""
        return vector

    def reading(self, matrix: Matrix) -> Linear:
        """The product with a matrix whose columns are these."""
        return matrix

    def summing(self, matrix: Matrix) -> Linear:
        """The product with a matrix whose rows are these, and of which each rank has some terms."""
        return matrix

    def of_nodes(self, nodes: Tensor) -> tuple[Tensor, "Unknowns"]:
        """Each place's node, as a place among the nodes; and where those are held."""
        return nodes, Unknowns(int(nodes[-1]) + 1)

    def seeded(self, graph: Matrix, grades: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[int, "Unknowns"]]]:
        """The cores of the aggregates, and what turns finished labels into places and says how many there are."""
        from sparsum._kernels.host.coarsening import NO_AGGREGATE, seed

        labels = arrays.empty(torch.int64, graph.shape[0], device=arrays.CPU).fill_(NO_AGGREGATE)
        count = seed(graph.csr, grades, labels)
        return labels, lambda _: (count, Unknowns(count))

    def expanded(self, is_used: Tensor) -> "Unknowns":
        """With one unknown for each true element in each place's row."""
        return Unknowns(int(is_used.sum()))

    def with_ghost_rows(self, P: Matrix, columns: "Unknowns") -> tuple[Matrix, "Unknowns"]:
        """A matrix whose rows are these, with the owners' rows at the ghosts; and its columns then."""
        return P, columns

    def assembled(self, terms: Matrix, P: Matrix, fine: "Unknowns") -> tuple[Matrix, Matrix, "Unknowns"]:
        """The sum of the ranks' terms of a matrix on these, and `fine`'s own rows of P, on the places that it needs."""
        return terms, P, self
