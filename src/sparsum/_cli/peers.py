"""Who takes part in a benchmark on a device, and how a call is timed there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparsum._cli.timing import Clock, wall_seconds
from sparsum._kernels import backend_for
from sparsum._ops.create.construct import asarray


class Side(NamedTuple):
    name: str
    sparse: Callable[[Any], Any]  # from a SciPy matrix to this side's own type
    dense: Callable[[Any], Any] = torch.from_numpy  # the same from a NumPy array
    threaded: bool = True
    fresh: bool = False  # convert again before each call, so that nothing is cached
    densifies: bool = False
    may_refuse: bool = False  # a RuntimeError means that this build lacks the product
    strategy: str | None = None  # of the Triton kernels, which take a dense second operand


class Device(NamedTuple):
    sides: tuple[Side, ...]
    seconds: Clock
    times_vector: bool = False  # whether a product with one column is timed too


def _native_csr(matrix: Any) -> torch.Tensor:
    pointers, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(pointers, columns, values, matrix.shape, check_invariants=True)


def _unchanged(operand: Any) -> Any:
    return operand


CPU = Device(
    (
        Side("sparsum", asarray),
        Side("sparsum, new pattern", asarray, fresh=True),
        Side("dense torch", lambda matrix: torch.from_numpy(matrix.toarray()), densifies=True),
        Side("torch.sparse", _native_csr, may_refuse=True),  # Builds without MKL lack some CSR products.
        Side("SciPy", _unchanged, _unchanged, threaded=False),
    ),
    wall_seconds,
)


def strategies(device: str) -> tuple[str, ...]:
    """None where the Triton kernels cannot run."""
    return backend_for(torch.empty(0, device=device)).strategies


def event_seconds(call: Callable[[], object]) -> float:
    """From an idle GPU, so the host's time to launch counts, as it does for a user."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3


def gpu(device: str) -> Device:
    def side(name: str, sparse: Callable[[Any], Any], **options: Any) -> Side:
        return Side(name, lambda A: sparse(A).to(device), lambda X: torch.from_numpy(X).to(device), False, **options)

    sides = (
        side("sparsum", asarray),
        *(side(f"sparsum, {name}", asarray, strategy=name) for name in strategies(device)),
        side("sparsum, new pattern", asarray, fresh=True),
        side("cuBLAS (dense torch)", lambda matrix: torch.from_numpy(matrix.toarray()), densifies=True),
        side("cuSPARSE (torch.sparse)", _native_csr, may_refuse=True),
    )
    return Device(sides, event_seconds, times_vector=True)
