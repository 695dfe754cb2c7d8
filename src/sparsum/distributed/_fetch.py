"""Fetching dense rows from their owners, and its adjoint: summing rows onto their owners."""

from torch import Tensor

from sparsum._autograd.primitive import Options, Primitive
from sparsum.distributed._halo import Request, request
from sparsum.distributed._partition import Partition


def add_to_rows(out: Tensor, rows: Tensor, terms: Tensor) -> None:
    """The rows are distinct, so the sum has one order on any device."""
    out.index_put_((rows,), terms.add_(out.index_select(0, rows)))


def add_arrivals(out: Tensor, asked: Request, terms: Tensor) -> Tensor:
    """Add the terms that came back along a request's route, one rank's at a time."""
    counts = [count for count in asked.route.sent if count] or [0]
    for rows, from_one_rank in zip(asked.rows.split(counts), terms.split(counts), strict=True):
        add_to_rows(out, rows, from_one_rank)
    return out


def _fetched(asked: Request, _: Options, block: Tensor) -> Tensor:
    return asked.route(block.index_select(0, asked.rows))


def _summed_onto_owners(asked: Request, length: Options, rows: Tensor) -> Tensor:
    return add_arrivals(rows.new_zeros(*length, *rows.shape[1:]), asked, asked.route.back(rows))


# fetched(request, (length,), block): the rows that this rank asked for, where each rank's block has its `length`.
fetched: Primitive = Primitive(_fetched, [lambda *args: summed_onto_owners(*args)])
# summed_onto_owners(request, (length,), rows): the block that sums the ranks' terms for the rows that they asked for.
summed_onto_owners: Primitive = Primitive(_summed_onto_owners, [fetched])


def rows_at(partition: Partition, block: Tensor, index: Tensor) -> Tensor:
    """whole[index], for global rows that are in range. Each rank passes its own, and a row travels to it once."""
    wanted, places = index.unique(return_inverse=True)
    return fetched(request(partition, wanted), (partition.length,), block)[places]
