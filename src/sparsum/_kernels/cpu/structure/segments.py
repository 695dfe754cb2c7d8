"""Moving values between positions, and reducing runs of them."""

import torch
from torch import Tensor

from sparsum._kernels import portable
from sparsum._kernels.arrays import empty, zeros
from sparsum._kernels.cpu.products.spmv import spmv
from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, choose, zero
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split, split_with_tables
from sparsum._kernels.cpu.runtime.operands import BITS, as_bits, flat, native
from sparsum._kernels.cpu.structure.rows import cut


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
    if values.itemsize not in BITS or values.dim() != 1:
        return portable.gather(values, index, fill)
    out = empty(values.dtype, len(index))
    filler = None if fill is None else as_bits(values.new_full((1,), fill))
    _gather(split(len(index)), as_bits(values), index, len(index), filler, as_bits(out))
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
        return portable.scatter(values, index, size)
    out = zeros(values.dtype, size)
    _scatter(split(len(index)), as_bits(values), index, len(index), as_bits(out))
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
def _add_tables(task: Task, tables: Pointer, count: int, size: int, out: Pointer) -> int:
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
    terms, plan = flat(native(values)), split_with_tables(len(index), size)
    # The tables are float64, since any one position may receive millions of terms.
    tables, out = empty(portable.segments.accumulator(terms), plan.chunks, size), empty(terms.dtype, size)
    _scatter_sum(plan, terms, index, len(index), tables, size)
    _add_tables(split(size), tables, plan.chunks, size, out)
    return out.to(values.dtype)


@Kernel
def _sum_short_runs(task: Task, values: Pointer, ptr: Pointer, runs: int, out: Pointer) -> int:
    run, stop = share(task, runs)
    while run < stop:
        entry, total = ptr[run] + 0, zero(values) + 0  # Adding an int widens float32 to float64.
        while entry < ptr[run + 1]:
            entry, total = entry + 1, total + values[entry]
        out[run], run = total, run + 1
    return 0


@Kernel
def _extreme_of_runs(task: Task, values: Pointer, ptr: Pointer, runs: int, largest: int, out: Pointer) -> int:
    # A run goes whole to the chunk in which it ends.
    first, _ = cut(ptr, runs, task.chunk, task.chunks)
    last, _ = cut(ptr, runs, task.chunk + 1, task.chunks)
    for run in range(first, last):
        entry, stop = ptr[run] + 0, ptr[run + 1] + 0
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
        return portable.segment_reduce(values, ptr, reduce)
    terms, runs = flat(native(values)), ptr.numel() - 1
    if reduce == "sum" and terms.numel() > 2 * runs:
        return spmv(ptr, None, terms, None, None).to(values.dtype)
    out = empty(terms.dtype, runs)
    if reduce == "sum":
        # Mostly single entries, as after coalescing: a plain loop does, and compiles in a quarter of the time.
        _sum_short_runs(split(runs), terms, ptr, runs, out)
    else:
        _extreme_of_runs(split(len(terms) + runs), terms, ptr, runs, int(reduce == "amax"), out)
    return out.to(values.dtype)
