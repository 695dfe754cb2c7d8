"""Y[i] = sum over the entries (i, j) of A[i, j] * X[j], a strip of Y's row at a time, held in registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sparsum._kernels.backend import Compressed
from sparsum._kernels.cpu.products.operators import Ring, add_term, nothing, plus, times_i
from sparsum._kernels.cpu.products.spmv import stored_at, value_at
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.host import register_bytes
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, prefetch, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, split
from sparsum._kernels.cpu.runtime.operands import Preparation, flat, has_flat_rows, strip_width
from sparsum._kernels.cpu.runtime.scratch import CACHE_LINE, Scratch
from sparsum._kernels.cpu.runtime.vectors import load_strip, store_strip
from sparsum._kernels.cpu.structure.rows import PIECE, Csr, carries_slot, chunk_bounds, with_carries

# How many entries ahead a dense row is requested: about a memory latency's worth of arithmetic.
LOOKAHEAD = 16
# A dense operand smaller than a core's own cache gains nothing from being prefetched.
PREFETCH_FROM_BYTES = 1 << 20
# With one cache line a row, the core runs far enough ahead by itself until the operand outgrows the shared cache.
PREFETCH_NARROW_FROM_BYTES = 64 << 20
# Copying a dense row to align it is repaid once it is read this often, in a product of this many entries.
READS_TO_REPAY = 48
# A row of one cache line gains most: each read then touches one line instead of two.
NARROW_READS_TO_REPAY = 12
NARROW_LANES = 16
# A strip of eight registers of float32 hides the latency by itself, and a second sum would spill.
WIDE_LANES = 8 * register_bytes() // 4
FEWEST_TO_ALIGN = 1 << 15


class Dense(NamedTuple):
    """A matrix with flat rows, and the entry from which its rows are no longer prefetched."""

    data: Pointer
    stride: int
    width: int
    limit: int
    # Where a row is one strip of two halves that overlap: the column at which the second starts.
    second: Any = None
    ring: Ring = None
    # Unless this is None, the values and the columns are the real and imaginary parts of complex numbers, in turn.
    pairs: Any = None


def described(dense: Tensor, prepare: Preparation, entries: int) -> Dense:
    """Once it is prepared, with a slot for its data. Prefetching stops before it would read past the indices."""
    is_narrow = dense.shape[1] * dense.itemsize <= CACHE_LINE
    is_large = dense.nbytes >= (PREFETCH_NARROW_FROM_BYTES if is_narrow else PREFETCH_FROM_BYTES)
    return Dense(
        Slot(dense.dtype),
        dense.shape[1] if prepare else dense.stride(0),
        dense.shape[1],
        entries - LOOKAHEAD if is_large else 0,
    )


def _aligned(dense: Tensor) -> Tensor:
    if dense.data_ptr() % CACHE_LINE == 0 and flat(dense) is dense:
        return dense
    return Scratch().empty(dense.dtype, dense.numel()).as_tensor(dense.numel()).view(dense.shape).copy_(dense.detach())


def preparation_for(entries: int, dense: Tensor) -> Preparation:
    """What gives an operand like this one flat rows. If they are read often, they are moved to start on cache lines.

    NumPy's arrays and slices often do not, and then every vector straddles two lines.
    """
    rows, row_bytes = dense.shape[0], dense.shape[1] * dense.itemsize
    reads = NARROW_READS_TO_REPAY if row_bytes == CACHE_LINE else READS_TO_REPAY
    if entries >= max(FEWEST_TO_ALIGN, reads * rows) and row_bytes % CACHE_LINE == 0:
        return _aligned
    return None if has_flat_rows(dense) else flat


def dense_work(entries: int, width: int) -> int:
    return entries * (1 + width // 16)


@inline
def _add_scaled(a: Csr, entry: int, strip: Any, total: Any, ring: Ring, pairs: Any) -> Any:
    if pairs is None:
        return add_term(ring, value_at(a.values, a.order, entry), strip, total)
    at = 2 * stored_at(a.order, entry)
    return add_term(None, a.values[at + 1], times_i(strip), add_term(None, a.values[at], strip, total))


@inline
def _add_entry(a: Csr, x: Pointer, dense: Dense, entry: int, total: Any, lanes: Lanes) -> Any:
    strip = load_strip(x, a.idx[entry] * dense.stride, dense.second, lanes)
    return _add_scaled(a, entry, strip, total, dense.ring, dense.pairs)


@inline
def row_strip(a: Csr, dense: Dense, column: int, entry: int, stop: int, lanes: Lanes) -> Any:
    x, stride, ahead = advance(dense.data, column), dense.stride, stop <= dense.limit
    # Two sums hide the latency of the addition. A strip of one or two registers needs four.
    even = odd = nothing(dense.ring, x, lanes)
    if lane_count(lanes) >= WIDE_LANES:
        while entry < stop:
            if ahead:
                prefetch(x, a.idx[entry + LOOKAHEAD] * stride, lanes)
            even, entry = _add_entry(a, x, dense, entry, even, lanes), entry + 1
        return even
    if lane_count(lanes) <= NARROW_LANES and entry + 7 < stop and not ahead:
        third = fourth = even
        while entry + 3 < stop:
            even = _add_entry(a, x, dense, entry, even, lanes)
            odd = _add_entry(a, x, dense, entry + 1, odd, lanes)
            third = _add_entry(a, x, dense, entry + 2, third, lanes)
            fourth = _add_entry(a, x, dense, entry + 3, fourth, lanes)
            entry += 4
        even, odd = plus(dense.ring, even, third), plus(dense.ring, odd, fourth)
    while entry + 1 < stop:
        if ahead:
            prefetch(x, a.idx[entry + LOOKAHEAD] * stride, lanes)
            prefetch(x, a.idx[entry + LOOKAHEAD + 1] * stride, lanes)
        even = _add_entry(a, x, dense, entry, even, lanes)
        odd = _add_entry(a, x, dense, entry + 1, odd, lanes)
        entry += 2
    if entry < stop:
        if ahead:
            prefetch(x, a.idx[entry + LOOKAHEAD] * stride, lanes)
        even = _add_entry(a, x, dense, entry, even, lanes)
    return plus(dense.ring, even, odd)


@Kernel
def _spmm(task: Task, a: Csr, x: Dense, out: Pointer, carries: Pointer, lanes: Lanes) -> int:
    row, entry, last, end = chunk_bounds(task, a.ptr, a.rows, carries)
    carried, width = int(end > a.ptr[last]), x.width
    while row < last + carried:
        stop = min(widen(a.ptr[row + 1]), end)
        # Short rows of one strip get a loop of their own, whose few variables all stay in registers.
        while width <= lane_count(lanes) and row + 1 < last and stop - entry <= PIECE:
            store_strip(out, row * width, x.second, row_strip(a, x, 0, entry, stop, lanes))
            row, entry, stop = row + 1, stop, widen(a.ptr[row + 2])
        target, covered = advance(out, row * width), 0
        if carries is not None:
            target = target if row < last else advance(carries, task.chunk * width)
        while covered < width:
            column, total, piece = max(0, min(covered, width - lane_count(lanes))), nothing(x.ring, out, lanes), entry
            while piece < stop:
                total = plus(x.ring, total, row_strip(a, x, column, piece, min(piece + PIECE, stop), lanes))
                piece += PIECE
            store_strip(target, column, x.second, total)
            covered += lane_count(lanes)
        row, entry = row + 1, stop
    return carried


def bind_spmm(rows: Compressed, x: Dense) -> Callable[..., Tensor]:
    """A function of flat values and of the matrix that `x` describes, which has two columns or more."""
    (ptr, idx, order), dtype, width = rows, x.data.dtype, x.width
    a, plan = Csr(len(ptr) - 1, ptr, idx, x.data, order), split(dense_work(len(idx) + len(ptr), width))
    lanes = strip_width(width, dtype)
    if lanes < width < (wider := strip_width(2 * width - 1, dtype)):
        x, lanes = x._replace(second=width - lanes), wider
    launch = _spmm.bind(plan, a, x, x.data, carries_slot(dtype) if x.ring is None else None, lanes)
    return with_carries(launch, plan, ptr, dtype, a.rows, width)
