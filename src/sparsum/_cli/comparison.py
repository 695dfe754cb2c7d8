"""Timing one product on every side, and checking each result."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from _sparsum_command.output import Report, dtype_name
from sparsum._cli.peers import Device, Side
from sparsum._cli.timing import Prepared, best_seconds
from sparsum._kernels import forcing
from sparsum._tensor import SparseTensor

# These keep a run within a laptop's memory, and a product to about a second.
MAX_DENSE_BYTES = 1 << 30
_MAX_DENSE_WORK = 3 * 10**10
# Relative to the sum of the terms' sizes: room for float32 sums taken in another order.
_TOLERANCE = 1e-3


def _times_probe(result: Any, probe: Any) -> Any:
    """Reduce any side's result to one vector, which is cheap to keep and to compare."""
    if isinstance(result, SparseTensor):
        return result.to_scipy() @ probe
    if isinstance(result, torch.Tensor):
        return (result.cpu() @ torch.from_numpy(probe)).numpy()
    return result @ probe


def _why_not_dense(left: Any, right: Any) -> str:
    (rows, inner), columns = left.shape, right.shape[1]
    if (needed := left.dtype.itemsize * (rows * inner + inner * columns + rows * columns)) > MAX_DENSE_BYTES:
        return f"it would need {needed / 1e9:,.1f} GB"
    if (work := rows * inner * columns) > _MAX_DENSE_WORK:
        return f"it would take {work:.1e} multiplications"
    return ""


def _least_bytes(*matrices: Any) -> int:
    """What reading or writing each once would move. A sparse one counts as CSR with 32-bit indices."""

    def size(x: Any) -> int:
        if isinstance(x, torch.Tensor) and (isinstance(x, SparseTensor) or x.layout != torch.strided):
            return (x.dtype.itemsize + 4) * len(x.values()) + 4 * (x.shape[0] + 1)
        return int((x.dtype.itemsize + 4) * x.nnz + 4 * (x.shape[0] + 1) if hasattr(x, "nnz") else x.nbytes)

    return sum(map(size, matrices))


def _measure(device: Device, side: Side, left: Any, right: Any, check: Callable[[Side, Any], None]) -> list[Report]:
    def convert() -> tuple[Any, Any]:
        first = side.sparse(left)
        if right is left:
            return first, first
        return first, side.dense(right) if isinstance(right, np.ndarray) else side.sparse(right)

    def timed(threads: int) -> Report:
        torch.set_num_threads(threads)
        result = operator.matmul(*operands)
        check(side, result)
        facts = {"dtype": dtype_name(result.dtype), "device": str(getattr(result, "device", "cpu"))}
        moved = _least_bytes(*operands, result)
        del result
        product = Prepared(operator.matmul, convert if side.fresh else lambda: operands)
        (seconds,) = best_seconds(product, turns=2, clock=device.seconds)
        return {"side": side.name, **facts, "threads": threads, "seconds": seconds, "bytes_per_second": moved / seconds}

    operands, most = convert(), torch.get_num_threads()
    try:
        return [timed(threads) for threads in (sorted({1, most}) if side.threaded else [1])]
    finally:
        torch.set_num_threads(most)


def compare(device: Device, title: str, left: Any, right: Any) -> Report:
    """Time `left @ right`. `left` is a SciPy matrix, and `right` one too or a NumPy array."""
    probe = np.random.default_rng(0).uniform(1, 2, right.shape[1]).astype(left.dtype)
    expected = left @ (right @ probe.astype(np.result_type(probe, np.float64)))
    allowed = _TOLERANCE * (abs(left) @ (abs(right) @ abs(probe))) + np.finfo(np.float32).smallest_normal ** 0.5

    def check(side: Side, result: Any) -> None:
        if not (abs(_times_probe(result, probe) - expected) <= allowed).all():
            raise ArithmeticError(f"the result of {title} from {side.name} differs from the float64 reference")

    times, skipped = [], {}
    for side in device.sides:
        if side.strategy and not isinstance(right, np.ndarray):
            continue
        if side.densifies and (reason := _why_not_dense(left, right)):
            skipped[side.name] = reason
            continue
        try:
            with forcing(side.strategy):
                times += _measure(device, side, left, right, check)
        except RuntimeError as error:
            if not side.may_refuse:
                raise
            skipped[side.name] = str(error).partition("\n")[0]
    return {"product": title, "times": times, "skipped": skipped}
