"""Products with a split dense operand. One plan runs forwards for A @ X, and backwards for A.T @ X."""

from torch import Tensor

from sparsum._autograd.primitive import Options, Primitive
from sparsum._autograd.products import PLAIN, TRANSPOSED, spmm_and_sddmm
from sparsum._pattern import Pattern
from sparsum.distributed._halo import Halo, Request
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed


def halo_of(matrix: Compressed, partition: Partition) -> Halo:
    matrix._vouch()
    rows = matrix._rows
    return matrix._structure.plan(("halo", partition), lambda: Halo(rows, partition))


def closure_of(matrix: Compressed, partition: Partition) -> tuple[Request, Pattern]:
    return matrix._structure.plan(("closure", partition), halo_of(matrix, partition).closure)


def _add_to_rows(out: Tensor, rows: Tensor, terms: Tensor) -> None:
    """The rows are distinct, so the sum has one order on any device."""
    out.index_put_((rows,), terms.add_(out.index_select(0, rows)))


def _halo_spmm(halo: Halo, flip: Options, values: Tensor, dense: Tensor) -> Tensor:
    asked, route = halo.request
    if flip == PLAIN:
        with route.carrying(dense.index_select(0, asked)) as ghosts:
            out = halo.owned_product(values, dense)
        _add_to_rows(out, halo.boundary, halo.ghost.times(PLAIN, values, ghosts))
        return out
    with route.back.carrying(halo.ghost.times(TRANSPOSED, values, dense.index_select(0, halo.boundary))) as terms:
        out = halo.owned.times(TRANSPOSED, values, dense)
    counts = [count for count in route.sent if count] or [0]
    for rows, from_one_rank in zip(asked.split(counts), terms.split(counts), strict=True):
        _add_to_rows(out, rows, from_one_rank)
    return out


def _halo_sddmm(halo: Halo, _: Options, left: Tensor, right: Tensor) -> Tensor:
    asked, route = halo.request
    with route.carrying(right.index_select(0, asked)) as ghosts:
        out = halo.owned_dots(left, right)
    out[halo.ghost.source] = halo.ghost.dots(left.index_select(0, halo.boundary), ghosts)
    return out


# As the local spmm and sddmm, with `dense` and `right` split as the halo's partition says.
halo_spmm, halo_sddmm = spmm_and_sddmm(Primitive, _halo_spmm, _halo_sddmm)
