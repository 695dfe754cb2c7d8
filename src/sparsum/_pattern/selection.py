"""A region of a tensor, as a subscript describes it: which entries lie in it, and where its positions lie."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.structure import find_keys, lay_out_runs
from sparsum._pattern.pattern import Pattern, Shape

Pick = int | range | Tensor


class Selection(NamedTuple):
    """The region has `shape`. Unless that is empty, every pick is in range and none is negative."""

    # What is taken from each of the tensor's dimensions. Index tensors are int64.
    picks: list[Pick]
    shape: Shape
    # For each axis of the region, the dimension whose range it runs over, if any.
    dims: list[int | None]
    # The axes that the index tensors broadcast to. None where there are none, and dense torch gives a view.
    block: range | None


class _Group(NamedTuple):
    """Index tensors that vary together, along `axes`. Their positions, sorted, are keys[i], taken from order[i]."""

    dims: list[int]
    axes: list[int]
    keys: Tensor
    order: Tensor


def _keys(coords: Tensor, dims: list[int], shape: Shape) -> Tensor:
    return backend_for(coords, coords.shape[1]).linearize(coords[dims], [shape[dim] for dim in dims])


def _varying_axes(index: Tensor, selection: Selection) -> list[int]:
    assert selection.block is not None
    return [axis for axis, size in enumerate(index.shape, selection.block.stop - index.dim()) if size != 1]


def _groups(selection: Selection, shape: Shape) -> list[_Group]:
    """Tensors with no axis in common stay apart, so A[rows[:, None], columns] never lists rows x columns."""
    indices = {dim: pick for dim, pick in enumerate(selection.picks) if isinstance(pick, Tensor)}
    linked: list[tuple[list[int], set[int]]] = []
    for dim, index in indices.items():
        dims, axes = [dim], set(_varying_axes(index, selection))
        for other in [other for other in linked if other[1] & axes]:
            linked.remove(other)
            dims, axes = other[0] + dims, other[1] | axes
        linked.append((dims, axes))
    groups = []
    for dims, axes in linked:
        device, count = indices[dims[0]].device, math.prod(selection.shape[axis] for axis in axes)
        arrays.require_memory(8 * (len(dims) + 2) * count, device, f"an index of {count:,} positions")
        keys = indices[dims[0]]
        for dim in dims[1:]:
            keys = keys * shape[dim] + indices[dim]
        groups.append(_Group(dims, sorted(axes), *keys.flatten().sort(stable=True)))
    return groups


def _candidates(pattern: Pattern, picks: list[Pick]) -> tuple[Tensor, Tensor]:
    """The coordinates and places of the entries that the major dimension's pick may take. The rest are not read."""
    first, last, device = pattern.arrays[0], pattern.arrays[-1], pattern.device
    if not picks:
        return first.long(), torch.arange(pattern.nnz, device=device)
    pick, is_coo = picks[pattern.major], pattern.format == "coo"

    def offsets(rows: Tensor) -> Tensor:
        return torch.searchsorted(first[0], rows.to(first.dtype)) if is_coo else first[rows]

    if isinstance(pick, Tensor):
        rows = pick.unique()
        starts = offsets(rows)
        _, owner, source = lay_out_runs(starts, offsets(rows + 1) - starts)
        minor = last[..., source]
        coords = [] if is_coo else [rows[owner], minor.long()]
    else:
        low, high = (pick, pick) if isinstance(pick, int) else sorted((pick[0], pick[-1]))
        start, stop = offsets(torch.tensor([low, high + 1], device=device)).tolist()
        source, minor, coords = torch.arange(start, stop, device=device), last[..., start:stop], []
        if not is_coo:
            owner = backend_for(first, stop - start).expand_rows(first[low : high + 2] - start, stop - start)
            coords = [owner.long() + low, minor.long()]
    return minor.long() if is_coo else torch.stack(coords[::-1] if pattern.major else coords), source


def _covered(pattern: Pattern, picks: list[Pick], groups: list[_Group]) -> tuple[Tensor, Tensor]:
    coords, source = _candidates(pattern, picks)
    tests = [find_keys(group.keys, _keys(coords, group.dims, pattern.shape)) >= 0 for group in groups]
    for dim, pick in enumerate(picks):
        if isinstance(pick, int) and dim != pattern.major:
            tests.append(coords[dim] == pick)
        elif isinstance(pick, range) and len(pick) < pattern.shape[dim]:
            low, high = sorted((pick[0], pick[-1]))
            tests.append((coords[dim] >= low) & (coords[dim] <= high))
            if abs(pick.step) > 1:
                tests.append((coords[dim] - low) % abs(pick.step) == 0)
    if not tests:
        return coords, source
    kept = torch.stack(tests).all(0).nonzero()[:, 0]
    return coords[:, kept], source[kept]


def covered(pattern: Pattern, selection: Selection) -> Tensor:
    """Whether each entry lies in the region."""
    inside = torch.zeros(pattern.nnz, dtype=torch.bool, device=pattern.arrays[0].device)
    if 0 in selection.shape:
        return inside
    return inside.index_fill(0, _covered(pattern, selection.picks, _groups(selection, pattern.shape))[1], True)


def selected(pattern: Pattern, selection: Selection) -> tuple[Tensor, Tensor]:
    """The region's entries, in no order: their coordinates in it, and their source."""
    rank, device = len(selection.shape), pattern.arrays[0].device
    if 0 in selection.shape:
        return arrays.empty(torch.int64, rank, 0, device=device), arrays.empty(torch.int64, 0, device=device)
    groups = _groups(selection, pattern.shape)
    coords, source = _covered(pattern, selection.picks, groups)
    found = arrays.zeros(torch.int64, rank, len(source), device=device)
    for axis, dim in enumerate(selection.dims):
        if dim is not None and isinstance(pick := selection.picks[dim], range):
            found[axis] = coords[dim] - pick.start if pick.step == 1 else (coords[dim] - pick.start) // pick.step
    for dims, axes, keys, order in groups:
        wanted = _keys(coords, dims, pattern.shape)
        first = torch.searchsorted(keys, wanted)
        _, owner, at = lay_out_runs(first, torch.searchsorted(keys, wanted, right=True) - first)
        coords, source, found = coords[:, owner], source[owner], found[:, owner]
        sizes = [selection.shape[axis] for axis in axes]
        found[axes] = backend_for(order, len(at)).unravel(order[at], sizes, torch.int64)
    return found, source


def placed(coords: Tensor, selection: Selection, shape: Shape) -> Tensor:
    """Where int64 coordinates in the region lie in the tensor."""
    found = arrays.empty(torch.int64, len(shape), coords.shape[1], device=coords.device)
    for dim, pick in enumerate(selection.picks):
        if isinstance(pick, range):
            found[dim] = coords[selection.dims.index(dim)] * pick.step + pick.start
        elif isinstance(pick, Tensor):
            found[dim] = pick.flatten()[_keys(coords, _varying_axes(pick, selection), selection.shape)]
        else:
            found[dim] = pick
    return found


def is_last(coords: Tensor, selection: Selection, shape: Shape) -> Tensor:
    """Whether each of these positions of the region is the last to name its place in the tensor."""
    last = torch.ones(coords.shape[1], dtype=torch.bool, device=coords.device)
    for _, axes, keys, order in _groups(selection, shape):
        wins = torch.ones_like(keys, dtype=torch.bool)
        wins[order[:-1]] = keys[:-1] != keys[1:]
        last &= wins[_keys(coords, axes, selection.shape)]
    return last
