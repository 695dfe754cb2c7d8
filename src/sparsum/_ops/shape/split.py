"""Cutting a tensor into pieces along one dimension, in one pass over its entries however many they are."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels import arrays, backend_for
from sparsum._ops.common import checks
from sparsum._ops.common.checks import miniature
from sparsum._ops.common.convert import densified, to_dense
from sparsum._ops.index.getitem import stand_in
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import format_for
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.dense_copy import as_dense_view
from sparsum._tensor.mutation import as_view

Pieces = tuple[Tensor, ...]

# Up to this many pieces, slicing out each is quicker than sorting the entries by piece.
FEW_PIECES = 4
# A piece's tensors and Python objects take at least this much, even if it has no entries.
PIECE_BYTES = 1024


def _check_count(count: int) -> None:
    arrays.require_memory(count * PIECE_BYTES, arrays.CPU, f"a result of {count:,} pieces")


def _pieces(tensor: SparseTensor, dim: int, sizes: Sequence[int], keepdim: bool = True) -> Pieces:
    """The pieces of these sizes, which add up to the size of `dim`."""
    pattern, starts = tensor._pattern, [0, *itertools.accumulate(sizes)]
    if len(sizes) <= FEW_PIECES:
        spans = zip(starts, sizes, strict=False)
        return tuple(tensor.narrow(dim, *span) if keepdim else tensor.select(dim, span[0]) for span in spans)
    if keepdim and pattern.format != "coo" and dim != pattern.major:
        arrays.require_memory(len(sizes) * pattern.arrays[0].nbytes, pattern.device, "the pieces' pointers")
    along, bounds = pattern.coordinate(dim).long(), torch.tensor(starts, device=pattern.device)
    # The sort is stable, so each piece's entries stay in their format's order.
    owners, order = backend_for(along, len(along)).sort_keys(torch.searchsorted(bounds, along, right=True) - 1)
    coords = arrays.copy(pattern.coords()) if order is None else pattern.coords()[:, order]
    coords[dim] -= bounds[owners]
    coords = coords if keepdim else torch.cat([coords[:dim], coords[dim + 1 :]])
    counts = owners.bincount(minlength=len(sizes)).tolist()
    # One split has one derivative. A slice for each piece would have one of the full length for each.
    values = values_of(tensor).clone() if order is None else gather(values_of(tensor), order, distinct=True)

    def piece(size: int, coords: Tensor, values: Tensor) -> SparseTensor:
        shape = (*pattern.shape[:dim], *[size] * keepdim, *pattern.shape[dim + 1 :])
        own = Pattern.from_sorted(coords.clone(), shape, format_for(shape, pattern))
        return as_view(wrap(own, values.clone(), tensor.fill_value))

    return tuple(map(piece, sizes, coords.split(counts, 1), values.split(counts)))


def _cut_like(tensor: SparseTensor, dim: int, model: Sequence[Tensor]) -> Pieces:
    """Pieces of the sizes that torch gave the stand-in's."""
    return _pieces(tensor, checks.checked_dim(dim, tensor.dim()), [piece.shape[dim] for piece in model])


def _extent(tensor: SparseTensor, dim: int) -> int:
    """The size of `dim`. A scalar has none, and is left for torch to refuse."""
    return tensor.size(dim) if tensor.dim() else 0


@implements("split", "unsafe_split")
def split(input: SparseTensor, split_size: Any, dim: int = 0) -> Pieces:
    if not isinstance(split_size, Sequence):
        _check_count(_extent(input, dim) // max(operator.index(split_size), 1))
    return _cut_like(input, dim, stand_in(input).split(split_size, dim))


@implements("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(input: SparseTensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    return _cut_like(input, dim, stand_in(input).split_with_sizes(split_sizes, dim))


@implements("chunk", "unsafe_chunk")
def chunk(input: SparseTensor, chunks: int, dim: int = 0) -> Pieces:
    _check_count(min(chunks, _extent(input, dim) or chunks))
    return _cut_like(input, dim, stand_in(input).chunk(chunks, dim))


@implements("tensor_split")
def tensor_split(input: Tensor, *args: Any, dim: int = 0, **named: Any) -> Pieces:
    # torch has three names for the second argument.
    cuts, dim = densified((*args, *named.values())[0]), args[1] if len(args) > 1 else dim
    if not isinstance(input, SparseTensor):
        return input.tensor_split(cuts, dim)
    listed = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if not isinstance(listed, Sequence):
        _check_count(listed)
    model = stand_in(input).tensor_split(cuts, dim)
    if sum(piece.shape[dim] for piece in model) == input.shape[dim]:
        return _cut_like(input, dim, model)
    # Indices that fall make pieces overlap.
    starts = (slice(start, None).indices(input.shape[dim])[0] for start in [0, *listed])
    return tuple(input.narrow(dim, start, piece.shape[dim]) for start, piece in zip(starts, model, strict=True))


def _split_along(name: str, dim: int, /, input: SparseTensor, *args: Any, **named: Any) -> Pieces:
    getattr(miniature(input), name)(1)
    (cuts,), dim = (*args, *named.values()), min(dim, input.dim() - 1)
    if not isinstance(cuts, Sequence) and (cuts == 0 or input.shape[dim] % cuts):
        raise RuntimeError(f"{name} cannot cut dimension {dim}, of size {input.shape[dim]}, into {cuts} equal pieces")
    return tensor_split(input, cuts, dim)


for _dim, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    implements(_name)(functools.partial(_split_along, _name, _dim))


@implements("unbind")
def unbind(input: SparseTensor, dim: int = 0) -> Pieces:
    _check_count(count := input.size(dim))
    if input.dim() == 1:
        return tuple(map(as_dense_view, to_dense(input).unbind()))
    return _pieces(input, checks.checked_dim(dim, input.dim()), [1] * count, keepdim=False)
