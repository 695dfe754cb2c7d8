"""The passes over a square CSR matrix that check a direct solve: its rows' sizes, its symmetry, and a residual."""

import math

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.cpu.structure.rows import Csr, whole_rows


@inline
def _size(value: complex) -> float:
    """Within a factor of sqrt(2) of a complex number's magnitude, with no root to take."""
    return widen(abs(value.real)) + abs(value.imag)  # type: ignore[no-any-return]


@Kernel
def _row_sizes(task: Task, a: Csr, sums: Pointer, diagonal: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    doubtful = 0
    for row in range(first, last):
        total, own = 0.0, 0.0
        for entry in range(widen(a.ptr[row]), widen(a.ptr[row + 1])):
            total += _size(a.values[entry])
            own = choose(a.idx[entry] == row, widen(a.values[entry].real), own)
        sums[row], diagonal[row] = total, own
        doubtful += not total < math.inf
    return doubtful


def row_sizes(ptr: Tensor, idx: Tensor, values: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Each row's sum of sizes and the real part of its diagonal, in double precision, and whether all are finite."""
    rows = ptr.shape[0] - 1
    sums, diagonal = empty(torch.float64, rows), empty(torch.float64, rows)
    doubtful = _row_sizes(split(idx.shape[0] + rows), Csr(rows, ptr, idx, flat(values)), sums, diagonal)
    return sums, diagonal, not doubtful or bool(values.isfinite().all())


@Kernel
def _asymmetry(task: Task, a: Csr, mirror: Pointer, diagonal: Pointer, digits: int, found: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    found[task.chunk], inexact, scale = -1, 0, 1.0 * (1 << digits)
    for row in range(first, last):
        entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
        while entry < stop and a.idx[entry] <= row:
            gap = _size(a.values[entry] - a.values[mirror[entry]].conjugate())
            if gap != 0:
                inexact += 1
                if gap * scale > math.sqrt(abs(diagonal[row])) * math.sqrt(abs(diagonal[a.idx[entry]])):
                    found[task.chunk] = entry
                    return inexact
            entry += 1
    return inexact


def asymmetry(
    ptr: Tensor, idx: Tensor, values: Tensor, mirror: Tensor, diagonal: Tensor, digits: int
) -> tuple[bool, int | None]:
    """Whether a matrix differs from its conjugate transpose at all, and the first entry that differs by too much.

    Entry e faces mirror[e]. They must agree to `digits` binary digits of the geometric mean of their two diagonals.
    """
    plan = split(idx.shape[0])
    found = empty(torch.int64, plan.chunks)
    if not _asymmetry(plan, Csr(ptr.shape[0] - 1, ptr, idx, flat(values)), mirror, diagonal, digits, found):
        return False, None
    return True, next((entry for entry in found.tolist() if entry >= 0), None)


@inline
def _row_times_vector(a: Csr, row: int, x: Pointer, nothing: complex) -> complex:
    """Four sums, so that an addition need not wait for the one before. The 1.0 widens single precision."""
    entry, stop = widen(a.ptr[row]), widen(a.ptr[row + 1])
    first = second = third = fourth = nothing
    while entry + 4 <= stop:
        first += 1.0 * a.values[entry] * x[a.idx[entry]]
        second += 1.0 * a.values[entry + 1] * x[a.idx[entry + 1]]
        third += 1.0 * a.values[entry + 2] * x[a.idx[entry + 2]]
        fourth += 1.0 * a.values[entry + 3] * x[a.idx[entry + 3]]
        entry += 4
    while entry < stop:
        first += 1.0 * a.values[entry] * x[a.idx[entry]]
        entry += 1
    return (first + second) + (third + fourth)


@inline
def _larger(largest: float, size: float) -> float:
    return choose(size > largest, size, largest)  # type: ignore[no-any-return]


@Kernel
def _residual_one(task: Task, a: Csr, sums: Pointer, x: Pointer, b: Pointer, r: Pointer, peaks: Pointer) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    own, lost = advance(peaks, 3 * task.chunk), 0
    of_r, of_x, of_b = 0.0, 0.0, 0.0
    for row in range(first, last):
        r[row] = left = b[row] - _row_times_vector(a, row, x, zero(r))
        of_r, of_b = _larger(of_r, _size(left) / sums[row]), _larger(of_b, _size(b[row]) / sums[row])
        of_x = _larger(of_x, _size(x[row]))
        lost += not _size(left) < math.inf
    own[0], own[1], own[2] = of_r, of_x, of_b
    return lost


@Kernel
def _residual_many(
    task: Task, a: Csr, sums: Pointer, x: Pointer, b: Pointer, r: Pointer, peaks: Pointer, width: int
) -> int:
    first, last = whole_rows(task, a.ptr, a.rows)
    own, lost = advance(peaks, 3 * width * task.chunk), 0
    for place in range(3 * width):
        own[place] = 0.0
    for row in range(first, last):
        line, at = advance(r, row * width), row * width
        for column in range(width):
            line[column] = b[at + column]
        for entry in range(widen(a.ptr[row]), widen(a.ptr[row + 1])):
            value, source = 1.0 * a.values[entry], advance(x, a.idx[entry] * width)
            for column in range(width):
                line[column] -= value * source[column]
        total = sums[row]
        for column in range(width):
            own[column] = _larger(own[column], _size(line[column]) / total)
            own[width + column] = _larger(own[width + column], _size(x[at + column]))
            own[2 * width + column] = _larger(own[2 * width + column], _size(b[at + column]) / total)
            lost += not _size(line[column]) < math.inf
    return lost


def residual(
    ptr: Tensor, idx: Tensor, values: Tensor, sums: Tensor, x: Tensor, b: Tensor
) -> tuple[Tensor, list[list[float]] | None]:
    """r = b - A x in double precision, for x and b of shape [n, k], and three lists of a number for each column.

    They hold the largest of |r| / sums, of |x| and of |b| / sums. They are None if r is not finite.
    """
    rows, width = x.shape
    plan = split((idx.shape[0] + 4 * rows) * width)
    r = empty(torch.complex128 if x.is_complex() else torch.float64, rows, width)
    peaks = empty(torch.float64, plan.chunks, 3 * width)
    operands = Csr(rows, ptr, idx, flat(values)), sums, flat(x), flat(b), r, peaks
    if _residual_one(plan, *operands) if width == 1 else _residual_many(plan, *operands, width):
        return r, None
    largest = peaks.amax(0).tolist()
    return r, [largest[:width], largest[width : 2 * width], largest[2 * width :]]
