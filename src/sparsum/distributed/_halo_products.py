"""Products with a split dense operand. One plan runs forwards for A @ X, and backwards for A.T @ X."""

from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import Options, Primitive
from sparsum._autograd.products import PLAIN, TRANSPOSED, spmm_and_sddmm
from sparsum._pattern import Pattern
from sparsum.distributed._fetch import add_arrivals, add_to_rows
from sparsum.distributed._halo import Halo, Request
from sparsum.distributed._partition import Partition
from sparsum.distributed._types import Compressed, DNDarray


def halo_of(matrix: Compressed, partition: Partition) -> Halo:
    matrix._vouch()
    rows = matrix._rows
    return matrix._structure.plan(("halo", partition), lambda: Halo(rows, partition))


def closure_of(matrix: Compressed, partition: Partition) -> tuple[Request, Pattern]:
    return matrix._structure.plan(("closure", partition), halo_of(matrix, partition).closure)


def at_entries(matrix: Compressed, across: DNDarray) -> Tensor:
    """A vector along the axis that is not split, read at the block's entries. Only what is needed travels."""
    (asked, route), renumbered = closure_of(matrix, across._partition)
    return gather(route(gather(across._block.flatten(), asked)), renumbered.arrays[1])


def _halo_spmm(halo: Halo, flip: Options, values: Tensor, dense: Tensor) -> Tensor:
    asked, route = halo.request
    if flip == PLAIN:
        with route.carrying(dense.index_select(0, asked)) as ghosts:
            out = halo.owned_product(values, dense)
        add_to_rows(out, halo.boundary, halo.ghost.times(PLAIN, values, ghosts))
        return out
    with route.back.carrying(halo.ghost.times(TRANSPOSED, values, dense.index_select(0, halo.boundary))) as terms:
        out = halo.owned.times(TRANSPOSED, values, dense)
    return add_arrivals(out, halo.request, terms)


def _halo_sddmm(halo: Halo, _: Options, left: Tensor, right: Tensor) -> Tensor:
    asked, route = halo.request
    with route.carrying(right.index_select(0, asked)) as ghosts:
        out = halo.owned_dots(left, right)
    out[halo.ghost.source] = halo.ghost.dots(left.index_select(0, halo.boundary), ghosts)
    return out


# As the local spmm and sddmm, with `dense` and `right` split as the halo's partition says.
halo_spmm, halo_sddmm = spmm_and_sddmm(Primitive, _halo_spmm, _halo_sddmm)
