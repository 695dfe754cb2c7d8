"""The distances between all pairs of rows."""

import functools
import math

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import scatter_sum
from sparsum._autograd.recompute import recomputed
from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified
from sparsum._ops.elementwise.apply import adopted, has_zero_fill, is_dense
from sparsum._ops.index.setitem import spread_over
from sparsum._ops.reduce.extremes import attached, best_of
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._torch import without_autocast

# The entries of the differences that are held at once: enough to hide Python's share of the time.
TILE_ENTRIES = 1 << 20
# |a|^2 + |b|^2 - 2 a.b is trusted where it keeps this share of its terms, and so loses at most four bits.
LEAST_SHARE_KEPT = 1 / 16
# Where it is computed in a wider dtype than the result's it may lose more, but must stay this many times as precise.
PRECISION_IN_HAND = 256


def _as_rows(x: Tensor) -> SparseTensor:
    rows = x.flatten(0, -2)
    return (rows if isinstance(rows, SparseTensor) else spread_over(rows, tuple(rows.shape))).tocsr()


def _lengths(differences: SparseTensor, p: float) -> Tensor:
    if p != math.inf:
        return torch.linalg.vector_norm(differences, p, 1)  # type: ignore[no-any-return]
    # Unlike a norm, cdist gives the whole gradient to each of the largest.
    rows, sizes = Groups(differences._pattern, (0,), compact=False), values_of(differences).abs()
    largest = best_of(rows, sizes, abs(differences.fill_value), largest=True)
    return attached(largest, rows, sizes, sizes == rows.spread(largest), 1)


def _by_subtraction(x1: Tensor, x2: Tensor, wanted: Tensor, p: float) -> Tensor:
    """The distances where `wanted` is true, in row-major order, from a tile of pairs at a time."""
    a, b = _as_rows(x1), _as_rows(x2)
    left = torch.arange(len(a), device=a.device).view(*x1.shape[:-1], 1).expand_as(wanted)[wanted]
    right = torch.arange(len(b), device=b.device).view(*x2.shape[:-2], 1, x2.shape[-2]).expand_as(wanted)[wanted]
    (a_pattern, a_fill), (b_pattern, b_fill) = ((x._pattern, x.fill_value) for x in (a, b))

    def measure(i: Tensor, j: Tensor, a_values: Tensor, b_values: Tensor) -> tuple[Tensor]:
        differences = wrap(a_pattern, a_values, a_fill)[i] - wrap(b_pattern, b_values, b_fill)[j]
        assert isinstance(differences, SparseTensor)
        return (_lengths(differences, p),)

    costs = a.crow_indices().diff()[left] + b.crow_indices().diff()[right] + 1
    # Each tile's backward pass writes a gradient for every entry, and int64 must count its elements.
    budget = min(max(TILE_ENTRIES, a.nnz + b.nnz), arrays.INT64_MAX // a.shape[1])
    sizes = (costs.cumsum(0) // budget).unique_consecutive(return_counts=True)[1].tolist() or [0]
    operands, tiles = (values_of(a), values_of(b)), zip(left.split(sizes), right.split(sizes), strict=True)
    return torch.cat([recomputed(functools.partial(measure, i, j), *operands)[0] for i, j in tiles])


def _euclidean(x1: Tensor, x2: Tensor, dtype: torch.dtype) -> Tensor:
    """One product serves the pairs that lie far apart. For the others it would cancel, so they are subtracted."""
    first, second = (densified((x * x).sum(-1)) for x in (x1, x2))
    terms = first[..., :, None] + second[..., None, :]
    squares = terms - 2 * densified(x1 @ x2.mT)
    share = min(LEAST_SHARE_KEPT, PRECISION_IN_HAND * torch.finfo(x1.dtype).eps / torch.finfo(dtype).eps)
    is_near = ~(squares > share * terms)
    far: Tensor = squares.masked_fill(is_near, 1).sqrt()
    if not is_near.any():
        return far
    near = scatter_sum(
        _by_subtraction(x1, x2, is_near, 2), is_near.flatten().nonzero()[:, 0], far.numel(), distinct=True
    )
    return torch.where(is_near, near.view_as(far), far)


@implements("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """Every `compute_mode` is as accurate as subtraction."""
    x1, x2 = adopted([x1, x2])
    checks.check_same_device(x1, x2)
    probes = [x.new_ones([1] * x.dim()) for x in (x1, x2)]
    probe: Tensor = torch.cdist(probes[0], probes[1], p, compute_mode)
    if x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"X1 and X2 must have the same number of columns. X1: {x1.shape[-1]} X2: {x2.shape[-1]}")
    shape, wide = (
        (*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2]),
        accumulator(probe),
    )
    arrays.require_memory(math.prod(shape) * wide.itemsize, x1.device, f"a dense result of shape {shape}")
    if x1.shape[-1] == 0:
        return torch.cdist(densified(x1), densified(x2), p)
    x1, x2 = x1.to(wide), x2.to(wide)
    with without_autocast():
        if p == 2 and all(is_dense(x) or has_zero_fill(x) for x in (x1, x2)):
            return _euclidean(x1, x2, probe.dtype).to(probe.dtype)
        every = torch.ones(shape, dtype=torch.bool, device=x1.device)
        return _by_subtraction(x1, x2, every, p).view(shape).to(probe.dtype)
