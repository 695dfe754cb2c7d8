"""Classify nodes with GraphSAGE (Hamilton, Ying and Leskovec, 2017), in mini-batches of sampled neighbours."""

import argparse

import gcn
import torch
import torch.nn.functional as F
from torch import nn

import sparsum as ss

# The neighbours drawn for each node of a batch, and then for each of those.
FANOUTS = [10, 5]


def planted(nodes=6000, classes=4, degree=20, features=16):
    """Most edges stay within a class. A node's own features are too noisy to tell it, but its neighbours' do."""
    labels, sources = torch.arange(nodes) % classes, torch.arange(nodes).repeat(degree // 2)
    targets = torch.randint_like(sources, nodes)
    targets = torch.where(torch.rand(len(sources)) < 0.7, targets - labels[targets] + labels[sources], targets)
    A = ss.coo_tensor((sources, targets), torch.ones(len(sources)), (nodes, nodes)).tocsr()
    X = F.one_hot(labels, features) + torch.randn(nodes, features)
    return (A + A.T).clamp(max=1), X, labels, torch.randperm(nodes).chunk(3)


def sample(A, batch, fanouts):
    """The nodes whose features a batch needs, and for each layer its edges and its outputs' places among its inputs."""
    nodes, blocks = batch, []
    for fanout in fanouts:
        edges = A[nodes].keep_random(fanout)
        inputs, places = torch.cat([nodes, edges.col_indices()]).unique(return_inverse=True)
        own, columns = places.split([len(nodes), edges.nnz])
        block = ss.csr_tensor(edges.crow_indices(), columns, edges.values(), (len(nodes), len(inputs)))
        nodes, blocks = inputs, [(block, own), *blocks]
    return nodes, blocks


class Layer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, H, edges, own):
        return self.own(H[own]) + torch.sparse.mm(edges, self.neighbours(H), "mean")


class GraphSAGE(nn.Module):
    def __init__(self, features, classes, hidden=32):
        super().__init__()
        self.first, self.second = Layer(features, hidden), Layer(hidden, classes)

    def forward(self, X, blocks):
        return self.second(self.first(X, *blocks[0]).relu(), *blocks[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="an .npz file as for gcn.py; by default, a generated graph")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch", type=int, default=128)
    options = parser.parse_args()

    torch.manual_seed(0)
    A, X, labels, (training, _, test) = gcn.load(options.path) if options.path else planted()
    model = GraphSAGE(X.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(options.epochs):
        for batch in training[torch.randperm(len(training))].split(options.batch):
            nodes, blocks = sample(A, batch, FANOUTS)
            loss = F.cross_entropy(model(X[nodes], blocks), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)

    with torch.no_grad():
        scores = model(X, [(A, slice(None))] * len(FANOUTS))
    print(f"test accuracy: {100 * (scores[test].argmax(1) == labels[test]).float().mean():.1f}%")
