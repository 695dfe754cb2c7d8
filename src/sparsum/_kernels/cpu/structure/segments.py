"""Moving values between positions, and reducing runs of them."""

import torch
from torch import Tensor

from sparsum._kernels import PORTABLE
from sparsum._kernels.arrays import zeros
from sparsum._kernels.cpu.products.spmv import bind_row_sums, value_at
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, widen, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split, split_with_tables
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import BITS, NATIVE, as_bits, element, flat, in_place_or_native, native
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span
from sparsum._kernels.cpu.structure.rows import Csr, cut, whole_rows
from sparsum._kernels.portable.segments import accumulator

# Below this, torch's own gather is done before a launch has begun.
FEWEST_TO_GATHER = 1 << 11


@Kernel
def _gather(task: Task, values: Pointer, index: Pointer, size: int, fill: Pointer, out: Pointer) -> int:
    start, stop = share(task, size)
    for i in range(start, stop):
        if fill is None:
            out[i] = values[index[i]]
        else:
            out[i] = choose(index[i] >= 0, advance(values, index[i]), fill)[0]
    return 0


def gather(values: Tensor, index: Tensor, fill: complex | None = None) -> Tensor:
    if values.itemsize not in BITS or values.dim() != 1 or (fill is None and index.shape[0] < FEWEST_TO_GATHER):
        return PORTABLE.gather(values, index, fill)
    out = empty(values.dtype, size := index.shape[0])
    filler = None if fill is None else element(values.dtype, fill, repr(fill))
    _gather(split(size // 2), as_bits(values), index, size, filler, Span((out.data_ptr(), BITS[out.itemsize], out)))
    return out


@Kernel
def _scatter(task: Task, values: Pointer, index: Pointer, size: int, out: Pointer) -> int:
    start, stop = share(task, size)
    for i in range(start, stop):
        if index[i] >= 0:
            out[index[i]] = values[i]
    return 0


def scatter(values: Tensor, index: Tensor, size: int) -> Tensor:
    if values.itemsize not in BITS:
        return PORTABLE.scatter(values, index, size)
    out = zeros(values.dtype, size)
    _scatter(split(index.shape[0]), as_bits(values), index, index.shape[0], as_bits(out))
    return out


@Kernel
def _scatter_sum(task: Task, values: Pointer, index: Pointer, entries: int, tables: Pointer, size: int) -> int:
    table = advance(tables, task.chunk * size)
    for i in range(size):
        table[i] = 0
    start, stop = share(task, entries)
    for i in range(start, stop):
        if index[i] >= 0:
            table[index[i]] += values[i]
    return 0


@Kernel
def add_tables(task: Task, tables: Pointer, count: int, size: int, out: Pointer) -> int:
    start, stop = share(task, size)
    for table in range(1, count):
        for i in range(start, stop):
            tables[i] += tables[table * size + i]
    for i in range(start, stop):
        out[i] = tables[i]
    return 0


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    if values.is_complex():
        return torch.complex(scatter_sum(values.real, index, size), scatter_sum(values.imag, index, size))
    terms, plan = in_place_or_native(values), split_with_tables(index.shape[0], size)
    # The tables are float64, since any one position may receive millions of terms.
    tables, out = Scratch().empty(accumulator(terms), plan.chunks * size), empty(terms.dtype, size)
    _scatter_sum(plan, terms, index, index.shape[0], tables, size)
    add_tables(split(size), tables, plan.chunks, size, out)
    return out.to(values.dtype)


@inline
def sum_of_run(ptr: Pointer, values: Pointer, order: Pointer, run: int) -> float:
    entry, total = widen(ptr[run]), widen(zero(values))
    while entry < ptr[run + 1]:
        entry, total = entry + 1, total + value_at(values, order, entry)
    return total  # type: ignore[no-any-return]


@Kernel
def _sum_runs(task: Task, runs: Csr, out: Pointer) -> int:
    run, last = whole_rows(task, runs.ptr, runs.rows)
    while run < last:
        out[run], run = sum_of_run(runs.ptr, runs.values, runs.order, run), run + 1
    return 0


def sum_runs(values: Tensor, order: Tensor | None, ptr: Tensor) -> Tensor:
    if values.dim() != 1 or values.is_complex() or (values.is_floating_point() and values.dtype not in NATIVE):
        return PORTABLE.sum_runs(values, order, ptr)
    terms, runs = flat(native(values)), ptr.shape[0] - 1
    _sum_runs(split(terms.shape[0] + runs), Csr(runs, ptr, None, terms, order), out := empty(terms.dtype, runs))
    return out if out.dtype is values.dtype else out.to(values.dtype)


@Kernel
def _count_nonzero(task: Task, runs: Csr, out: Pointer) -> int:
    first, last = whole_rows(task, runs.ptr, runs.rows)
    zeros = 0
    for entry in range(runs.ptr[first], runs.ptr[last]):
        zeros |= runs.values[entry] == 0
    for run in range(first, last):
        out[run] = runs.ptr[run + 1] - runs.ptr[run]
    # Few matrices store a zero, and the loops above have no branch to mispredict.
    for run in range(first, last if zeros else first):
        for entry in range(runs.ptr[run], runs.ptr[run + 1]):
            out[run] -= runs.values[entry] == 0
    return 0


def count_nonzero(values: Tensor, ptr: Tensor) -> Tensor:
    terms, runs = flat(values if values.dtype in NATIVE else values != 0), ptr.shape[0] - 1
    _count_nonzero(split((terms.shape[0] + runs) // 8), Csr(runs, ptr, None, terms), out := empty(torch.int64, runs))
    return out


@Kernel
def _extreme_of_runs(task: Task, values: Pointer, ptr: Pointer, runs: int, largest: int, out: Pointer) -> int:
    # A run goes whole to the chunk in which it ends.
    first, _ = cut(ptr, runs, task.chunk, task.chunks)
    last, _ = cut(ptr, runs, task.chunk + 1, task.chunks)
    for run in range(first, last):
        entry, stop = widen(ptr[run]), widen(ptr[run + 1])
        best = values[entry] if entry < stop else zero(values)
        # NaN is tracked apart, so that the comparison compiles to one instruction with no branch.
        nan = best
        while entry < stop:
            value, entry = values[entry], entry + 1
            best = value if (value > best if largest else value < best) else best
            nan = value if value != value else nan
        out[run] = nan if nan != nan else best
    return 0


def segment_reduce(values: Tensor, ptr: Tensor, reduce: str) -> Tensor:
    if reduce == "prod" or values.dim() != 1 or values.is_complex():
        return PORTABLE.segment_reduce(values, ptr, reduce)
    terms, runs = in_place_or_native(values), ptr.numel() - 1
    if reduce == "sum":
        return bind_row_sums(ptr, terms.numel(), terms.dtype)(terms).to(values.dtype)
    out = empty(terms.dtype, runs)
    _extreme_of_runs(split(terms.numel() + runs), terms, ptr, runs, int(reduce == "amax"), out)
    return out.to(values.dtype)


@Kernel
def _densify(task: Task, a: Csr, columns: int, out: Pointer) -> int:
    first, last = share(task, a.rows)
    for row in range(first, last):
        line = advance(out, row * columns)
        for column in range(columns):
            line[column] = 0
        for entry in range(a.ptr[row], a.ptr[row + 1]):
            line[a.idx[entry]] = a.values[entry]
    return 0


def densify(ptr: Tensor, idx: Tensor, values: Tensor, columns: int) -> Tensor:
    if values.itemsize not in BITS:
        return PORTABLE.densify(ptr, idx, values, columns)
    out = empty(values.dtype, rows := ptr.shape[0] - 1, columns)
    _densify(split(idx.shape[0] + rows * columns // 16), Csr(rows, ptr, idx, as_bits(values)), columns, as_bits(out))
    return out
