"""Orders of elimination that keep a Cholesky factor sparse."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.ordering.graph import Graph
from sparsum._kernels.host.ordering.minimum_degree import minimum_degree


def fill_reducing_order(ptr: Tensor, idx: Tensor) -> Tensor:
    """The rows of a symmetric pattern in the order to eliminate them. Both triangles must be stored."""
    rows = len(ptr) - 1
    graph = Graph(rows, ptr.int().contiguous(), idx.int().contiguous(), empty(torch.int32, rows).fill_(1))
    return minimum_degree(graph)[0].long() if len(idx) else torch.arange(rows, device="cpu")
