"""What a Krylov method is given, and what it must do.

Each improves x in place, given its residual r, which it may overwrite. After each iteration it yields its own idea
of the residual's norm, and it returns when it cannot go on. The caller checks the true residual, and restarts it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from sparsum.linalg._layout import Layout, Operator


class Problem(NamedTuple):
    layout: Layout
    multiply: Operator
    precondition: Operator | None

    def preconditioned(self, vector: Tensor) -> Tensor:
        return vector if self.precondition is None else self.precondition(vector)


class Method(NamedTuple):
    name: str
    run: Callable[[Problem, Tensor, Tensor, float], Iterator[float]]
    needs_symmetry: bool = False


class Unsuitable(Exception):
    """The method does not apply to this system. The message gives the cause and the remedy."""
