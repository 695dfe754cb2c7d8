"""Covariance and correlation between the rows of a matrix, which is never centred as a whole.

Subtracting the means after the product loses at most a bit where half of a row's weight is unstored, since the
variance is then at least half the mean square. Any other row is centred first, over its head: the heaviest columns,
at least twice as many as it has entries. The head's unstored positions then outweigh the entries beyond it, so again
nothing cancels. Without weights, a head is the whole row.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.groups import Groups, ranks_in_runs
from sparsum._autograd.moves import gather, scatter_sum
from sparsum._kernels import arrays
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common.convert import densified, to, to_dense
from sparsum._ops.create.construct import assemble
from sparsum._ops.reduce.apply import total
from sparsum._pattern import Pattern
from sparsum._pattern.combine import union
from sparsum._tensor import SparseTensor, implements, values_of, wrap


def _heads(rows: Groups, is_heavy: Tensor) -> Tensor:
    """How many columns of each row to centre. Powers of two keep the distinct lengths few."""
    powers = 2 ** torch.arange(63, device=is_heavy.device)
    return torch.where(is_heavy, powers[torch.searchsorted(powers, 2 * rows.stored)].clamp_max(rows.length), 0)


def _centred_heads(matrix: SparseTensor, means: Tensor, heads: Tensor) -> tuple[Pattern, Tensor]:
    """Each row less its mean over its head, all of which is stored, and less the fill beyond."""
    shape, fill = matrix._pattern.shape, matrix.fill_value
    runs, rows = torch.cat([heads.new_zeros(1), heads.cumsum(0)]), torch.repeat_interleave(heads)
    block = Pattern.from_sorted(torch.stack([rows, ranks_in_runs(runs, len(rows), rows.device)]), shape)
    pattern, (source, _) = union([matrix._pattern, block], shape, "csr")
    groups = Groups(pattern, (0,), compact=False)
    shifts = torch.where(groups.positions() < groups.spread(heads), groups.spread(means), fill)
    return pattern, gather(values_of(matrix), source, distinct=True, fill=fill) - shifts


def _scatter_matrix(matrix: SparseTensor, weights: Tensor | None) -> Tensor:
    """The weighted sums of products of the centred rows. The columns are in order of falling weight."""
    (count, length), values, fill = matrix._pattern.shape, values_of(matrix), matrix.fill_value

    def weighed(pattern: Pattern, terms: Tensor) -> Tensor:
        return terms if weights is None else terms * gather(weights, pattern.coordinate(1))

    rows = Groups(matrix._pattern, (0,), compact=False)
    whole = length if weights is None else weights.sum()
    stored = rows.sum(weighed(rows.pattern, torch.ones_like(values.real)))
    if weights is None:
        means = total(rows, values, fill) / whole
    else:
        unstored = torch.where(rows.unstored > 0, values.new_full((), fill), 0) * (whole - stored)
        means = (rows.sum(weighed(rows.pattern, values)) + unstored) / whole
    heads = _heads(rows, 2 * stored > whole)
    pattern, centred = _centred_heads(matrix, means, heads)
    terms = weighed(pattern, centred)
    products = densified(wrap(pattern, terms) @ wrap(pattern.T, centred.conj().resolve_conj()))

    # What is left to subtract is constant over each row's tail. The tails' starts cut the columns into bands.
    offsets = torch.where(heads < length, means - fill, 0)
    cuts = torch.cat([heads, heads.new_tensor([0, length])]).unique()
    bands, in_tail = len(cuts) - 1, (cuts[:-1, None] >= heads).to(values.dtype)

    def band_of(columns: Tensor) -> Tensor:
        return torch.searchsorted(cuts, columns.long(), right=True) - 1

    cells = pattern.coordinate(0).long() * bands + band_of(pattern.coordinate(1))
    tails = in_tail * offsets.conj()
    mixed = scatter_sum(terms, cells, count * bands).view(count, bands) @ tails
    if weights is None:
        band_weights = cuts.diff()
    else:
        band_weights = scatter_sum(weights, band_of(torch.arange(length, device=cuts.device)), bands)
    found = products - (mixed + mixed.mH) + (tails.mH * band_weights) @ tails
    is_finite = means.isfinite()
    return found.masked_fill(~(is_finite[:, None] & is_finite), torch.nan)  # type: ignore[no-any-return]


def _covariance(
    input: SparseTensor, correction: int, fweights: Tensor | None, aweights: Tensor | None
) -> tuple[Tensor, torch.dtype]:
    """The covariance in a wide dtype, and the dtype that dense torch gives it."""
    length, given = input.shape[-1] if input.dim() else 1, [w for w in (fweights, aweights) if w is not None]
    # On one row, torch checks the arguments and warns of too few observations.
    probe = input.new_ones([1] * (input.dim() - 1) + [length if given else min(length, max(correction, 0) + 1)])
    dtype = torch.cov(probe, correction=correction, fweights=fweights, aweights=aweights).dtype
    wide = accumulator(probe.to(dtype))
    matrix = to(input if input.dim() == 2 else input.reshape(1, length), wide)
    count = len(matrix)
    arrays.require_memory(count * count * wide.itemsize, input.device, f"a dense result of shape {(count, count)}")
    if input.numel() == 0:
        return torch.cov(to_dense(input), correction=correction, fweights=fweights, aweights=aweights), dtype
    if not given:
        return (_scatter_matrix(matrix, None) / max(length - correction, 0)).squeeze(), dtype

    weights = functools.reduce(torch.mul, given).reshape(-1)
    whole = weights.sum()
    freedom = whole - (correction if aweights is None else correction * (weights * aweights).sum() / whole)
    weights = weights.to(wide.to_real())
    order = weights.detach().argsort(descending=True, stable=True)
    rows, columns = matrix._pattern.coords().long()
    coords = torch.stack([rows, order.argsort()[columns]])
    matrix = assemble(coords, values_of(matrix), matrix.shape, "csr", matrix.fill_value)
    return (_scatter_matrix(matrix, gather(weights, order, distinct=True)) / freedom.clamp_min(0)).squeeze(), dtype


@implements("cov")
def cov(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    fweights, aweights = densified(fweights), densified(aweights)
    if not isinstance(input, SparseTensor):
        return torch.cov(input, correction=correction, fweights=fweights, aweights=aweights)
    found, dtype = _covariance(input, correction, fweights, aweights)
    return found.to(dtype)


@implements("corrcoef")
def corrcoef(input: SparseTensor) -> Tensor:
    found, dtype = _covariance(input, 1, None, None)
    if found.dim() == 0:
        return (found / found).to(dtype)
    deviations = found.diagonal().real.sqrt()
    found = found / deviations[:, None] / deviations
    if found.is_complex():
        return torch.complex(found.real.clamp(-1, 1), found.imag.clamp(-1, 1)).to(dtype)
    return found.clamp(-1, 1).to(dtype)
