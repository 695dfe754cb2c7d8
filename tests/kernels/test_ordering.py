"""Fill-reducing orders, judged by a symbolic elimination, with guard pages beside every array."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from guard_pages import guard_allocations, guarded
from scipy.spatial import Delaunay

from sparsum._kernels.host import ordering
from sparsum._kernels.host.ordering import dissection, fill_reducing_order, minimum_degree
from sparsum._kernels.host.ordering.compression import compress, expand

METHODS = {"minimum degree": minimum_degree.by_minimum_degree, "dissection": dissection.by_dissection}


def links(rows, first, second):
    a = sp.coo_array((np.ones(len(first)), (first, second)), (rows, rows))
    return a + a.T


def line(rows):
    return sp.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(rows, rows))


def cross_grid(*sizes):
    return functools.reduce(sp.kronsum, map(line, sizes))


def box_grid(*sizes):
    return functools.reduce(sp.kron, map(line, sizes))


def mesh(points, dimensions):
    cells = Delaunay(np.random.default_rng(0).random((points, dimensions))).simplices
    return links(points, cells.repeat(dimensions + 1, 1).ravel(), np.tile(cells, dimensions + 1).ravel())


def shuffled(a):
    order = np.random.default_rng(0).permutation(a.shape[0])
    return sp.csr_array(a)[order][:, order]


def star(rows):
    return links(rows, np.zeros(rows - 1, int), np.arange(1, rows))


def tree(rows):
    """Early nodes have the most children."""
    children = np.arange(1, rows)
    return links(rows, children, (children * np.random.default_rng(0).random(rows - 1) ** 3).astype(int))


def power_law(rows, edges):
    return links(rows, *(rows * np.random.default_rng(rows).random((2, edges)) ** 4).astype(int))


def arrays(a, dtype=torch.int32):
    a = sp.csr_array(a)
    a.eliminate_zeros()
    a.sum_duplicates()
    return torch.tensor(a.indptr, dtype=dtype), torch.tensor(a.indices, dtype=dtype)


def ordered(a, method):
    graph, groups = compress(*arrays(a))
    order, cost = METHODS[method](graph)
    return expand(groups, order), cost.tolist()


def assert_permutation(order, a):
    assert order.dtype == torch.int64
    assert torch.equal(order.sort().values, torch.arange(a.shape[0]))


def column_counts(a, order):
    """A column of L holds A's entries and those of its children in the elimination tree."""
    assert_permutation(order, a)
    ptr, idx = (x.tolist() for x in arrays(sp.triu(sp.csr_array(a)[order.numpy()][:, order.numpy()], 1)))
    columns, counts = [set(idx[ptr[k] : ptr[k + 1]]) for k in range(len(order))], []
    for k, column in enumerate(columns):
        column.discard(k)
        counts.append(len(column) + 1)
        if column:
            columns[min(column)] |= column
        column.clear()
    return np.array(counts, dtype=int)


AWKWARD = {
    "one row": sp.eye_array(1),
    "diagonal": sp.eye_array(500),
    "one edge among empty rows": links(300, [7], [200]),
    "full": sp.csr_array(np.ones((40, 40))),
    "complete bipartite": sp.kron(links(2, [0], [1]), np.ones((30, 30))),
    "small star": star(90),
    "tree": tree(2000),
    "grid": shuffled(cross_grid(9, 8, 7)),
    "three unknowns a node": shuffled(sp.kron(box_grid(17, 19), np.ones((3, 3)))),
    "components": shuffled(sp.block_diag([line(3)] * 50 + [mesh(600, 2), sp.eye_array(30), box_grid(6, 6, 6)])),
    **{f"power law {rows}": power_law(rows, 3 * rows) for rows in (2, 5, 17, 60, 250, 900)},
}


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("method", METHODS)
def test_the_counts_that_choose_between_orders_are_true(method, name, at_end, monkeypatch):
    guard_allocations(monkeypatch, at_end)
    monkeypatch.setattr(dissection, "LEAF", 3 if at_end else dissection.LEAF)
    graph, groups = compress(*guarded(arrays(AWKWARD[name]), at_end))
    order, cost = METHODS[method](graph)
    counts = column_counts(AWKWARD[name], expand(groups, order))
    kept = int(graph.weight.sum())
    if kept < len(counts):  # Dense rows are not counted.
        rows = expand(groups, order)[:kept].numpy()
        counts = column_counts(sp.csr_array(AWKWARD[name])[rows][:, rows], torch.arange(kept))
    exact = np.array([counts.sum(), (counts**2).sum()])
    if method == "minimum degree":
        assert cost.tolist() == pytest.approx(exact, rel=0.01)
    assert (cost.numpy() >= exact - 1e-6).all()


# Entries of L under METIS 5's nested dissection with its defaults, counted by `column_counts`.
AGAINST_METIS = {
    "5 points": (lambda: cross_grid(70, 70), 88_084),
    "7 points": (lambda: cross_grid(18, 18, 18), 442_112),
    "9 points, shuffled": (lambda: shuffled(box_grid(100, 100)), 313_299),
    "27 points, shuffled": (lambda: shuffled(box_grid(14, 14, 14)), 283_925),
    "two unknowns a node": (lambda: sp.kron(box_grid(45, 45), np.ones((2, 2))), 185_495),
    "rod": (lambda: cross_grid(200, 5, 5), 134_936),
    "triangles": (lambda: mesh(5000, 2), 85_374),
    "tetrahedra": (lambda: mesh(4000, 3), 459_173),
    "two bodies": (lambda: shuffled(sp.block_diag([box_grid(12, 12, 12)] * 2)), 295_793),
}


@pytest.mark.parametrize("name", AGAINST_METIS)
def test_fill_is_close_to_that_of_metis(name):
    make, entries = AGAINST_METIS[name]
    a = make()
    assert column_counts(a, fill_reducing_order(*arrays(a))).sum() <= 1.15 * entries


@pytest.mark.parametrize("a", [shuffled(line(3000)), star(50), star(3000), tree(90), sp.block_diag([star(9)] * 99)])
def test_a_forest_gets_no_fill(a):
    assert column_counts(a, fill_reducing_order(*arrays(a))).sum() == a.shape[0] + sp.triu(a, 1).count_nonzero()


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_pattern_with_no_entries(rows):
    assert fill_reducing_order(*arrays(sp.csr_array((rows, rows)))).tolist() == list(range(rows))


def test_the_index_width_and_the_diagonal_change_nothing():
    a = sp.csr_array(sp.kron(mesh(300, 2), np.ones((2, 2))))
    hollow = a - sp.diags_array(a.diagonal() * (np.arange(600) % 3 > 0))
    assert torch.equal(fill_reducing_order(*arrays(a)), fill_reducing_order(*arrays(hollow, torch.int64)))


def test_rows_that_are_alike_become_one_node():
    graph, _ = compress(*arrays(shuffled(sp.kron(box_grid(5, 6), np.ones((3, 3))))))
    assert graph.weight.tolist() == [3] * 30
    assert len(graph.idx) == sp.csr_array(box_grid(5, 6)).count_nonzero() - 30


@pytest.mark.parametrize("method", METHODS)
def test_threads_and_the_length_of_launches_change_nothing(method, monkeypatch):
    a = mesh(3000, 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected, expected_cost = ordered(a, method)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    for module in (dissection, minimum_degree):
        monkeypatch.setattr(module, "LONGEST_LAUNCH", 5000)
    order, cost = ordered(a, method)
    assert torch.equal(order, expected)
    assert cost == expected_cost


@pytest.mark.parametrize("a", [cross_grid(8, 8, 8), cross_grid(60, 60), cross_grid(20_000, 6)])
def test_small_and_thin_problems_are_not_dissected(a, monkeypatch):
    monkeypatch.delattr(ordering, "by_dissection")
    assert_permutation(fill_reducing_order(*arrays(a)), a)


def test_dissection_is_dropped_where_it_does_worse(monkeypatch):
    a = power_law(3000, 20_000)
    monkeypatch.setattr(ordering, "FLOPS_PER_ENTRY", 0)
    (expected, cost), (_, dissected_cost) = (ordered(a, method) for method in METHODS)
    assert ordering.FEW_FLOPS < cost[1] < dissected_cost[1]
    assert torch.equal(fill_reducing_order(*arrays(a)), expected)


# Quadratic time would take minutes on each.
LARGE = {
    "arrow": lambda rows: star(rows) + line(rows),
    "star": star,
    "path": line,
    "hubs": tree,
    "pairs": lambda rows: sp.kron(sp.eye_array(rows // 2), np.ones((2, 2))),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("method", METHODS)
def test_large_degenerate_graphs(method, name):
    a = LARGE[name](300_000)
    order, (entries, _) = ordered(a, method)
    assert_permutation(order, a)
    assert entries < 4 * a.shape[0]


@pytest.mark.parametrize("a", [sp.triu(line(9)), sp.eye_array(9, k=1) + sp.eye_array(9, k=-8)])
def test_an_unsymmetric_pattern_is_refused(a):
    with pytest.raises(ValueError, match="mirror image"):
        fill_reducing_order(*arrays(a))


def test_a_pattern_beyond_32_bits_is_refused():
    with pytest.raises(ValueError, match="1,073,741,824 entries is too large"):
        fill_reducing_order(torch.tensor([0, 1 << 30]), torch.zeros(1, dtype=torch.int64).expand(1 << 30))
