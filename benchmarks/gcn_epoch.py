"""A training epoch of a two-layer GCN, against torch.sparse and PyTorch Geometric.

Every side trains the same float32 model on the same normalised graph: forward, backward and a step of fused Adam.
Each peer is tried in several spellings, and its fastest counts. Sparse features are sparse for every side.
"Own backward" is torch.sparse inside a hand-written autograd function, which gives no gradient to the matrix.
A folder's square matrices are the graphs, with generated features and labels.
"""

import functools

import torch
import torch.nn.functional as F
from suite import matrices, measure, report
from torch_geometric import EdgeIndex
from torch_geometric.nn import GCNConv

import sparsum as ss
from sparsum._cli.timing import best_seconds

HIDDEN, DROPOUT = (16, 128), (0.5, 0)
FEATURES, CLASSES = 128, 16
# Cora's nodes and words, and its share of ones. At that size an epoch is mostly the cost of calls.
SPARSE_FEATURES, FEATURE_DENSITY = (2708, 1433), 0.013
INDEX_DTYPES = {"CSR, int32": torch.int32, "CSR, int64": torch.int64}
TORCH_SPELLINGS = {
    "COO": ("COO", torch.mm),
    "CSR, int32": ("CSR, int32", torch.mm),
    "CSR, int64": ("CSR, int64", torch.mm),
    "CSR, int32, reduce": ("CSR, int32", lambda S, dense: torch.sparse.mm(S, dense, "sum")),
}


def normalised(A):
    A = (A.tocsr() + ss.eye(len(A))).bool().float()
    scale = A.sum(1).rsqrt()
    return scale[:, None] * A * scale


def problems(folder):
    """Each graph's name, its matrix, and its nodes' features."""
    if folder is None:
        nodes = SPARSE_FEATURES[0]
        X = ss.random(SPARSE_FEATURES, density=FEATURE_DENSITY)
        yield "small graph, sparse features", matrices.uniform(4 * nodes, row_length=4), X
    generated = {"skewed graph": lambda: matrices.skewed_graph(matrices.ENTRIES // 5)}
    for name, make in (matrices.sources(folder) if folder else generated).items():
        if (S := make()).shape[0] == S.shape[1]:
            yield report.plain(name), S, torch.randn(S.shape[0], FEATURES)


def native(A, layout):
    """A function from values to torch's own sparse matrix on the pattern of A, which is CSR."""
    if layout == "COO":
        return functools.partial(torch.sparse_coo_tensor, A.indices(), size=A.shape, is_coalesced=True)
    arrays = (array.to(INDEX_DTYPES[layout]) for array in (A.crow_indices(), A.col_indices()))
    return functools.partial(torch.sparse_csr_tensor, *arrays, size=A.shape)


class StoredTranspose(torch.autograd.Function):
    """What an expert writes, since torch's own backward transposes the matrix on every call."""

    @staticmethod
    def forward(ctx, product, matrix, transpose, dense):
        ctx.backward_product = functools.partial(product, transpose)
        return product(matrix, dense)

    @staticmethod
    def backward(ctx, gradient):
        return None, None, None, ctx.backward_product(gradient)


def our_product(A):
    """A function of a dense matrix, and of the rate at which to drop A's entries first."""
    return lambda dense, rate=0: (F.dropout(A, rate) if rate else A) @ dense


def torch_product(A, layout, product, store_transpose=False):
    if product is not torch.mm and not store_transpose and A.numel() > torch.iinfo(torch.int32).max:
        layout = "CSR, int64"  # With int32 indices and `reduce`, torch's gradient is wrong on so large a shape.
    order = A.with_values(torch.arange(A.nnz)).T.tocsr()
    build, build_transpose, values, order = native(A, layout), native(order, layout), A.values(), order.values()
    matrix, transpose = build(values), build_transpose(values[order])

    def multiply(dense, rate=0):
        kept = F.dropout(values, rate) if rate else None
        S = build(kept) if rate else matrix
        if not store_transpose:
            return product(S, dense)
        T = build_transpose(kept.index_select(0, order)) if rate else transpose
        return StoredTranspose.apply(product, S, T, dense)

    return multiply


def pyg_product(A, graph, weights=None):
    """GCNConv's own propagation, without its dense weight, so that it too can have sparse features."""
    layer = GCNConv(1, 1, normalize=False)
    return lambda dense: layer.propagate(graph, x=dense, edge_weight=weights)


def spellings(A, X):
    """For each side and spelling, the products with the graph and with the features."""

    def features(make):
        return make(X) if isinstance(X, ss.SparseTensor) else lambda dense, rate: F.dropout(X, rate) @ dense

    edges = A.indices().flip(0)
    graphs = {
        "edge_index": (edges, A.values()),
        "EdgeIndex": (EdgeIndex(edges, sparse_size=A.shape, sort_order="col").fill_cache_(), A.values()),
        "CSR": (native(A, "CSR, int32")(A.values()),),
    }
    found = {("sparsum", "A @ X"): (our_product(A), features(our_product))}
    for name, (layout, product) in TORCH_SPELLINGS.items():
        stock = functools.partial(torch_product, layout=layout, product=product)
        tuned = functools.partial(stock, store_transpose=True)
        found["torch.sparse", name] = stock(A), features(stock)
        found["torch.sparse, own backward", name] = tuned(A), features(tuned)
        for graph, arguments in graphs.items():
            spelling = f"{graph}; features as {name}" if isinstance(X, ss.SparseTensor) else graph
            found["PyG", spelling] = pyg_product(A, *arguments), features(stock)
    return found


def trainer(propagate, embed, weights, labels, nodes, rate):
    first, second = (weight.clone().requires_grad_() for weight in weights)
    optimizer, targets = torch.optim.Adam([first, second], lr=0.01, fused=True), labels[nodes]

    def epoch():
        optimizer.zero_grad()
        hidden = propagate(embed(first, rate)).relu()
        F.cross_entropy(propagate(F.dropout(hidden, rate) @ second).index_select(0, nodes), targets).backward()
        optimizer.step()
        return first.grad, second.grad

    return epoch


def row(title, A, X, hidden, rate):
    labels, nodes = torch.randint(CLASSES, (len(A),)), torch.arange(0, len(A), 10)
    weights = [0.1 * torch.randn(shape) for shape in [(X.shape[1], hidden), (hidden, CLASSES)]]
    products, expected = spellings(A, X), None
    for name, pair in products.items():
        gradients = trainer(*pair, weights, labels, nodes, 0)()
        expected = expected or gradients
        for found, reference in zip(gradients, expected, strict=True):
            measure.check(f"{title}, the gradients of {name}", found, reference)
    seconds = best_seconds(*(trainer(*pair, weights, labels, nodes, rate) for pair in products.values()))

    def best(*sides):
        return min(time for time, (side, _) in zip(seconds, products, strict=True) if side in sides)

    ours = best("sparsum")
    ratios = best("torch.sparse", "PyG") / ours, best("torch.sparse, own backward") / ours
    return [title, hidden, str(rate), 1e3 * ours, *ratios]


def epochs(folder):
    rows = []
    for title, S, X in problems(folder):
        A = normalised(ss.asarray(matrices.tidy(S)))
        rows += [row(title, A, X, hidden, rate) for hidden in HIDDEN for rate in DROPOUT]
    return report.table(["Graph", "Hidden", "Dropout", "Epoch, ms", "Ratio", "Ratio to a hand-written backward"], rows)


if __name__ == "__main__":
    print(epochs(report.start(report.parser(__doc__, takes_folder=True)).folder))
