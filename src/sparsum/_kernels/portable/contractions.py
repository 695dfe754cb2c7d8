"""einsum's kernels: two dense arrays, and dense factors gathered at a list of entries.

A factor is an array of rows x heads x width, of which one head may stand for all. Its index gives the row that
each entry reads, and None means the entry's own number.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.pairwise import Pairing
from sparsum._kernels.portable.segments import accumulator, gather
from sparsum._kernels.portable.spmm import entry_slabs, sum_into_rows

Factors = Sequence[tuple[Tensor | None, Tensor]]


def contract(pairing: Pairing, first: Tensor, second: Tensor) -> Tensor:
    """The contraction of two arrays with the pairing's labels."""
    return contract_by(torch.matmul, pairing, first, second)


def contract_by(matmul: Callable[..., Tensor], pairing: Pairing, first: Tensor, second: Tensor) -> Tensor:
    """As one batched GEMM."""
    if "gemm" not in pairing.prepared:
        batch, size = pairing.batch, pairing.size
        sides = (pairing.first, pairing.rows, pairing.summed), (pairing.second, pairing.summed, pairing.columns)
        views = [
            (tuple(map(own.index, batch + a + b)), (size(batch), size(a), size(b))[not batch :]) for own, a, b in sides
        ]
        natural = batch + pairing.rows + pairing.columns
        order = None if natural == pairing.out else tuple(map(natural.index, pairing.out))
        pairing.prepared["gemm"] = (*views, pairing.shape(natural), order)
    (a_order, a_shape), (b_order, b_shape), shape, order = pairing.prepared["gemm"]
    a, b = first.permute(a_order).reshape(a_shape), second.permute(b_order).reshape(b_shape)
    product = (a * b if a_shape[-1] == 1 else matmul(a, b)).view(shape)
    return product if order is None else product.permute(order)


def _product(factors: Factors, entries: Tensor) -> Tensor:
    rows = [gather(factor, entries if index is None else index[entries]) for index, factor in factors]
    product = rows[0].to(accumulator(rows[0]))
    for row in rows[1:]:
        product = product * row
    return product


def entry_dots(entries: int, heads: int, factors: Factors) -> Tensor:
    """out[e, h] = the sum over the width of the factors' product at entry e and head h."""
    like = factors[0][1]
    out = arrays.empty(like.dtype, entries, heads, device=like.device)
    for slab in entry_slabs(entries, heads * like.shape[2]):
        out[slab] = _product(factors, torch.arange(slab.start, slab.stop, device=like.device)).sum(2)
    return out


def entry_sums(ptr: Tensor, order: Tensor | None, heads: int, weights: Tensor, factors: Factors) -> Tensor:
    """out[r, h] = the sum of weights[e, h] * the factors' product, over the entries e in order[ptr[r]:ptr[r + 1]]."""
    width = factors[0][1].shape[2]

    def terms(slab: slice) -> Tensor:
        entries = torch.arange(slab.start, slab.stop, device=ptr.device) if order is None else order[slab]
        return _product([*factors, (None, weights[:, :, None])], entries).expand(-1, heads, -1)

    return sum_into_rows(ptr, len(weights), (heads, width), weights.dtype, terms)
