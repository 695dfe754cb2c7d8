"""Moving entries to other positions: flipping, rolling, rotating, padding and interleaving."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.portable.structure import lay_out_runs
from sparsum._ops.common import checks
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import densified, rearranged
from sparsum._ops.shape.join import cat, one_fill
from sparsum._ops.shape.reshape import integers, repeated, reshaped
from sparsum._pattern import Pattern, Shape, plain
from sparsum._pattern.arrange import Source, coalesce, follow, format_for
from sparsum._pattern.derived import derived
from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.fill import evaluate


def moved(
    tensor: SparseTensor, name: Hashable, shape: Sequence[int], move: Callable[[Tensor], tuple[Tensor, Source]]
) -> SparseTensor:
    """A copy with its entries in other places. `name` and `shape` must tell this move from every other.

    `move` gets coordinates that it may overwrite. It returns distinct new ones, and which entries it has kept.
    """
    old, shape = tensor._pattern, checks.checked_shape(shape)

    def build() -> tuple[Pattern, Source]:
        coords, kept = move(arrays.copy(old.coords(), torch.int64))
        pattern, order, _ = coalesce(coords, shape, format_for(shape, old))
        return pattern, follow(kept, order)

    return rearranged(tensor, *derived((name, shape), [old], build))


def _reflected(tensor: SparseTensor, dims: Shape, order: Shape) -> SparseTensor:
    """Flipped along `dims`, and then permuted to `order`."""
    shape = tensor._pattern.shape

    def move(coords: Tensor) -> tuple[Tensor, Source]:
        for dim in dims:
            coords[dim] = shape[dim] - 1 - coords[dim]
        return coords[list(order)], None

    return moved(tensor, ("flip", dims, order), [shape[dim] for dim in order], move)


@implements("flip")
def flip(input: SparseTensor, *along: Any, dims: Any = None) -> SparseTensor:
    return _reflected(input, checks.checked_dims(integers(along or [dims]), input.dim()), tuple(range(input.dim())))


@implements("flipud")
def flipud(input: SparseTensor) -> SparseTensor:
    miniature(input).flipud()
    return flip(input, 0)


@implements("fliplr")
def fliplr(input: SparseTensor) -> SparseTensor:
    miniature(input).fliplr()
    return flip(input, 1)


@implements("rot90")
def rot90(input: SparseTensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> SparseTensor:
    miniature(input).rot90(k, tuple(dims))
    (a, b), order = checks.checked_dims(dims, input.dim()), list(range(input.dim()))
    if k % 2:
        order[a], order[b] = b, a
    return _reflected(input, [(), (b,), (a, b), (a,)][k % 4], tuple(order))


@implements("roll")
def roll(input: SparseTensor, shifts: Any, dims: Any = ()) -> SparseTensor:
    dims, shape = () if dims is None else dims, input._pattern.shape
    miniature(input).roll(shifts, dims)
    shifts, dims = integers([shifts]), integers([dims])

    def rolled(index: Tensor, shift: int, size: int) -> Tensor:
        # Going the other way round cannot overflow.
        return (index - -shift % size) % size

    def move(coords: Tensor) -> tuple[Tensor, Source]:
        if coords.numel() == 0:
            return coords, None
        if not dims:
            keys = rolled(input._pattern.keys(), shifts[0], math.prod(shape))
            return backend_for(keys, len(keys)).unravel(keys, shape, torch.int64), None
        for shift, dim in zip(shifts, dims, strict=True):
            coords[dim] = rolled(coords[dim], shift, shape[dim])
        return coords, None

    return moved(input, ("roll", shifts, dims), shape, move)


def _margins(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """What to add before and after each dimension. torch lists the last dimension first."""
    sizes = integers([pad])
    return [(0, 0)] * (rank - len(sizes) // 2) + list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]


def _framed(tensor: SparseTensor, margins: Sequence[tuple[int, int]]) -> SparseTensor:
    """Unstored margins added, and negative ones cut off."""
    old = tensor._pattern.shape
    if any(size + min(before, 0) + min(after, 0) < 0 for size, (before, after) in zip(old, margins, strict=True)):
        raise RuntimeError(f"the negative padding in {list(margins)} cuts off more than the shape {old} has")
    shape = [size + sum(margin) for size, margin in zip(old, margins, strict=True)]

    def move(coords: Tensor) -> tuple[Tensor, Source]:
        coords += coords.new_tensor([before for before, _ in margins])[:, None]
        if min(map(min, margins), default=0) >= 0:
            return coords, None
        kept = ((coords >= 0) & (coords < coords.new_tensor(shape)[:, None])).all(0).nonzero()[:, 0]
        return coords[:, kept], kept

    return moved(tensor, ("pad", tuple(margins)), shape, move)


@implements(torch.constant_pad_nd)
def constant_pad(input: SparseTensor, pad: Sequence[int], value: Any = 0) -> SparseTensor:
    torch.constant_pad_nd(miniature(input), [0] * len(pad), value)
    if max(pad, default=0) > 0:
        one_fill("pad", [input.fill_value, evaluate(lambda: miniature(input).new_full((), value))])
    return _framed(input, _margins(pad, input.dim()))


def _border(tensor: Tensor, dim: int, width: int, mode: str, is_after: bool) -> Tensor:
    size = tensor.shape[dim]
    if mode == "replicate":
        edge = tensor.narrow(dim, size - 1 if is_after else 0, 1)
        return edge.expand([width if d == dim else -1 for d in range(tensor.dim())])
    if mode == "reflect":
        return tensor.narrow(dim, size - 1 - width if is_after else 1, width).flip(dim)
    return tensor.narrow(dim, 0 if is_after else size - width, width)


@implements(F.pad)
def pad(input: SparseTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> SparseTensor:
    F.pad(miniature(input), [0] * len(pad), mode, value)
    if mode == "constant":
        return constant_pad(input, pad, value or 0)
    margins = _margins(pad, input.dim())
    cuts = [(min(before, 0), min(after, 0)) for before, after in margins]
    # torch wraps around what the cuts leave, but reflects and replicates the whole.
    result = _framed(input, cuts) if mode == "circular" else input
    for dim, (size, margin) in enumerate(zip(result.shape, margins, strict=True)):
        if max(margin) > 0:
            if mode != "replicate" and max(margin) > size - (mode == "reflect"):
                raise RuntimeError(f"{mode} padding by {margin} is too wide for dimension {dim}, of size {size}")
            before, after = (_border(result, dim, max(margin[end], 0), mode, bool(end)) for end in (0, 1))
            result = cat([before, result, after], dim)
    return result if mode == "circular" or (result is not input and min(pad) >= 0) else _framed(result, cuts)


def _interleaved(tensor: SparseTensor, repeats: Tensor, dim: int) -> SparseTensor:
    pattern = tensor._pattern
    if repeats.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"repeats must be int32 or int64, not {repeats.dtype}")
    if repeats.shape != (pattern.shape[dim],):
        raise RuntimeError(f"repeats must have the shape ({pattern.shape[dim]},), not {tuple(repeats.shape)}")
    checks.check_same_device(tensor, repeats)
    counts = plain(repeats).long()
    ends = counts.cumsum(0)
    # A sum of counts that overflows passes through the negative numbers.
    if bool((counts < 0).any() | (ends < 0).any()):
        raise RuntimeError("repeats can not be negative, nor add up to more than int64 can count")
    shape = checks.checked_shape([*pattern.shape[:dim], int(counts.sum()), *pattern.shape[dim + 1 :]])
    own = pattern.coordinate(dim)
    _, source, index = lay_out_runs((ends - counts)[own], counts[own])
    coords = pattern.coords()[:, source].long()
    coords[dim] = index
    result, order, _ = coalesce(coords, shape, pattern.format)
    return rearranged(tensor, result, follow(source, order), distinct=False)


@implements("repeat_interleave")
def repeat_interleave(input: Any = None, repeats: Any = None, dim: int | None = None, **options: Any) -> Tensor:
    repeats = densified(repeats)
    if repeats is None or not isinstance(input, SparseTensor):
        given = [densified(x) for x in (input, repeats, dim) if x is not None]
        return torch.repeat_interleave(*given, **options)
    if dim is None:
        input, dim = reshaped(input, (input.numel(),)), 0
    if input.dim() == 0:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    dim, shape = checks.checked_dim(dim, input.dim()), input._pattern.shape
    if isinstance(repeats, Tensor) and (repeats.shape not in ((), (1,)) or repeats.is_floating_point()):
        result = _interleaved(input, repeats, dim)
    elif (count := operator.index(repeats)) < 0:
        raise RuntimeError(f"repeats can not be negative, but is {count}")
    else:
        before, after = ((*shape[: dim + 1], copies, *shape[dim + 1 :]) for copies in (1, count))
        result = repeated(input, before, after, (*shape[:dim], shape[dim] * count, *shape[dim + 1 :]))
    if options.get("output_size") not in (None, result.shape[dim]):
        raise RuntimeError(f"output_size is {options['output_size']}, but the repeats add up to {result.shape[dim]}")
    return result
