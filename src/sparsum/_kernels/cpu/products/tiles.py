"""A dense contraction in register tiles, which reads its operands in any layout through tables of offsets.

out[o, n, m, v] = the sum over k of A[o, m, k] * B[o, n, k, v], where A may depend on v too. A strip of v runs along
a vector. Where an operand does not hold it contiguously, the strip is first gathered into a small panel.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._kernels.cpu.runtime.compiler import Task, inline
from sparsum._kernels.cpu.runtime.host import register_bytes
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, lane_count, quotient
from sparsum._kernels.cpu.runtime.launch import Kernel, Width, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.operands import flat, strip_width
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.cpu.runtime.vectors import load, multiply_add, store, zero_vector
from sparsum._kernels.pairwise import Pairing
from sparsum._kernels.portable.contractions import contract_by

# The table starts with these fields. From OUTER on, they say where the lists of offsets start.
TASKS, OUTER_RANK, M, N, K, V, BLOCK, PANEL, OUTER, A_M, A_K, A_V, B_N, B_K, B_V, OUT_M, OUT_N, IN_PANEL, FIELDS = (
    range(19)
)
# Rows that share one gathered strip of B: enough to repay gathering it, and few enough to share among threads.
ROW_BLOCK = 256
# Elements of a panel of A, which must stay in a core's own cache.
PANEL_OF_A = 1 << 15
# Leading labels are counted out at run time until a list of offsets is this short.
LONGEST_LIST = 4096
# With this many rows to read it, even a contiguous strip of B is copied, since far-apart rows collide in the cache.
COPY_FROM_ROWS = 16
# The same for A, where it runs along the vector too.
COPY_FROM_COLUMNS = 8


@inline
def _pack(
    source: Pointer, depth: int, steps: Pointer, table: Pointer, field: int, v: int, panel: Pointer, lanes: Lanes
) -> None:
    k, offsets = 0, advance(table, table[field] + v)
    while k < depth:
        row, target = advance(source, steps[k]), advance(panel, k * lane_count(lanes))
        if table[field] == 0:
            store(target, 0, load(row, v, lanes))
        else:
            for lane in range(lane_count(lanes)):
                target[lane] = row[offsets[lane]]
        k += 1


@Kernel
def _tiles(
    task: Task, table: Pointer, a: Pointer, b: Pointer, out: Pointer, panels: Pointer, lanes: Lanes, a_lanes: Lanes
) -> int:
    rows, depth, width = table[M], table[K], lane_count(lanes)
    strips, blocks = quotient(table[V] + width - 1, width), quotient(rows + table[BLOCK] - 1, table[BLOCK])
    b_panel = advance(panels, task.worker * table[PANEL])
    a_panel, in_panel = advance(b_panel, depth * width), advance(table, table[IN_PANEL])
    a_m, out_m = advance(table, table[A_M]), advance(table, table[OUT_M])
    number, stop = share(task, table[TASKS])
    while number < stop:
        rest = quotient(number, strips)
        # The last strip overlaps the one before. Both write the same bits there.
        v, outer = min((number - rest * strips) * width, table[V] - width), quotient(rest, blocks)
        first = (rest - outer * blocks) * table[BLOCK]
        last, a_at, b_at, out_at, dim = min(first + table[BLOCK], rows), a, b, advance(out, v), table[OUTER_RANK]
        while dim:
            dim -= 1
            label = advance(table, table[OUTER] + 4 * dim)
            rest = quotient(outer, label[0])
            index, outer = outer - rest * label[0], rest
            a_at, b_at = advance(a_at, index * label[1]), advance(b_at, index * label[2])
            out_at = advance(out_at, index * label[3])
        a_k, a_is_packed = advance(table, table[A_K]), False
        if a_lanes is not None:
            a_is_packed, m = table[A_V] != 0 or table[N] >= COPY_FROM_COLUMNS, first
            while a_is_packed and m < last:
                _pack(
                    advance(a_at, a_m[m]),
                    depth,
                    a_k,
                    table,
                    A_V,
                    v,
                    advance(a_panel, (m - first) * depth * width),
                    lanes,
                )
                m += 1
            a_at, a_k = (a_panel, in_panel) if a_is_packed else (advance(a_at, v), a_k)
        n = 0
        while n < table[N]:
            strip, b_k = advance(b_at, table[table[B_N] + n]), advance(table, table[B_K])
            if table[B_V] != 0 or rows >= COPY_FROM_ROWS:
                _pack(strip, depth, b_k, table, B_V, v, b_panel, lanes)
                strip, b_k = b_panel, in_panel
            else:
                strip = advance(strip, v)
            target, m = advance(out_at, table[table[OUT_N] + n]), first
            starts = advance(in_panel, depth - first) if a_is_packed else a_m
            while m + 4 <= last:
                a0, a1 = advance(a_at, starts[m]), advance(a_at, starts[m + 1])
                a2, a3 = advance(a_at, starts[m + 2]), advance(a_at, starts[m + 3])
                t0 = t1 = t2 = t3 = zero_vector(out, lanes)
                k = 0
                while k < depth:
                    x, at, k = load(strip, b_k[k], lanes), a_k[k], k + 1
                    t0, t1 = multiply_add(load(a0, at, a_lanes), x, t0), multiply_add(load(a1, at, a_lanes), x, t1)
                    t2, t3 = multiply_add(load(a2, at, a_lanes), x, t2), multiply_add(load(a3, at, a_lanes), x, t3)
                store(target, out_m[m], t0)
                store(target, out_m[m + 1], t1)
                store(target, out_m[m + 2], t2)
                store(target, out_m[m + 3], t3)
                m += 4
            while m < last:
                a0, t0, k = advance(a_at, starts[m]), zero_vector(out, lanes), 0
                while k < depth:
                    t0, k = multiply_add(load(a0, a_k[k], a_lanes), load(strip, b_k[k], lanes), t0), k + 1
                store(target, out_m[m], t0)
                m += 1
            n += 1
        number += 1
    return 0


@functools.cache
def _widest_strip_bytes() -> int:
    """A tile is four rows of this, and takes half of the vector registers."""
    return 256 if register_bytes() == 64 else 64


def _width_for(length: int, dtype: torch.dtype) -> Width:
    """The widest strip, unless half of it wastes much less on overlap."""
    wide = strip_width(length, dtype, _widest_strip_bytes())
    narrow = strip_width(max(1, wide // 2), dtype)
    return narrow if -(-length // narrow) * narrow <= 0.8 * -(-length // wide) * wide else wide


def _prepare(pairing: Pairing, dtype: torch.dtype) -> tuple[Any, ...]:
    size, lanes = pairing.size, pairing.lanes or ""
    a, b, out = (
        {label: size(own[i + 1 :]) for i, label in enumerate(own)}
        for own in (pairing.first, pairing.second, pairing.out)
    )
    along_batch = bool(lanes) and lanes[0] in pairing.batch
    outer = [label for label in pairing.batch if label not in lanes]

    def listed(labels: str) -> str:
        while len(labels) > 1 and size(labels) > LONGEST_LIST:
            outer.append(labels[0])
            labels = labels[1:]
        return labels

    def offsets(labels: str, strides: dict[str, int]) -> Tensor:
        found = torch.zeros(1, dtype=torch.int64, device=CPU)
        for label in labels:
            found = (found[:, None] + torch.arange(pairing.sizes[label], device=CPU) * strides[label]).flatten()
        return found

    rows = listed("".join(label for label in pairing.out if label in pairing.rows))
    columns = "".join(label for label in pairing.out if label in pairing.columns and label not in lanes)
    if not along_batch:
        outer, columns = [*outer, *columns], ""
    columns, lanes = listed(columns), listed(lanes)
    outer.sort(key=pairing.out.index)
    width, depth = _width_for(size(lanes), dtype), size(pairing.summed)
    gathers_a, gathers_b = along_batch and not pairing.first.endswith(lanes), not pairing.second.endswith(lanes)
    block = min(size(rows), max(4, PANEL_OF_A // (depth * width) & -4) if along_batch else ROW_BLOCK)
    in_panel = torch.cat([torch.arange(depth, device=CPU), torch.arange(block, device=CPU) * depth]) * width
    counted = [x for label in outer for x in (pairing.sizes[label], a.get(label, 0), b.get(label, 0), out[label])]
    lists = [
        torch.tensor(counted, dtype=torch.int64, device=CPU),
        *(offsets(rows, a), offsets(pairing.summed, a), offsets(lanes, a) if gathers_a else None),
        *(offsets(columns, b), offsets(pairing.summed, b), offsets(lanes, b) if gathers_b else None),
        *(offsets(rows, out), offsets(columns, out), in_panel),
    ]
    tasks = size("".join(outer)) * math.ceil(size(rows) / block) * math.ceil(size(lanes) / width)
    panel = -(-depth * width * (1 + block * along_batch) // 64) * 64
    header, end = [tasks, len(outer), size(rows), size(columns), depth, size(lanes), block, panel], FIELDS
    for found in lists:
        header.append(0 if found is None else end)
        end += 0 if found is None else len(found)
    table = torch.cat([torch.tensor(header, device=CPU), *(found for found in lists if found is not None)])
    return table, pairing.shape(pairing.out), int(pairing.cost) // 3, panel, width, width if along_batch else None


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """BLAS, writing to huge pages."""
    return torch.matmul(a, b, out=empty(a.dtype, *a.shape[:-1], b.shape[-1]))


def contract(pairing: Pairing, first: Tensor, second: Tensor) -> Tensor:
    if pairing.lanes is None:
        return contract_by(_matmul, pairing, first, second)
    dtype = first.dtype
    if dtype not in pairing.prepared:
        pairing.prepared[dtype] = _prepare(pairing, dtype)
    table, shape, work, panel, lanes, a_lanes = pairing.prepared[dtype]
    out, plan = empty(dtype, *shape), split(work)
    _tiles(plan, table, flat(first), flat(second), out, Scratch().empty(dtype, plan.workers * panel), lanes, a_lanes)
    return out
