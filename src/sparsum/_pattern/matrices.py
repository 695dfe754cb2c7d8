"""Patterns as CSR matrices for a sparse product, without the empty lines whose pointers would dwarf the entries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._pattern.arrange import Source, check_element_count, coalesce, follow
from sparsum._pattern.derived import derived
from sparsum._pattern.pattern import Pattern, Shape, is_mostly_empty

# Where an axis is mostly empty, the offsets along it that are in use. The matrices count only those.
Table = Tensor | None


class Side(NamedTuple):
    """The dimensions that make a matrix's rows or columns, and the axis that they share with other sides."""

    dims: Shape
    axis: int


def as_matrices(
    patterns: Sequence[Pattern], sides: tuple[tuple[Side, Side], ...]
) -> tuple[list[tuple[Pattern, Source]], list[Table]]:
    """Each pattern as a matrix, and a table for each axis. Axes are numbered from 0."""

    def build() -> tuple[list[tuple[Pattern, Source]], list[Table]]:
        owned = [(pattern, side) for pattern, pair in zip(patterns, sides, strict=True) for side in pair]
        keys, entries = [pattern.keys(side.dims).long() for pattern, side in owned], sum(x.nnz for x in patterns)
        sizes = {axis: math.prod(pattern.shape[dim] for dim in dims) for pattern, (dims, axis) in owned}
        tables: list[Table] = [None] * len(sizes)
        for axis in [axis for axis, size in sizes.items() if is_mostly_empty(size, entries)]:
            along = [at for at, (_, side) in enumerate(owned) if side.axis == axis]
            tables[axis] = table = torch.cat([keys[at] for at in along]).unique()
            sizes[axis] = len(table)
            for at in along:
                keys[at] = torch.searchsorted(table, keys[at])
        shapes = [[sizes[side.axis] for side in pair] for pair in sides]
        stacked = map(torch.stack, zip(keys[::2], keys[1::2], strict=True))
        return [coalesce(coords, shape, "csr")[:2] for coords, shape in zip(stacked, shapes, strict=True)], tables

    return derived(("matrices", sides), patterns, build)


def unfolded(matrix: Pattern, shapes: tuple[Shape, Shape], tables: tuple[Table, Table]) -> Pattern:
    """The pattern over the dimensions that a CSR matrix's rows and columns number. Entries keep their order."""
    if all(len(shape) == 1 and table is None for shape, table in zip(shapes, tables, strict=True)):
        return matrix

    def build() -> Pattern:
        check_element_count(shape := (*shapes[0], *shapes[1]))
        dtype, parts = arrays.index_dtype_for(matrix.nnz, *shape), []
        for dim, table in enumerate(tables):
            keys = follow(table, matrix.coordinate(dim))
            assert keys is not None
            parts.append(backend_for(keys, len(keys)).unravel(keys.long(), shapes[dim], dtype))
        return Pattern("coo", shape, torch.cat(parts))

    return derived(("unfolded", shapes), [matrix], build)
