"""Who takes part in a benchmark on a device, and how a call is timed there."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparsum._ops.construct import asarray


class Side(NamedTuple):
    name: str
    sparse: Callable[[Any], Any]  # from a SciPy matrix to this side's own type
    dense: Callable[[Any], Any] = torch.from_numpy  # the same from a NumPy array
    threaded: bool = True
    fresh: bool = False  # convert again before each call, so that nothing is cached
    densifies: bool = False
    may_refuse: bool = False  # a RuntimeError means that this build lacks the product


class Device(NamedTuple):
    sides: tuple[Side, ...]
    seconds: Callable[[Callable[[], object]], float]  # what one call takes, until its result is ready


def _native_csr(matrix: Any) -> torch.Tensor:
    pointers, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(pointers, columns, values, matrix.shape, check_invariants=True)


def _unchanged(operand: Any) -> Any:
    return operand


def _wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


CPU = Device(
    (
        Side("sparsum", asarray),
        Side("sparsum, new pattern", asarray, fresh=True),
        Side("dense torch", lambda matrix: torch.from_numpy(matrix.toarray()), densifies=True),
        Side("torch.sparse", _native_csr, may_refuse=True),  # Builds without MKL lack some CSR products.
        Side("SciPy", _unchanged, _unchanged, threaded=False),
    ),
    _wall_seconds,
)
