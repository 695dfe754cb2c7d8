"""A Hermitian matrix as a real one of twice the size, in which a + bi is the block [[a, -b], [b, a]].

The real matrix's factor and inverse are the complex one's, block for block. That takes twice the flops and memory of
complex arithmetic, and no kernels of its own.
"""

import torch
from torch import Tensor

from sparsum._kernels.host.cholesky.tree import Graph


def _block_places(graph: Graph) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's row, and where its block's upper and lower pairs lie among all pairs."""
    rows = torch.repeat_interleave(graph.ptr.diff())
    entries = torch.arange(len(rows), device="cpu")
    return rows, entries + graph.ptr[rows], entries + graph.ptr[rows + 1]


def _doubled(numbers: Tensor) -> Tensor:
    return torch.stack([2 * numbers, 2 * numbers + 1], 1)


def paired_pattern(graph: Graph) -> tuple[Tensor, Tensor, Tensor]:
    """The real matrix's pointers, indices and order."""
    _, upper, lower = _block_places(graph)
    idx = graph.idx.new_empty(2 * len(upper), 2)
    idx[upper] = idx[lower] = _doubled(graph.idx)
    ptr = torch.cat([graph.ptr[:1], (2 * graph.ptr.diff()).repeat_interleave(2).cumsum(0)])
    return ptr, idx.flatten(), _doubled(graph.order).flatten()


def paired_values(graph: Graph, values: Tensor) -> Tensor:
    rows, upper, lower = _block_places(graph)
    real, imaginary = values.real, values.imag.masked_fill(rows == graph.idx, 0)
    pairs = real.new_empty(2 * len(rows), 2)
    pairs[upper], pairs[lower] = torch.stack([real, -imaginary], 1), torch.stack([imaginary, real], 1)
    return pairs.flatten()


def complex_values(graph: Graph, pairs: Tensor) -> Tensor:
    rows, upper, lower = _block_places(graph)
    return torch.complex(pairs[2 * upper], pairs[2 * lower].masked_fill(rows == graph.idx, 0))


def paired_rows(b: Tensor) -> Tensor:
    return torch.stack([b.real, b.imag], 1).flatten(0, 1)


def complex_rows(x: Tensor) -> Tensor:
    return torch.complex(x[0::2], x[1::2])
