"""The pairs of operations that can stand for + and * in a product. None stands for the ordinary pair."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Semiring(NamedTuple):
    plus: str  # "amax", "amin" or "logsumexp"
    times: str  # "mul", "add" or "minimum"
    zero: float  # what a position with no term holds
    one: float

    @property
    def identity(self) -> float:
        """What a sum starts from. It is the zero, except that max_times must not clip negative terms."""
        return math.inf if self.plus == "amin" else -math.inf

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return getattr(torch, self.times)(a, b)  # type: ignore[no-any-return]


SEMIRINGS = {
    "min_plus": Semiring("amin", "add", math.inf, 0),
    "max_plus": Semiring("amax", "add", -math.inf, 0),
    "max_times": Semiring("amax", "mul", 0, 1),
    "max_min": Semiring("amax", "minimum", -math.inf, math.inf),
    "log": Semiring("logsumexp", "add", -math.inf, 0),
    "or_and": Semiring("amax", "minimum", 0, 1),
}
LOG, MAX_PLUS, OR_AND = (SEMIRINGS[name] for name in ("log", "max_plus", "or_and"))
# For torch.sparse.mm.
MIN_TIMES = Semiring("amin", "mul", 0, 1)
# Compiled kernels and graphs know a semiring by its place here.
NUMBERED = (*SEMIRINGS.values(), MIN_TIMES)


def for_dtype(ring: Semiring | None, dtype: torch.dtype) -> Semiring | None:
    """The ordinary product of bools is or_and."""
    return OR_AND if dtype == torch.bool else ring
