"""SpMM under a largest or a least, with the entry that wins each element. The gradient goes to those alone."""

from collections.abc import Sequence

from torch import Tensor

from sparsum._kernels.arrays import zeros
from sparsum._kernels.backend import Compressed, Fused
from sparsum._kernels.cpu.products.operators import compiled, contest, nothing, slope, splat, times
from sparsum._kernels.cpu.products.spmm import LOOKAHEAD, Dense, dense_work, described
from sparsum._kernels.cpu.products.spmv import stored_at, value_at
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.host import register_bytes
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Split, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat, strip_width
from sparsum._kernels.cpu.runtime.scratch import CACHE_LINE
from sparsum._kernels.cpu.runtime.vectors import load, store
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows
from sparsum._kernels.semirings import Semiring

# The best terms take this many registers, and their entries as many again.
REGISTERS = 4


@Kernel
def _find_winners(task: Task, a: Csr, x: Dense, out: Pointer, winners: Pointer, lanes: Lanes) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for row in range(first, last):
        start, stop, covered = widen(a.ptr[row]), widen(a.ptr[row + 1]), 0
        while covered < x.width:
            column, entry = min(covered, x.width - lane_count(lanes)), start
            best, chosen = nothing(x.ring, out, lanes), splat(winners, start if start < stop else -1, lanes)
            while entry < stop:
                if entry < x.limit:
                    prefetch(x.data, a.idx[entry + LOOKAHEAD] * x.stride + column, lanes)
                strip = load(x.data, a.idx[entry] * x.stride + column, lanes)
                best, chosen = contest(
                    x.ring, times(x.ring, value_at(a.values, a.order, entry), strip), entry, best, chosen
                )
                entry += 1
            store(out, row * x.width + column, best)
            store(winners, row * x.width + column, chosen)
            covered += lane_count(lanes)
    return 0


@Kernel
def _to_dense(task: Task, a: Csr, x: Dense, winners: Pointer, gradient: Pointer, out: Pointer, line: int) -> int:
    """Threads take cache lines of columns, so that no two add to one element."""
    first, last = share(task, (x.width + line - 1) // line)
    first, last = first * line, min(last * line, x.width)
    for row in range(a.rows):
        chosen, given = advance(winners, row * x.width), advance(gradient, row * x.width)
        for column in range(first, last if chosen[0] >= 0 else first):
            entry = chosen[column]
            at = a.idx[entry] * x.width + column
            out[at] += given[column] * slope(x.ring, x.data[at], value_at(a.values, a.order, entry))
    return 0


@Kernel
def _to_values(task: Task, a: Csr, x: Dense, winners: Pointer, gradient: Pointer, out: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    for row in range(first, last):
        chosen, given = advance(winners, row * x.width), advance(gradient, row * x.width)
        for column in range(x.width if chosen[0] >= 0 else 0):
            at, other = stored_at(a.order, chosen[column]), x.data[a.idx[chosen[column]] * x.width + column]
            out[at] += given[column] * slope(x.ring, a.values[at], other)
    return 0


def winning_spmm(rows: Compressed, ring: Semiring) -> Fused:
    (ptr, idx, order), height = rows, len(rows.ptr) - 1

    def operands(values: Tensor, dense: Tensor) -> tuple[Csr, Dense]:
        x = described(dense, flat, len(idx))._replace(data=flat(dense), ring=compiled(ring))
        return Csr(height, ptr, idx, flat(values), order), x

    def forward(values: Tensor, dense: Tensor) -> tuple[Tensor, ...]:
        width = dense.shape[1]
        out, winners = empty(dense.dtype, height, width), empty(ptr.dtype, height, width)
        lanes = strip_width(width, dense.dtype, REGISTERS * register_bytes())
        _find_winners(split(2 * dense_work(len(idx) + height, width)), *operands(values, dense), out, winners, lanes)
        return out, winners

    def backward(
        wanted: Sequence[bool], gradient: Tensor, values: Tensor, dense: Tensor, winners: Tensor
    ) -> list[Tensor | None]:
        given, plan = (*operands(values, dense), winners, flat(gradient)), split(2 * winners.numel())
        found = [zeros(x.dtype, *x.shape) if want else None for x, want in zip((values, dense), wanted, strict=True)]
        if wanted[0]:
            _to_values(plan, *given, found[0])
        if wanted[1]:
            line = CACHE_LINE // dense.itemsize
            workers = min(plan.workers, -(-dense.shape[1] // line))
            _to_dense(Split(workers, workers, workers), *given, found[1], line)
        return found

    return Fused(forward, backward)
