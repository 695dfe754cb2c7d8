"""The steps from one level to the next, on the host and in double precision.

aggregates -> tentative prolongator T -> P = (I - omega A) T -> the coarse matrix P.T A P. A has a unit diagonal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._pattern import Pattern
from sparsum._tensor import wrap
from sparsum.linalg._multigrid.matrices import Matrix
from sparsum.linalg._multigrid.unknowns import Unknowns

# A link is strong above this share of its row's strongest. Stretched bilinear elements have false links at a quarter.
STRENGTH = 0.3
# The norms of blocks differ less than single entries do.
BLOCK_STRENGTH = 0.1
# Links that are weaker than this for either end would merge regions that are barely joined.
LESSER_STRENGTH = 0.05
# A node that is still free after this many rounds of joining hangs on by links that the smoother can deal with.
JOINING_ROUNDS = 4
# A mode adds nothing to an aggregate if less than this share of it is independent of those before.
INDEPENDENT = 1e-10
# The damping times the spectral radius. Theory gives 4/3 for the exact radius, and ours is an overestimate.
DAMPING = 1.5
# A row this many times the mean length is a hub. Smoothing it would link all its neighbours' aggregates.
HUB = 8


class Aggregates(NamedTuple):
    # Each unknown's aggregate. Those that have none are in a last one, which gets no coarse unknowns.
    labels: Tensor
    total: int
    # How strong each entry of the matrix is, where a node is one unknown.
    grades: Tensor | None
    # Where the aggregates are held. On several ranks, `total` counts the ghosts too.
    held: Unknowns


class Tentative(NamedTuple):
    prolongator: Matrix
    # The coarse level's modes, and its unknowns' nodes.
    modes: Tensor
    nodes: Tensor | None
    columns: Unknowns


def sums_by(labels: Tensor, count: int, values: Tensor) -> Tensor:
    return values.new_zeros(count).index_add_(0, labels, values)


def _by_rows(columns: Tensor, values: Tensor, is_stored: Tensor | None, width: int) -> Matrix:
    """From the same number of candidates in each row."""
    rows, each = values.shape
    dtype = arrays.index_dtype_for(rows * each + 1, width)
    if is_stored is None:
        ptr = torch.arange(0, rows * each + 1, each, dtype=dtype, device=arrays.CPU)
    else:
        ptr = torch.nn.functional.pad(is_stored.sum(1).cumsum(0), (1, 0)).to(dtype)
        kept = is_stored.flatten().nonzero()[:, 0]
        columns, values = columns.flatten().index_select(0, kept), values.flatten().index_select(0, kept)
    return Matrix(Pattern("csr", (rows, width), ptr, columns.to(dtype).flatten()), values.flatten())


def _between_nodes(A: Matrix, nodes: Tensor) -> Matrix:
    """Minus the Frobenius norm of each block."""
    members = _by_rows(nodes, A.values.new_ones(len(nodes), 1), None, int(nodes[-1]) + 1)
    members = members.on_known_pattern("nodes", A.pattern)
    squares = members.transposed().times(Matrix(A.pattern, A.values.square())).times(members)
    return Matrix(squares.pattern, squares.values.sqrt_().neg_())


def aggregate(A: Matrix, modes: Tensor, nodes: Tensor | None, unknowns: Unknowns) -> Aggregates:
    """Groups strongly linked nodes. `nodes` ascends, and is None where each unknown is one."""
    from sparsum._kernels.host import coarsening as kernels

    is_scalar = nodes is None and modes.shape[1] == 1
    if is_scalar:
        graph, weights = A, modes[:, 0].contiguous()
    elif nodes is None:
        graph, weights = Matrix(A.pattern, A.values.abs().neg_()), modes.norm(dim=1)
    else:
        nodes, unknowns = unknowns.of_nodes(nodes)
        graph = _between_nodes(A, nodes)
        weights = unknowns.completed(sums_by(nodes, graph.shape[0], modes.square().sum(1)).sqrt_())
    strength = STRENGTH if is_scalar else BLOCK_STRENGTH
    grades = kernels.grade_links(graph.csr, weights, strength, LESSER_STRENGTH, unknowns.completed)
    labels, placed = unknowns.seeded(graph, grades)
    spare = arrays.empty(labels.dtype, len(labels), device=arrays.CPU)
    for _ in range(JOINING_ROUNDS):
        if not unknowns.total(kernels.join(graph.csr, weights, grades, labels, spare)):
            break
        labels, spare = unknowns.completed(spare), labels
    total, held = placed(labels)
    labels.masked_fill_(labels == kernels.NO_AGGREGATE, total)
    return Aggregates(labels if nodes is None else labels[nodes], total, grades if is_scalar else None, held)


def tentative_prolongator(aggregates: Aggregates, modes: Tensor, unknowns: Unknowns) -> Tentative:
    """modes = T @ coarse modes, with orthonormal columns in T: Gram-Schmidt in all aggregates at once."""
    (labels, total, _, held), count = aggregates, modes.shape[1]

    def in_aggregates(terms: Tensor) -> Tensor:
        sums = sums_by(labels, total + 1, unknowns.without_ghosts(terms))
        held.add_up(sums[:total])
        return sums

    basis, factors = arrays.copy(modes.T), modes.new_zeros(total + 1, count, count)
    for j, column in enumerate(basis):
        for i in 2 * list(range(j)):  # The second sweep removes what rounding left in the first.
            overlaps = in_aggregates(basis[i] * column)
            column.addcmul_(basis[i], overlaps.index_select(0, labels), value=-1)
            factors[:, i, j] += overlaps
        norms = in_aggregates(column.square()).sqrt_()
        norms[total] = 0
        factors[:, j, j] = norms = torch.where(norms > INDEPENDENT * factors[:, :, j].norm(dim=1), norms, 0)
        column.mul_(torch.where(norms > 0, norms.reciprocal(), 0).index_select(0, labels))
    is_used = factors.diagonal(dim1=1, dim2=2) > 0
    numbers = (is_used.flatten().cumsum(0) - 1).view(-1, count).to(arrays.index_dtype_for(is_used.numel()))
    is_full = bool(is_used[:total].all()) and int(labels.max()) < total
    coarse_modes, is_stored = factors[is_used], None if is_full else is_used.index_select(0, labels)
    columns = numbers.squeeze(1).index_select(0, labels)
    prolongator = _by_rows(columns, basis.T, is_stored, len(coarse_modes))
    nodes = held.in_whole(is_used.nonzero()[:, 0].contiguous()) if count > 1 else None
    return Tentative(prolongator, coarse_modes, nodes, held.expanded(is_used[:total]))


def prolongator_smoother(A: Matrix, radius: float, modes: Tensor, grades: Tensor | None, unknowns: Unknowns) -> Matrix:
    """I - omega A. It leaves out weak links, along which the coarse matrices would fill in for no gain."""
    from sparsum._kernels.host.coarsening import jacobi_step

    longest = HUB * unknowns.total(A.pattern.nnz) // unknowns.extent
    values, zeros = jacobi_step(A.csr, modes[:, 0].contiguous(), grades, DAMPING / radius, longest)
    if not zeros or (grades is None and int(A.pattern.arrays[0].diff().max()) <= longest):
        return Matrix(A.pattern, values)
    return Matrix.of(wrap(A.pattern, values).eliminate_zeros())


def galerkin_product(
    A: Matrix, P: Matrix, most_entries: float, rows: Unknowns, columns: Unknowns
) -> tuple[Matrix, Matrix, Unknowns] | None:
    """P.T A P, with P on the same unknowns, and those. None if A P has more than `most_entries`."""
    P, columns = rows.with_ghost_rows(P, columns)
    product = A.times(P)
    if rows.total(product.pattern.nnz) > most_entries:
        return None
    return columns.assembled(P.transposed().times(product), P, rows)
