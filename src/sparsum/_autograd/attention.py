"""Attention over a pattern's entries. Nothing with an element for each entry and head is kept for the backward pass."""

import torch
from torch import Tensor

from sparsum._autograd.contractions import Rows, entry_dots, entry_sums
from sparsum._autograd.fused import fused
from sparsum._autograd.primitive import Options, Primitive
from sparsum._kernels import backend_for
from sparsum._kernels.backend import Coins, Fused
from sparsum._pattern import Pattern

# The fused kernels add a line's terms one by one, which in float32 drifts by about 1e-5 at this length.
LONGEST_IN_FLOAT32 = 1 << 14


def _largest_score(pattern: Pattern, dims: Options, scores: Tensor) -> Tensor:
    ptr, order = pattern.grouped(dims)
    largest = backend_for(scores).segment_reduce(scores if order is None else scores[order], ptr, "amax")
    return largest.masked_fill(largest == -torch.inf, 0).index_select(0, pattern.coordinate(dims[0]))


# For each entry and head, the largest score in its row (0) or column (1), with 0 for -inf. Detach the scores.
_LARGEST = Primitive(_largest_score, [])


def shifted_and_sums(pattern: Pattern, dim: int, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of entries x heads scores: those less their line's largest, the exponentials, and their line's sum."""
    lines, entries, ones = Rows(pattern, (dim,)), Rows(pattern), scores.new_ones(pattern.nnz, 1)
    weights = (shifted := scores - _LARGEST(pattern, (dim,), scores.detach())).exp()
    sums = entry_sums((lines, entries), 1, ones, weights[:, None])
    return shifted, weights, entry_sums((entries, lines), 1, ones, sums)[:, 0]


def attend(pattern: Pattern, scale: float, coins: Coins, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
    """The pattern is a COO or CSR matrix. q, k, v and the result are heads x rows x width."""
    heads, places = len(q), (Rows(pattern, (0,)), Rows(pattern, (1,)))

    def plain(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
        scores = entry_dots(places, heads, q.transpose(0, 1), k.transpose(0, 1)) * scale
        scores = scores + bias[0][:, None] if bias else scores
        weights = (scores - _LARGEST(pattern, (0,), scores.detach())).exp()
        totals = entry_sums(places, heads, weights, v.new_ones(v.shape[1], 1, 1))
        sums = entry_sums(places, heads, weights * coins() if coins else weights, v.transpose(0, 1))
        return (sums / torch.where(totals == 0, 1, totals)).transpose(0, 1).contiguous()

    def kernels() -> Fused | None:
        analysis, widths = pattern.analysed(0, backend_for(q)), (q.shape[2], v.shape[2])
        return analysis.fused_attention(lambda: pattern.compressed(1), q, widths, scale, coins)

    def quick(*operands: Tensor) -> Tensor:
        return found.forward(*operands)[0] if (found := kernels()) else plain(*operands)

    return fused(kernels, quick, plain, q, k, v, *bias)


def may_drift(pattern: Pattern) -> bool:
    def longest() -> tuple[int]:
        return (max(int(pattern.coordinate(dim).bincount().max()) for dim in (0, 1)),)

    if min(pattern.nnz, max(pattern.shape)) <= LONGEST_IN_FLOAT32:
        return False
    return pattern.cached("longest line", longest)[0] > LONGEST_IN_FLOAT32
