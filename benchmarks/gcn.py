"""A training epoch of a two-layer GCN, against torch.sparse and PyTorch Geometric. Above 1, sparsum is faster.

Every side trains the same float32 model on the same normalised graph: forward, backward and a step of fused Adam.
Each peer is tried in several spellings, and its fastest counts. Sparse features are sparse for every side.
"Own backward" is torch.sparse inside a hand-written autograd function, which gives no gradient to the matrix.
"""

import argparse
import functools
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from operations import best_seconds
from torch_geometric import EdgeIndex
from torch_geometric.nn import GCNConv

import sparsum as ss

GENERATED_FEATURES, GENERATED_CLASSES = 128, 16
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


def cora(folder):
    with np.load(folder / "graphs" / "cora.npz") as file:
        data = {name: torch.from_numpy(array) for name, array in file.items()}
    X = ss.csr_tensor(data["feat_indptr"], data["feat_indices"], data["feat_data"].float(), data["feat_shape"].tolist())
    A = ss.coo_tensor(data["edge_index"], torch.ones(data["edge_index"].shape[1]), (len(X), len(X)))
    return normalised(A), X / X.sum(1, keepdim=True), data["labels"].long(), data["idx_train"].long()


def enron(folder):
    A = normalised(ss.io.load(folder / "matrices" / "email-Enron.mtx.gz", dtype=torch.float32))
    labels = torch.randint(GENERATED_CLASSES, (len(A),))
    return A, torch.randn(len(A), GENERATED_FEATURES), labels, torch.arange(0, len(A), 10)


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


def race(title, A, X, labels, nodes, hidden, rate):
    weights = [0.1 * torch.randn(shape) for shape in [(X.shape[1], hidden), (hidden, int(labels.max()) + 1)]]
    products, expected = spellings(A, X), None
    for name, pair in products.items():
        gradients = trainer(*pair, weights, labels, nodes, 0)()
        expected = expected or gradients
        if any(torch.dist(ours, theirs) > 1e-3 * ours.norm() for ours, theirs in zip(expected, gradients, strict=True)):
            raise SystemExit(f"{title}: the gradients of {name} differ from sparsum's")
    seconds = best_seconds(*(trainer(*pair, weights, labels, nodes, rate) for pair in products.values()))
    best = {}
    for time, (side, spelling) in sorted(zip(seconds, products, strict=True)):
        best.setdefault(side, (time, spelling))
    print(f"{title}, {hidden} hidden units, dropout {rate}")
    for side, (time, spelling) in best.items():
        print(f"  {side:28}{time * 1e3:8.2f} ms, ratio {time / best['sparsum'][0]:5.2f}   {spelling}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds graphs/cora.npz and matrices/email-Enron.mtx.gz")
    parser.add_argument("--hidden", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--dropout", type=float, nargs="+", default=[0.5, 0], help="on both layers' inputs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for title, load in [("Cora", cora), ("email-Enron", enron)]:
        problem = load(options.folder)
        for hidden in options.hidden:
            for rate in options.dropout:
                race(title, *problem, hidden, rate)
