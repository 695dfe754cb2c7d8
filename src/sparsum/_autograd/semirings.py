"""Products under a semiring, with their derivatives. Of terms that tie for the largest or least, the first wins."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sparsum._autograd.fused import fused
from sparsum._autograd.moves import gather, scatter_sum
from sparsum._autograd.primitive import BoundPrimitive, Options, is_differentiated
from sparsum._autograd.products import Product, by_rows
from sparsum._autograd.recompute import recomputed
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.backend import Bound, Fused
from sparsum._kernels.portable.spgemm import multiplications, row_slabs
from sparsum._kernels.portable.spmm import SLAB
from sparsum._kernels.portable.structure import find_keys
from sparsum._kernels.semirings import LOG, NUMBERED, Semiring
from sparsum._pattern import Pattern


def reduce_terms(ring: Semiring, terms: Tensor, index: Tensor, size: int) -> Tensor:
    """A vector of `size` sums, to whose element index[i] goes terms[i]."""
    if terms.dtype == torch.bool:  # CUDA has no scatter_reduce for bool.
        return reduce_terms(ring, terms.to(torch.uint8), index, size).bool()
    arrays.require_memory(size * terms.itemsize, terms.device)
    index, given, plus = index.long(), terms.detach(), "amax" if ring is LOG else ring.plus
    best = given.new_full((size,), ring.zero).scatter_reduce(0, index, given, plus, include_self=False)
    if ring is LOG:
        is_finite = best.isfinite()
        sums = scatter_sum(torch.where(is_finite[index], terms - best[index], 0).exp(), index, size)
        return torch.where(is_finite, torch.where(is_finite, sums, 1).log() + best, best)
    if not is_differentiated(terms):
        return best
    count = len(terms)
    places = torch.where((given == best[index]) | given.isnan(), torch.arange(count, device=index.device), count)
    winners = places.new_full((size,), count).scatter_reduce(0, index, places, "amin")
    # Our own gather takes no index that vmap varies, and the gradient of torch's uses atomics on a GPU.
    return torch.cat([terms, terms.new_full((1,), ring.zero)])[winners]


def in_slabs(part: Callable[..., Tensor], slabs: Iterable[slice], *operands: Tensor) -> Tensor:
    """`part(slab, *operands)` for one or more slabs, joined. No slab's steps are kept for the backward pass."""

    def kept_alone(slab: slice) -> Tensor:
        if not is_differentiated(*operands):
            return part(slab, *operands)
        return recomputed(lambda *operands: (part(slab, *operands),), *operands)[0]

    return torch.cat([*map(kept_alone, slabs)])


def slabs_of(count: int, work_each: int, *operands: Tensor) -> list[slice]:
    """Each slab has a gradient for the whole of every operand, so it takes at least as much work as those."""
    step = max(1, max(SLAB, *(x.numel() for x in operands)) // max(work_each, 1))
    return [slice(start, min(start + step, count)) for start in range(0, max(count, 1), step)]


def rows_at(matrix: Tensor, index: Tensor) -> Tensor:
    """matrix[index], with a gradient that needs no atomics."""
    return gather(matrix.reshape(-1), _offsets(index, matrix.shape[1])).view(len(index), matrix.shape[1])


def _offsets(rows: Tensor, width: int) -> Tensor:
    return (rows.long()[:, None] * width + torch.arange(width, device=rows.device)).flatten()


def reduce_rows(
    ring: Semiring,
    terms: Callable[..., Tensor],
    rows: Tensor,
    shape: tuple[int, int],
    work_each: int,
    *operands: Tensor,
) -> Tensor:
    """The matrix in whose row rows[e] the e-th row of terms is summed. `terms(slab, *operands)` gives some of those."""
    slabs, width = slabs_of(len(rows), work_each, *operands), shape[1]

    def part(slab: slice, *operands: Tensor) -> Tensor:
        present, local = rows[slab].unique(return_inverse=True)
        return reduce_terms(ring, terms(slab, *operands).flatten(), _offsets(local, width), len(present) * width)

    owners = _offsets(torch.cat([rows[slab].unique() for slab in slabs]), width)
    return reduce_terms(ring, in_slabs(part, slabs, *operands), owners, shape[0] * width).view(shape)


def _with_empty_rows(pattern: Pattern, dim: int, ring: Semiring) -> Callable[[Tensor], Tensor]:
    empty = pattern.cached(("empty lines", dim), lambda: (pattern.compressed(dim).ptr.diff() == 0).nonzero()[:, 0])
    return functools.partial(Tensor.index_fill_, dim=0, index=empty, value=ring.zero) if len(empty) else lambda out: out


def _semiring_spmm(pattern: Pattern, options: Options, values: Tensor, dense: Tensor) -> Bound:
    dim, ring = options[0], NUMBERED[options[1]]
    run, finish = (
        pattern.analysed(dim, backend_for(dense)).spmm(values, dense, ring),
        _with_empty_rows(pattern, dim, ring),
    )
    return lambda values, dense: finish(run(values, dense))


_SPMM = BoundPrimitive(_semiring_spmm, [])


def semiring_spmm(ring: Semiring, pattern: Pattern, dim: int, values: Tensor, dense: Tensor) -> Tensor:
    """A @ dense, or for `dim` 1 A.T @ dense, with a vector or a matrix."""
    quick = functools.partial(_SPMM, pattern, (dim, NUMBERED.index(ring)))
    if dense.dim() == 1 and is_differentiated(values, dense):
        return semiring_spmm(ring, pattern, dim, values, dense[:, None]).squeeze(1).clone()

    def plain(values: Tensor, dense: Tensor) -> Tensor:
        (ptr, idx, order), matrix = pattern.compressed(dim), dense[:, None] if dense.dim() == 1 else dense
        rows, shape = backend_for(ptr, len(idx)).expand_rows(ptr, len(idx)), (len(ptr) - 1, matrix.shape[1])

        def terms(slab: slice, values: Tensor, matrix: Tensor) -> Tensor:
            return ring.multiply(values[slab, None], rows_at(matrix, idx[slab]))

        out = reduce_rows(ring, terms, rows, shape, shape[1], gather(values, order, distinct=True), matrix)
        return out if dense.dim() == 2 else out.squeeze(1)

    def kernels() -> Fused | None:
        found = pattern.analysed(dim, backend_for(dense)).fused_spmm(ring, lambda: pattern.compressed(1 - dim))
        if found is None or not dense.shape[1]:
            return None

        def forward(*operands: Tensor) -> tuple[Tensor, ...]:
            out, *kept = found.forward(*operands)
            return _with_empty_rows(pattern, dim, ring)(out), *kept

        return found._replace(forward=forward)

    return fused(kernels, quick, plain, values, dense)


def semiring_spgemm(ring: Semiring, product: Product, a_values: Tensor, b_values: Tensor) -> Tensor:
    """The values of A @ B. It fills in `product.result`."""
    a, b = product.a, product.b

    def quick(a_values: Tensor, b_values: Tensor) -> Tensor:
        operands = (*by_rows(a, a_values), *by_rows(b, b_values), b.shape[1])
        ptr, idx, values = backend_for(a_values).spgemm(*operands, ring, product.topk)
        product.result = Pattern("csr", (a.shape[0], b.shape[1]), ptr, idx)
        return values

    def plain(a_values: Tensor, b_values: Tensor) -> Tensor:
        if product.result is None:
            quick(
                *(
                    x.detach() if product.topk is not None else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
                    for x in (a_values, b_values)
                )
            )
        assert product.result is not None
        (a_ptr, a_idx, a_order), (b_ptr, b_idx, b_order) = a.compressed(0), b.compressed(0)
        ptr, keys = product.result.arrays[0], product.result.keys().long()

        def part(rows: slice, a_values: Tensor, b_values: Tensor) -> Tensor:
            positions, in_a, in_b = multiplications(a_ptr, a_idx, b_ptr, b_idx, b.shape[1], rows)
            own = keys[int(ptr[rows.start]) : int(ptr[rows.stop])]
            kept = ((places := find_keys(own, positions)) >= 0).nonzero()[:, 0]
            terms = ring.multiply(gather(a_values, in_a[kept]), gather(b_values, in_b[kept]))
            return reduce_terms(ring, terms, places[kept], len(own))

        operands = gather(a_values, a_order, distinct=True), gather(b_values, b_order, distinct=True)
        return in_slabs(part, row_slabs(a_ptr, a_idx, b_ptr) or [slice(0, 0)], *operands)

    return fused(lambda: None, quick, plain, a_values, b_values)
