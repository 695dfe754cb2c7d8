"""The structural rank: the most nonzeros of which no two share a row or a column.

Pothen and Fan's method. Each phase searches depth first, from every unmatched row, for a path that ends in a free
column, and visits no column twice. Phases scan rows in alternate directions, which keeps them few.
"""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance, widen
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.cpu.runtime.memory import empty

# The arrays of n numbers that the phases share.
TABLES = 6


@Kernel
def _match(task: Task, size: int, ptr: Pointer, idx: Pointer, phase: int, tables: Pointer) -> int:
    """Returns how many more rows it matched. Phase 0 sets the tables up, and takes the diagonal."""
    row_of, column_of, visited = tables, advance(tables, size), advance(tables, 2 * size)
    unseen, tried, path = advance(tables, 3 * size), advance(tables, 4 * size), advance(tables, 5 * size)
    matched = 0
    if phase == 0:
        for row in range(size):
            row_of[row], column_of[row], visited[row], unseen[row] = -1, -1, 0, ptr[row]
            for entry in range(widen(ptr[row]), widen(ptr[row + 1])):
                if idx[entry] == row:
                    row_of[row], column_of[row], matched = row, row, matched + 1
        return matched
    for root in range(size):
        depth = 0 if column_of[root] < 0 else -1
        path[0], tried[0] = root, 0
        while depth >= 0:
            row = path[depth]
            start, stop = widen(ptr[row]), widen(ptr[row + 1])
            while unseen[row] < stop and row_of[idx[unseen[row]]] >= 0:
                unseen[row] += 1
            if unseen[row] < stop:  # A free column: every row on the path takes the one that it went on by.
                column = widen(idx[unseen[row]])
                while depth >= 0:
                    row, depth = path[depth], depth - 1
                    row_of[column] = row
                    column, column_of[row] = column_of[row], column
                matched += 1
            elif tried[depth] == stop - start:
                depth -= 1
            else:
                column = widen(idx[start + tried[depth] if phase & 1 else stop - 1 - tried[depth]])
                tried[depth] += 1
                if visited[column] != phase:
                    visited[column], depth = phase, depth + 1
                    path[depth], tried[depth] = row_of[column], 0
    return matched


def structural_rank(ptr: Tensor, idx: Tensor) -> int:
    """Of a square CSR pattern."""
    size, phase = len(ptr) - 1, 1
    tables = empty(torch.int64, TABLES * size)
    rank = _match(SERIAL, size, ptr, idx, 0, tables)
    while rank < size and (more := _match(SERIAL, size, ptr, idx, phase, tables)):
        rank, phase = rank + more, phase + 1
    return rank
