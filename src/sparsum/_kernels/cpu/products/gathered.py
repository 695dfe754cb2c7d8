"""Products of up to four dense factors gathered at a list of entries, with no entries x width buffer."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.cpu.products.spmm import dense_work
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, widen
from sparsum._kernels.cpu.runtime.launch import Kernel, Slot, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import in_place_or_native, strip_width
from sparsum._kernels.cpu.runtime.vectors import add, blend, lane_sum, load, multiply, multiply_add, store, zero_vector
from sparsum._kernels.cpu.structure.rows import PIECE, Csr, carries_slot, chunk_bounds, with_carries
from sparsum._kernels.portable.contractions import Factors

MOST_FACTORS = 4
# Each factor's strip is live at once beside the sum, so strips are half as wide as SpMM's.
WIDEST_STRIP_BYTES = 128


class Factor(NamedTuple):
    """Rows x heads x width. One head may stand for all. With no `data`, there is no such factor."""

    row_of: Pointer
    data: Pointer
    heads: int


NO_FACTOR = Factor(None, None, 0)


class Place(NamedTuple):
    """Where a strip lies in each factor."""

    entry: int
    head: int
    column: int
    width: int


@inline
def _row(row_of: Pointer, entry: int) -> int:
    if row_of is None:
        return entry
    return widen(row_of[entry])  # type: ignore[no-any-return]


@inline
def _strip(factor: Factor, at: Place, lanes: Lanes) -> Any:
    head = _row(factor.row_of, at.entry) * factor.heads + min(at.head, factor.heads - 1)
    return load(factor.data, head * at.width + at.column, lanes)


@inline
def _times(product: Any, factor: Factor, data: Pointer, at: Place, lanes: Lanes) -> Any:
    """`data` is the factor's own. Only an argument that is None drops a branch."""
    if data is None:
        return product
    return multiply(product, _strip(factor, at, lanes))


@inline
def _product(a: Factor, b: Factor, c: Factor, at: Place, lanes: Lanes) -> Any:
    return _times(_times(_strip(a, at, lanes), b, b.data, at, lanes), c, c.data, at, lanes)


@Kernel
def _entry_dots(
    task: Task,
    entries: int,
    heads: int,
    width: int,
    out: Pointer,
    lanes: Lanes,
    a: Factor,
    b: Factor,
    c: Factor,
    d: Factor,
) -> int:
    entry, stop = share(task, entries)
    while entry < stop:
        head = 0
        while head < heads:
            total, covered = zero_vector(out, lanes), 0
            while covered < width:
                at = Place(entry, head, min(covered, width - lane_count(lanes)), width)
                whole = multiply_add(_strip(a, at, lanes), _product(b, c, d, at, lanes), total)
                # The last strip overlaps the one before, so its repeated lanes are dropped.
                total = whole if at.column == covered else blend(total, whole, covered - at.column)
                covered += lane_count(lanes)
            out[entry * heads + head] = lane_sum(total)
            head += 1
        entry += 1
    return 0


@Kernel
def _entry_sums(
    task: Task,
    groups: Csr,
    weight_heads: int,
    heads: int,
    width: int,
    out: Pointer,
    carries: Pointer,
    lanes: Lanes,
    a: Factor,
    b: Factor,
    c: Factor,
) -> int:
    """The values of `groups` are the weights."""
    row, start, last, end = chunk_bounds(task, groups.ptr, groups.rows, carries)
    carried = int(end > groups.ptr[last])
    while row < last + carried:
        stop, head, target = min(widen(groups.ptr[row + 1]), end), 0, advance(out, row * heads * width)
        if carries is not None:
            target = target if row < last else advance(carries, task.chunk * heads * width)
        while head < heads:
            covered, weights = 0, advance(groups.values, min(head, weight_heads - 1))
            while covered < width:
                column, total, place = min(covered, width - lane_count(lanes)), zero_vector(out, lanes), start
                while place < stop:
                    piece, piece_end = zero_vector(out, lanes), min(place + PIECE, stop)
                    while place < piece_end:
                        at, place = Place(_row(groups.order, place), head, column, width), place + 1
                        piece = multiply_add(weights[at.entry * weight_heads], _product(a, b, c, at, lanes), piece)
                    total = add(total, piece)
                store(target, head * width + column, total)
                covered += lane_count(lanes)
            head += 1
        row, start = row + 1, stop
    return carried


def _records(factors: Factors, count: int) -> list[Factor]:
    given = [Factor(index, in_place_or_native(factor), factor.shape[1]) for index, factor in factors]
    return given + [NO_FACTOR] * (count - len(factors))


def entry_dots(entries: int, heads: int, factors: Factors) -> Tensor:
    like = factors[0][1]
    if like.is_complex() or like.shape[2] == 0:
        return PORTABLE.entry_dots(entries, heads, factors)
    records, width = _records(factors, MOST_FACTORS), like.shape[2]
    out = empty(records[0].data.dtype, entries, heads)
    plan, lanes = split(dense_work(entries * heads, width)), strip_width(width, out.dtype, WIDEST_STRIP_BYTES)
    _entry_dots(plan, entries, heads, width, out, lanes, *records)
    return out.to(like.dtype)


def entry_sums(ptr: Tensor, order: Tensor | None, heads: int, weights: Tensor, factors: Factors) -> Tensor:
    rows, width = len(ptr) - 1, factors[0][1].shape[2]
    if weights.is_complex() or width == 0:
        return PORTABLE.entry_sums(ptr, order, heads, weights, factors)
    own = in_place_or_native(weights)
    plan, lanes = split(dense_work((len(own) + rows) * heads, width)), strip_width(width, own.dtype, WIDEST_STRIP_BYTES)
    outputs, records = (Slot(own.dtype), carries_slot(own.dtype)), _records(factors, MOST_FACTORS - 1)
    launch = _entry_sums.bind(
        plan, Csr(rows, ptr, None, own, order), own.shape[1], heads, width, *outputs, lanes, *records
    )
    return (
        with_carries(launch, plan, ptr, own.dtype, rows, heads * width)().resize_(rows, heads, width).to(weights.dtype)
    )
