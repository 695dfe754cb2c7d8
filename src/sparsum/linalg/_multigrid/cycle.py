"""The V-cycle, on any operators that have `@`. It smooths alike on the way down and up, so it is symmetric."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparsum.linalg._multigrid.chebyshev import Smoother
from sparsum.linalg._multigrid.matrices import Linear


class Level(NamedTuple):
    A: Linear
    smoother: Smoother
    # From the next level, and to it.
    prolongator: Linear
    restrictor: Linear


def v_cycle(levels: Sequence[Level], solve_coarsest: Callable[[Any], Any], b: Any) -> Any:
    if not levels:
        return solve_coarsest(b)
    A, smoother, prolongator, restrictor = levels[0]
    weight = smoother.weight
    # Each residual is formed in its product's own memory, and so comes with a factor, which a later update undoes.
    smoothed = smoother.unweighted(A, b)
    coarse = v_cycle(levels[1:], solve_coarsest, restrictor @ (A @ smoothed).sub_(b, alpha=1 / weight))
    x = (prolongator @ coarse.mul_(-weight)).add_(smoothed, alpha=weight)
    return x.sub_(smoother.unweighted(A, (A @ x).sub_(b)), alpha=weight)
