"""Stock PyTorch Geometric layers on `A.to_pyg()`, against the same layers on `edge_index`."""

import copy
import io
import pickle

import pytest
import torch
from oracle import HUGE, dense, huge, sparse
from torch.testing import assert_close

import sparsum as ss
from sparsum._ops.product import matmul
from sparsum._tensor.dispatch import spellings

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

NODES = 12
ON_OUR_KERNELS = {
    "gcn, not normalised": lambda: pyg.nn.GCNConv(4, 3, normalize=False),
    "gin": lambda: pyg.nn.GINConv(torch.nn.Linear(4, 3), train_eps=True),
    "sage": lambda: pyg.nn.SAGEConv(4, 3),
    "sage, sum": lambda: pyg.nn.SAGEConv(4, 3, aggr="sum"),
}
LAYERS = ON_OUR_KERNELS | {
    "sage, max": lambda: pyg.nn.SAGEConv(4, 3, aggr="max"),
    "sage, min": lambda: pyg.nn.SAGEConv(4, 3, aggr="min"),
    "sage, std": lambda: pyg.nn.SAGEConv(4, 3, aggr="std"),
    "gcn": lambda: pyg.nn.GCNConv(4, 3),
    "gcn, no loops": lambda: pyg.nn.GCNConv(4, 3, add_self_loops=False),
    "gat": lambda: pyg.nn.GATConv(4, 3, heads=2),
    "gat, no loops": lambda: pyg.nn.GATConv(4, 3, heads=2, add_self_loops=False),
}


def graph(format="csr", sources=NODES):
    """Directed, with no loops, and with a node that nothing points to."""
    mask = (torch.rand(NODES, sources) < 0.3).fill_diagonal_(False)
    mask[5] = False
    return ss.asarray(mask, format=format, dtype=torch.float64)


def edges(A):
    return A.indices().flip(0)


def with_gradients(result, *leaves):
    weights = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return result, *torch.autograd.grad(result, leaves, weights)


@pytest.mark.host
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_equal_those_of_edge_index(name, format):
    layer, A, x = LAYERS[name]().double(), graph(format), dense(NODES, 4).requires_grad_()
    found, expected = (with_gradients(layer(x, given), x, *layer.parameters()) for given in (A.to_pyg(), edges(A)))
    assert_close(found, expected)


@pytest.mark.parametrize(("kind", "options"), [("SAGEConv", {}), ("GATConv", {"add_self_loops": False})])
def test_bipartite_graphs(kind, options):
    layer = getattr(pyg.nn, kind)((4, 2), 3, **options).double()
    A, x = graph(sources=7), (dense(7, 4), dense(NODES, 2))
    assert_close(layer(x, A.to_pyg()), layer(x, edges(A)))


@pytest.mark.host
@pytest.mark.parametrize("normalize", [False, True])
def test_values_are_edge_weights_with_gradients(normalize, format):
    layer, x = pyg.nn.GCNConv(4, 3, normalize=normalize).double(), dense(NODES, 4)
    A = torch.rand_like(graph(format)).requires_grad_()
    weights = A.values().detach().requires_grad_()
    result, gradient = with_gradients(layer(x, A.to_pyg()), A)
    assert gradient.format == format
    assert_close((result, gradient.values()), with_gradients(layer(x, edges(A), weights), weights))


def test_gcn_adds_to_existing_loops_as_it_does_for_torch_csr():
    layer, x, A = pyg.nn.GCNConv(4, 3).double(), dense(NODES, 4), graph() + ss.eye(NODES)
    assert_close(layer(x, A.to_pyg()), layer(x, A.to_native()))
    assert not torch.allclose(layer(x, A.to_pyg()), layer(x, edges(A)))


@pytest.mark.parametrize("name", [*ON_OUR_KERNELS, "gcn", "gat"])
def test_which_layers_run_on_our_kernels(name, monkeypatch):
    calls, spmm = [], matmul.spmm
    monkeypatch.setattr(matmul, "spmm", lambda *args: calls.append(args) or spmm(*args))
    LAYERS[name]().double()(dense(NODES, 4), graph().to_pyg())
    assert len(calls) == (name in ON_OUR_KERNELS)


def test_edge_weights_of_a_huge_graph_get_a_sparse_gradient():
    A = huge(format="csr")
    pyg.nn.SAGEConv(1, 1).double()(dense(HUGE, 1), A.to_pyg()).sum().backward()
    assert torch.equal(A.grad.indices(), A.indices())


def test_one_alias_follows_a_parameter_through_training():
    A, x = torch.nn.Parameter(graph()), dense(NODES, 4)
    alias, optimizer = A.to_pyg(), torch.optim.SGD([A], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        pyg.utils.spmm(alias, x).square().sum().backward()
        assert_close(A.grad, torch.autograd.grad((A @ x).square().sum(), A)[0])
        optimizer.step()
    assert (A.layout, alias.layout) == (torch.strided, torch.sparse_csr)


@pytest.mark.parametrize("format", ["coo", "csc"])
def test_a_copy_refuses_writes(format):
    with pytest.raises(RuntimeError, match="would not reach the original"):
        graph(format).to_pyg().mul_(2)


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda A: A.to(torch.float32), lambda A: A.T]
    + [lambda A, name=name: getattr(A, name)() for name in ("float", "cpu", "clone", "detach", "t", "contiguous")],
)
def test_the_layout_survives_moves_and_copies(change, format):
    A = sparse(5, 4, format=format)
    changed = change(A.to_pyg())
    assert (changed.layout, changed.format) == (torch.sparse_csr, "csr")
    assert_close(changed.to_dense(), change(A).to_dense())


@pytest.mark.parametrize(
    "use",
    [
        lambda A: A @ A,
        lambda A: A + A,
        lambda A: A.relu(),
        lambda A: A[1:3],
        lambda A: torch.cat([A, A]),
        lambda A: ss.einsum("ij,jk,ki->", A, A, A),
        lambda A: A.to_dense().sparse_mask(A),
        lambda A: A.to_dense().to(A),
    ],
)
def test_the_alias_is_a_sparse_tensor_to_everything_else(use):
    A = graph()
    assert_close(use(A.to_pyg()), use(A))


def reloaded(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.host
@pytest.mark.parametrize(
    "copied", [reloaded, copy.copy, copy.deepcopy, lambda A: pickle.loads(pickle.dumps(A)), lambda A: A.data]
)
def test_copied_graphs_batch_along_the_diagonal(copied, format):
    graphs = [graph(format), graph("csc").T]
    batch = pyg.data.Batch.from_data_list([pyg.data.Data(adj_t=copied(A.to_pyg()), num_nodes=NODES) for A in graphs])
    assert_close(batch.adj_t.to_dense(), torch.block_diag(*graphs).to_dense())


@pytest.mark.host
@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_takes_sparse_features(workers):
    """A dense batch of these features would not fit in any memory."""
    data = [
        pyg.data.Data(x=huge(NODES, 10**12, entries=5).detach(), y=sparse(NODES, 3, format=format), adj_t=A.to_pyg())
        for format in ("csr", "csc", "coo")
        for A in [graph(format)]
    ]
    (batch,) = pyg.loader.DataLoader(data, batch_size=3, num_workers=workers)
    for key in "xy":
        assert_close(batch[key], torch.cat([item[key] for item in data]))
    assert_close(batch.adj_t.to_dense(), torch.block_diag(*(item.adj_t.to_dense() for item in data)))


def test_graphs_go_through_data_and_batches():
    layer, graphs, x = pyg.nn.SAGEConv(4, 3).double(), [graph(), graph()], dense(NODES, 4)
    data = [pyg.data.Data(x=x, adj_t=A.to_pyg()).clone().to("cpu") for A in graphs]
    assert data[0].num_edges == graphs[0].nnz
    batch = pyg.data.Batch.from_data_list(data)
    assert_close(layer(batch.x, batch.adj_t), torch.cat([layer(x, edges(A)) for A in graphs]))


def test_functions_that_pyg_wraps_are_registered_by_their_originals():
    """PyG is usually imported first, and torch reports the original when a wrapper calls it."""
    for name in ("select", "index_select"):
        assert getattr(torch, name).__module__.startswith("torch_geometric")
        assert spellings(name)[0] is getattr(torch._C._VariableFunctions, name)
    A, rows = graph(), torch.tensor([3, 1])
    assert_close(torch.index_select(A, 0, rows), A[rows])


def test_bad_input():
    with pytest.raises(ValueError, match="needs a matrix"):
        sparse(3, 3, 3).to_pyg()
    with pytest.raises(ValueError, match="to_pyg needs a fill_value of 0"):
        (graph() + 1).to_pyg()
    with pytest.raises(ValueError, match="to_pyg needs a fill_value of 0"):
        pyg.data.Batch.from_data_list([pyg.data.Data(adj_t=graph().to_pyg().add_(1), num_nodes=NODES)])
