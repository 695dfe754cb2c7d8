"""Orders of elimination that keep a Cholesky factor sparse."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.operands import flat
from sparsum._kernels.host.ordering.coarsening import GROWTH
from sparsum._kernels.host.ordering.compression import compress, expand
from sparsum._kernels.host.ordering.dissection import by_dissection
from sparsum._kernels.host.ordering.minimum_degree import FLOPS, by_minimum_degree

# Dissection is tried if minimum degree's factor takes more flops than this for each entry of the matrix and each row of
# a node. On grids and meshes, that is where minimum degree starts to leave 15% more fill than METIS.
FLOPS_PER_ENTRY = 240
# A factorisation with fewer flops than this takes about a millisecond, and would never repay compiling the dissection.
FEW_FLOPS = 10**7
# The kernels count in int32.
INDEX_LIMIT = 1 << 31


def fill_reducing_order(ptr: Tensor, idx: Tensor) -> Tensor:
    """The rows of a symmetric pattern in the order to eliminate them. Both triangles must be stored."""
    rows, entries = len(ptr) - 1, len(idx)
    if 2 * (rows + entries) >= INDEX_LIMIT:
        raise ValueError(
            f"a matrix with {rows:,} rows and {entries:,} entries is too large to order for a factorisation: together "
            f"they must be under {INDEX_LIMIT // 2:,}. Use an iterative solver"
        )
    if not entries:
        return torch.arange(rows, device="cpu")
    graph, groups = compress(flat(ptr.int()), flat(idx.int()))
    order, cost = by_minimum_degree(graph)
    is_costly = cost[FLOPS] > max(FEW_FLOPS, FLOPS_PER_ENTRY * entries * rows / graph.nodes)
    if is_costly and GROWTH * (graph.nodes + len(graph.idx)) < INDEX_LIMIT:
        dissected, dissected_cost = by_dissection(graph)
        if dissected_cost[FLOPS] < cost[FLOPS]:
            order = dissected
    return expand(groups, order)
